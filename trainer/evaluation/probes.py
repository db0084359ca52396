"""Probes: small models that predict the action of a step from two latent frames or from codes, or a state label.

A step is the transition between two consecutive latent frames, and has four rows of actions.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from stateplay_models.action_space import ActionSpace
from stateplay_models.configs import FRAMES_PER_LATENT_FRAME
from trainer.evaluation.statistics import NO_CLASS, Statistic, compute_balanced_accuracy, compute_r_squared

MAX_CLASSES = 18
MIN_EXAMPLES = 5  # of a class, in the training clips
MIN_CONSTANT_STEP_FRACTION = 0.25

MAX_STEPS = 1000
MAX_EPOCHS = 40
BATCH_SIZE = 64
LEARNING_RATE = 3e-3

DIFFERENCE_GAIN = 3  # the change between two latent frames is much smaller than either
CODE_PROBE_WIDTH = 128
RIDGE_PENALTIES = (1e-4, 1e-2, 1.0, 100.0)


class StepTargets(NamedTuple):
    classes: Tensor  # [clips, n], or NO_CLASS
    axes: Tensor  # [clips, n, A], scaled as the models see them, or NaN after a recording's end


class _PooledSteps(NamedTuple):
    buttons: Tensor  # [clips, n, K]
    axes: Tensor  # [clips, n, A]
    is_constant: Tensor  # [clips, n], whether the buttons are the same in all four rows


class StepLabels:
    """Defines the probes' targets. A step's class is its combination of buttons, if that is among the most common.

    A probe has one output for each class, followed by one for each axis.
    """

    def __init__(self, space: ActionSpace, training_actions: Tensor) -> None:
        """Choose the classes from `training_actions` [clips, 4n, N]."""
        self._space = space
        steps = self._pool_steps(training_actions)
        # A step in which the buttons change has an ambiguous class, so it is skipped unless too few would remain.
        self._skips_changing_steps = bool(steps.is_constant.float().mean() >= MIN_CONSTANT_STEP_FRACTION)
        self._combinations = steps.buttons.new_zeros(0, len(space.buttons))
        if not space.buttons:
            return
        combinations, counts = steps.buttons[self._select_steps(steps)].unique(dim=0, return_counts=True)
        class_count = min(MAX_CLASSES, int((counts >= MIN_EXAMPLES).sum()))
        if class_count > 1:
            self._combinations = combinations[counts.argsort(descending=True, stable=True)[:class_count]]

    @property
    def class_count(self) -> int:
        return len(self._combinations)

    @property
    def output_count(self) -> int:
        return self.class_count + len(self._space.axes)

    def compute_targets(self, actions: Tensor) -> StepTargets:
        """Return the targets of `actions` [clips, 4n, N], which are NaN after a recording's end."""
        steps = self._pool_steps(actions)
        matches = (steps.buttons[:, :, None] == self._combinations).all(3) & self._select_steps(steps)[..., None]
        # With a leading column of zeros, a step without a match gets index 0, and so NO_CLASS.
        classes = F.pad(matches.long(), (1, 0)).argmax(2) - 1
        is_padding = actions[:, ::FRAMES_PER_LATENT_FRAME, -1:].isnan()
        return StepTargets(classes, steps.axes.masked_fill(is_padding, torch.nan))

    def score_outputs(self, outputs: Tensor, actions: Tensor, accuracy_name: str, r2_name: str) -> dict[str, Statistic]:
        """Return the buttons' accuracy and the axes' R² of a probe's `outputs` [clips, n, output_count], by name."""
        targets = self.compute_targets(actions)
        class_count = self.class_count
        statistics = {}
        if self.compute_chance_accuracy(actions) is not None:
            predicted_classes = outputs[..., :class_count].argmax(2).numpy()
            statistics[accuracy_name] = compute_balanced_accuracy(
                predicted_classes, targets.classes.numpy(), class_count
            )
        if self._space.axes:
            statistics[r2_name] = compute_r_squared(outputs[..., class_count:].numpy(), targets.axes.numpy())
        return statistics

    def compute_chance_accuracy(self, actions: Tensor) -> float | None:
        """Return the balanced accuracy of a constant prediction, or None if `actions` have fewer than two classes."""
        present_classes = set(self.compute_targets(actions).classes.flatten().tolist()) - {NO_CLASS}
        return 1 / len(present_classes) if len(present_classes) > 1 else None

    def _pool_steps(self, actions: Tensor) -> _PooledSteps:
        button_count = len(self._space.buttons)
        pooled = self._space.pool_per_latent_frame(F.pad(actions, (0, 0, 0, 1)))[:, :-1]
        buttons_by_step = actions[..., :button_count].unflatten(1, (-1, FRAMES_PER_LATENT_FRAME))
        is_constant = (buttons_by_step == buttons_by_step[:, :, :1]).all(3).all(2)
        return _PooledSteps(pooled[..., :button_count], pooled[..., button_count:], is_constant)

    def _select_steps(self, steps: _PooledSteps) -> Tensor:
        """Return a mask [clips, n] of the steps that may have a class."""
        return steps.is_constant if self._skips_changing_steps else torch.ones_like(steps.is_constant)


class InverseModel(nn.Module):
    """An inverse dynamics model: it predicts the action that led from one latent frame to the next."""

    def __init__(self, output_count: int, latent_channels: int, shuffle_factor: int) -> None:
        """`shuffle_factor` undoes a codec's folding of pixels into channels, which would hide their neighbours."""
        super().__init__()
        self.shuffle_factor = shuffle_factor
        channels = 2 * latent_channels // shuffle_factor**2
        layers: list[nn.Module] = []
        for output_channels, stride in ((32, 1), (32, 2), (64, 2)):
            convolution = nn.Conv2d(channels, output_channels, kernel_size=3, stride=stride, padding=1)
            layers += [convolution, nn.BatchNorm2d(output_channels), nn.GELU()]
            channels = output_channels
        self.net = nn.Sequential(*layers, nn.AdaptiveAvgPool2d(2), nn.Flatten(), nn.Linear(4 * channels, output_count))

    def forward(self, pairs: Tensor) -> Tensor:
        """Map `pairs` [n, 2, 48, H, W] of latent frames to [n, output_count]."""
        before, after = F.pixel_shuffle(pairs.float(), self.shuffle_factor).unbind(1)
        return self.net(torch.cat([before, DIFFERENCE_GAIN * (after - before)], 1))


def pair_latent_frames(latents: Tensor) -> Tensor:
    """Return a view [clips, n, 2, 48, H, W] of the consecutive pairs in `latents` [clips, 48, 1+n, H, W]."""
    return latents.unfold(2, 2, 1).permute(0, 2, 5, 1, 3, 4)


def build_code_probe(digit_count: int, output_count: int) -> nn.Module:
    return nn.Sequential(
        nn.Linear(digit_count, CODE_PROBE_WIDTH),
        nn.GELU(),
        nn.Linear(CODE_PROBE_WIDTH, CODE_PROBE_WIDTH),
        nn.GELU(),
        nn.Linear(CODE_PROBE_WIDTH, output_count),
    )


@torch.enable_grad()
def fit_probe(
    build_model: Callable[[], nn.Module],
    inputs: Tensor,
    targets: StepTargets,
    class_count: int,
    device: torch.device,
    seed: int,
) -> nn.Module:
    """Train a new model on `inputs` [clips, n, ...], with equal weight for every class, and return it frozen."""
    has_class = targets.classes != NO_CLASS
    has_axes = targets.axes.shape[2] > 0
    has_target = torch.ones_like(has_class) if has_axes else has_class
    clip_indices, step_indices = has_target.nonzero(as_tuple=True)
    class_weights = (1 / targets.classes[has_class].bincount(minlength=class_count)).to(device)
    step_count = min(MAX_STEPS, MAX_EPOCHS * math.ceil(len(clip_indices) / BATCH_SIZE))
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        model = build_model().to(device)
        batches = torch.randint(len(clip_indices), (step_count, BATCH_SIZE))

    optimizer = torch.optim.AdamW(model.parameters(), LEARNING_RATE)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, start_factor=1, end_factor=0, total_iters=step_count)
    for batch in batches:
        index = (clip_indices[batch], step_indices[batch])
        classes = targets.classes[index].to(device)
        outputs = model(inputs[index].to(device))
        loss = (outputs[:, class_count:] - targets.axes[index].to(device)).square().sum(1).mean()
        if (classes != NO_CLASS).any():
            loss = loss + F.cross_entropy(outputs[:, :class_count], classes, class_weights, ignore_index=NO_CLASS)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        schedule.step()
    return model.requires_grad_(False).eval()


def run_probe(model: nn.Module, inputs: Tensor) -> Tensor:
    """Map `inputs` [clips, n, ...] to [clips, n, output_count] on the CPU, one clip at a time."""
    device = next(model.parameters()).device
    return torch.stack([model(clip_inputs.to(device)).cpu() for clip_inputs in inputs])


def predict_with_ridge_regression(training_inputs: Tensor, training_targets: Tensor, inputs: Tensor) -> np.ndarray:
    """Fit `training_inputs` [clips, n, D] to `training_targets` [clips, n, S], and return the predictions for `inputs`.

    The penalty is chosen on the last fifth of the training clips.
    """
    boundary = max(1, len(training_inputs) * 4 // 5)

    def compute_validation_error(penalty: float) -> float:
        predictions = _solve_ridge_regression(
            training_inputs[:boundary], training_targets[:boundary], training_inputs[boundary:], penalty
        )
        return float((predictions - training_targets[boundary:]).square().sum())

    best_penalty = min(RIDGE_PENALTIES, key=compute_validation_error)
    return _solve_ridge_regression(training_inputs, training_targets, inputs, best_penalty).numpy()


def _solve_ridge_regression(
    training_inputs: Tensor, training_targets: Tensor, inputs: Tensor, penalty: float
) -> Tensor:
    features = training_inputs.flatten(0, 1).double()
    targets = training_targets.flatten(0, 1).double()
    feature_mean = features.mean(0)
    feature_scale = features.std(0, correction=0) + 1e-3
    target_mean = targets.mean(0)
    features = (features - feature_mean) / feature_scale
    regularized_gram = features.T @ features + penalty * len(features) * torch.eye(features.shape[1])
    weights = torch.linalg.solve(regularized_gram, features.T @ (targets - target_mean))
    return (inputs - feature_mean) / feature_scale @ weights + target_mean
