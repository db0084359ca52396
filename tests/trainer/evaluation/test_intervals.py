"""Seeded simulations of the intervals' error rate, power and coverage."""

import numpy as np
import pytest

from trainer.evaluation.intervals import MIN_CLUSTERS, compute_paired_interval
from trainer.evaluation.statistics import compute_balanced_accuracy, compute_mean, compute_psnr, compute_r_squared

METRICS = ["mean", "psnr", "balanced_accuracy", "r_squared"]
STEP_COUNT = 8


def create_clusters(recording_count, has_equal_sizes):
    """Return each clip's recording. With unequal sizes, the first has 32 clips, the next 8, and most have 1."""
    ranks = np.arange(1, recording_count + 1)
    sizes = 4 if has_equal_sizes else np.maximum(1, 32 // ranks**2)
    return np.arange(recording_count).repeat(sizes)


def simulate_statistics(random, metric, clusters, error_ratio):
    """Return two models' statistics. Each has its own error level per recording, the second's `error_ratio` higher."""
    shape = (len(clusters), STEP_COUNT)
    difficulty = random.lognormal(0, 0.5, clusters.max() + 1)[clusters, None]
    labels = random.choice(3, shape, p=[0.7, 0.2, 0.1])
    targets = random.normal(size=shape) + difficulty

    def simulate_model(error_scale):
        error_level = error_scale * difficulty * random.lognormal(0, 0.2, clusters.max() + 1)[clusters, None]
        errors = error_level * random.normal(size=shape)
        if metric == "mean":
            return compute_mean(np.abs(errors))
        if metric == "psnr":
            return compute_psnr(0.01 * errors**2)
        if metric == "balanced_accuracy":
            return compute_balanced_accuracy(np.where(np.abs(errors) < 1, labels, (labels + 1) % 3), labels, 3)
        return compute_r_squared((targets + errors)[..., None], targets[..., None])

    return simulate_model(1), simulate_model(error_ratio)


def measure_exclusion_rate(metric, clusters, error_ratio, trial_count):
    """Return the fraction of trials whose interval excludes zero."""
    random = np.random.default_rng(0)
    exclusion_count = 0
    for seed in range(trial_count):
        statistics = simulate_statistics(random, metric, clusters, error_ratio)
        low, high = compute_paired_interval(*statistics, clusters, seed)
        exclusion_count += not low <= 0 <= high
    return exclusion_count / trial_count


@pytest.mark.parametrize("has_equal_sizes", [True, False])
@pytest.mark.parametrize("metric", METRICS)
def test_the_interval_of_equal_models_rarely_excludes_zero(metric, has_equal_sizes):
    for recording_count in (6, 7, 8, 10, 16):
        clusters = create_clusters(recording_count, has_equal_sizes)
        assert measure_exclusion_rate(metric, clusters, error_ratio=1, trial_count=400) <= 0.08


@pytest.mark.parametrize("has_equal_sizes", [True, False])
@pytest.mark.parametrize("metric", METRICS)
def test_the_interval_detects_doubled_errors(metric, has_equal_sizes):
    clusters = create_clusters(10, has_equal_sizes)
    assert measure_exclusion_rate(metric, clusters, error_ratio=2, trial_count=100) >= 0.7


def test_there_is_no_interval_unless_enough_recordings_contribute():
    for recording_count in range(1, MIN_CLUSTERS):
        clusters = create_clusters(recording_count, has_equal_sizes=True)
        values = np.arange(len(clusters))
        assert compute_paired_interval(compute_mean(values), compute_mean(values + 1), clusters, 0) is None
    values = np.array([1, 2, 3, 4, 5, 6, np.nan])
    assert compute_paired_interval(compute_mean(values), compute_mean(values + 1), range(7), 0) == pytest.approx((1, 1))
    assert compute_paired_interval(compute_mean(values[1:]), compute_mean(values[1:] + 1), range(6), 0) is None


def test_intervals_cover_the_true_difference_although_a_recordings_clips_are_correlated():
    random = np.random.default_rng(0)
    clusters = np.arange(30).repeat(8).astype(str)
    covered_count = 0
    for seed in range(200):
        reference = random.normal(0, 5, 240)
        candidate = reference + 1 + random.normal(size=30).repeat(8)
        low, high = compute_paired_interval(compute_mean(reference), compute_mean(candidate), clusters, seed)
        covered_count += low < 1 < high
        assert high - low < 1.2  # pairing removes the clips' own variance
    assert covered_count >= 184
