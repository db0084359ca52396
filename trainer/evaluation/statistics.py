"""Metrics as per-clip sums, from which a metric can be recomputed for any subset of the clips."""

import warnings
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

NO_CLASS = -1  # the label of a step that is not scored
QUANTIZATION_ERROR = 1 / 12 / 255**2  # the mean squared error of rounding to 8 bits, which bounds PSNR
MIN_VARIANCE = 1e-9  # R² is undefined for a target that is constant


class Statistic(NamedTuple):
    """A metric that is the mean over its parts, such as classes or columns, of a function of a few sums."""

    sums: np.ndarray  # [clips, parts, terms]; the last term counts the observations
    compute_part: Callable[[np.ndarray], np.ndarray]  # [..., terms] → [...]

    def reduce_sums(self, sums: np.ndarray) -> np.ndarray:
        """Map `sums` [..., parts, terms] to the metric [...]. A part without observations is left out."""
        with np.errstate(all="ignore"), warnings.catch_warnings(action="ignore", category=RuntimeWarning):
            return np.nanmean(self.compute_part(sums), -1)

    @property
    def value(self) -> float:
        return float(self.reduce_sums(self.sums.sum(0)))

    @property
    def clip_values(self) -> np.ndarray | None:
        """The metric of each clip, or None for R², which needs the variance across clips."""
        return None if self.compute_part is _compute_explained_variance else self.reduce_sums(self.sums)


def compute_mean(values: np.ndarray) -> Statistic:
    """Return the mean of `values` [clips] or [clips, n], ignoring NaN."""
    values = values.reshape(len(values), 1, -1).astype(float)
    counts = (~np.isnan(values)).sum(2)
    return Statistic(np.stack([np.nansum(values, 2), counts], -1), _compute_ratio)


def compute_psnr(squared_errors: np.ndarray) -> Statistic:
    """Return the PSNR of the mean of `squared_errors`, for pixels in [0, 1].

    A mean of per-frame PSNRs would be dominated by the frames that are exact.
    """
    return Statistic(compute_mean(squared_errors).sums, _compute_decibels)


def compute_balanced_accuracy(predictions: np.ndarray, labels: np.ndarray, class_count: int) -> Statistic:
    """Return the mean recall over the classes. Both arrays are [clips, steps], and a label may be NO_CLASS."""
    is_class = labels[:, None] == np.arange(class_count)[:, None]
    is_correct = is_class & (predictions == labels)[:, None]
    return Statistic(np.stack([is_correct.sum(2), is_class.sum(2)], -1), _compute_ratio)


def compute_r_squared(predictions: np.ndarray, targets: np.ndarray) -> Statistic:
    """Return the mean R² over the columns. Both arrays are [clips, steps, columns], and NaN targets are ignored."""
    targets = targets.astype(float)
    terms = [(predictions - targets) ** 2, targets, targets**2, ~np.isnan(targets)]
    return Statistic(np.stack([np.nansum(term, 1) for term in terms], -1), _compute_explained_variance)


def _compute_ratio(sums: np.ndarray) -> np.ndarray:
    return sums[..., 0] / sums[..., 1]


def _compute_decibels(sums: np.ndarray) -> np.ndarray:
    return -10 * np.log10(np.maximum(_compute_ratio(sums), QUANTIZATION_ERROR))


def _compute_explained_variance(sums: np.ndarray) -> np.ndarray:
    residual_sum, target_sum, target_square_sum, count = np.moveaxis(sums, -1, 0)
    total_sum_of_squares = target_square_sum - target_sum**2 / count
    return np.where(total_sum_of_squares > MIN_VARIANCE * count, 1 - residual_sum / total_sum_of_squares, np.nan)
