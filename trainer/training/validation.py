"""Evaluating a model during training: validation losses at fixed noise and timesteps, and preview videos."""

import math
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from itertools import batched
from pathlib import Path

import torch
from torch import Tensor

from trainer.data.order import Draw, ValidationPair, create_validation_draws
from trainer.data.prefetch import prefetch_batches
from trainer.objectives.base import Metrics
from trainer.training.step import TrainStep
from trainer.training.stopping import ShutdownCoordinator

# Takes the output path, or None to test the memory use only, and a callback to run before each sampling step.
Previewer = Callable[[Path | None, Callable[[], None]], None]
_MAX_PREFETCH_WORKERS = 2


class Validator:
    """Every rank must call each method. A stop request aborts it, and a failure becomes a stop request."""

    def __init__(
        self, train_step: TrainStep, previewer: Previewer | None, shutdown: ShutdownCoordinator, directory: Path
    ) -> None:
        self._train_step = train_step
        self._previewer = previewer
        self._shutdown = shutdown
        self._directory = directory
        self.last_preview_path: Path | None = None

    def validate(self, step: int) -> Metrics:
        """Return the validation metrics. They are empty if there are no validation clips, or if it was aborted."""
        metrics: Metrics = {}
        with self._enter_eval_mode():
            metrics = compute_validation_metrics(self._train_step, self._shutdown.abort_if_requested)
        if metrics:
            is_start_of_run = step == 1 and self._train_step.data.total_steps > 1
            for warning in self._train_step.objective.list_warnings(metrics, is_start_of_run):
                self._train_step.ranks.print_main(warning)
        return metrics

    def write_preview(self, step: int) -> None:
        assert self._previewer
        self.last_preview_path = self._directory / "previews" / f"step-{step}.mp4"
        with self._enter_eval_mode(), self._train_step.use_exported_weights():
            self._previewer(self.last_preview_path, self._shutdown.abort_if_requested)

    def check_preview_memory(self) -> None:
        """Run a preview without writing it, so that a run without the memory for one fails at its start."""
        if self._previewer:
            with self._enter_eval_mode():
                self._previewer(None, self._shutdown.abort_if_requested)

    @contextmanager
    def _enter_eval_mode(self) -> Iterator[None]:
        self._train_step.objective.eval()
        with self._shutdown.allow_interruption():
            yield
        self._train_step.objective.train()


@torch.no_grad()
def compute_validation_metrics(train_step: TrainStep, before_batch: Callable[[], None] = lambda: None) -> Metrics:
    """The objective must be in eval mode. Every rank must call this, and all get the same metrics."""
    settings = train_step.settings
    ranks = train_step.ranks
    # Each clip is paired with another one, whose actions and state give the `_shuffled` losses.
    draw_pairs = create_validation_draws(train_step.data.split, settings.val_max_clips)
    if not draw_pairs:
        return {}

    local_draws = _batch_local_draws(draw_pairs, settings.batch_size, ranks.index, ranks.count)
    worker_count = min(_MAX_PREFETCH_WORKERS, settings.dataset_num_workers)
    batches = prefetch_batches(train_step.read_batch, local_draws, ranks.device, worker_count)
    batch_scores = []
    with closing(batches), train_step.use_exported_weights():
        for batch, other_batch in batched(batches, 2, strict=True):
            before_batch()
            scores = train_step.objective.evaluate(batch, other_batch)
            batch_scores.append({name: values.cpu() for name, values in scores.items()})
    before_batch()  # a rank whose last batch failed never reaches the gather

    padded_scores = _concatenate_scores(ranks.all_gather(_concatenate_scores(batch_scores)))
    clip_scores = {name: values[: len(draw_pairs)] for name, values in padded_scores.items()}
    return {f"val_{name}": value for name, value in train_step.objective.summarize_scores(clip_scores).items()}


def _batch_local_draws(
    draw_pairs: list[ValidationPair], max_batch_size: int, rank: int, rank_count: int
) -> list[list[Draw]]:
    """Return this rank's batches. Each batch of clips is followed by the batch of their partners.

    Repeated pairs pad the end, so that all ranks run the same number of passes at one shape.
    """
    pairs_per_rank = math.ceil(len(draw_pairs) / rank_count)
    batch_size = min(max_batch_size, pairs_per_rank)
    padded_count = math.ceil(pairs_per_rank / batch_size) * batch_size
    positions = range(rank * padded_count, (rank + 1) * padded_count)
    local_pairs = [draw_pairs[position % len(draw_pairs)] for position in positions]

    batches = []
    for pairs in batched(local_pairs, batch_size, strict=True):
        batches.append([draw for draw, _ in pairs])
        batches.append([partner for _, partner in pairs])
    return batches


def _concatenate_scores(scores: list[dict[str, Tensor]]) -> dict[str, Tensor]:
    return {name: torch.cat([part[name] for part in scores]) for name in scores[0]}
