"""What the training loop needs from a mode: weighted loss terms, and validation scores."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from stateplay_models.errors import UserError

Metrics = dict[str, float]

# The tensors on each line of the shape report.
SHAPE_LINES = (
    ("input_latents", "latents", "patchified"),
    ("clean_visual_tokens", "first_frame_tokens", "action_binned"),
    ("G_seq_low", "G_seq", "z_indices", "transition_logits"),
)


@dataclass(frozen=True)
class LossTerm:
    """One summand of the total loss, built in or from --extra_loss."""

    name: str  # under which it is logged
    compute: Callable[[Any], Tensor]  # from the objective's outputs to one value per clip, or to their mean
    weight: float | None = None  # None until `set_loss_weights` gives it the value of its flag


class Objective(nn.Module):
    """A model with its loss terms. A subclass implements `compute_outputs` and `evaluate`."""

    loss_line_sizes: tuple[str, ...] = ()  # the keys of `sizes` that each logged line repeats

    def __init__(self, model: nn.Module, loss_terms: Iterable[LossTerm]) -> None:
        super().__init__()
        self.model = model  # its tensor names are the checkpoint's
        self.loss_terms = list(loss_terms)
        # For the shape report. `compute_outputs` fills both from its real tensors.
        self.sizes: dict[str, int] = {}
        self.shapes: dict[str, tuple[int, ...]] = {}

    def compute_outputs(self, batch: Any) -> Any:
        """Run the model on a training batch, and return what the loss terms read."""
        raise NotImplementedError

    def evaluate(self, batch: Any, other: Any) -> dict[str, Tensor]:
        """Return validation scores [B, ...]. `other` holds a different clip for each, for the shuffled controls."""
        raise NotImplementedError

    def forward(self, batch: Any) -> dict[str, Tensor]:
        """Return each term's unweighted mean over the batch's clips."""
        outputs = self.compute_outputs(batch)
        return {term.name: term.compute(outputs).mean() for term in self.loss_terms}

    def compute_total_loss(self, losses: Mapping[str, Tensor]) -> Tensor:
        """Return the weighted sum of the result of `forward`."""
        weighted_losses = []
        for term in self.loss_terms:
            if term.weight is None:
                raise UserError(f"The loss {term.name!r} has no weight. Give its LossTerm one, or add a weight flag.")
            weighted_losses.append(losses[term.name] * term.weight)
        return torch.stack(weighted_losses).sum()

    def set_loss_weights(self, weight_by_name: Mapping[str, float]) -> None:
        """Terms that are missing from `weight_by_name` keep their weight."""
        self.loss_terms = [replace(term, weight=weight_by_name.get(term.name, term.weight)) for term in self.loss_terms]

    def add_loss_terms(self, terms: Iterable[LossTerm]) -> None:
        self.loss_terms.extend(terms)

    def summarize_scores(self, scores: dict[str, Tensor]) -> Metrics:
        """Reduce the scores of all validation clips to metrics."""
        return {name: values.double().mean().item() for name, values in scores.items() if values.is_floating_point()}

    def list_warnings(self, metrics: Metrics, is_first_step: bool) -> list[str]:
        """Return warnings about validation metrics. `is_first_step` is true at the first step of a longer run."""
        return []

    def record_shapes(self, **tensors: Tensor | None) -> None:
        for name, tensor in tensors.items():
            if tensor is not None:
                self.shapes[name] = tuple(tensor.shape)

    def format_shape_report(self, mode: str) -> str:
        """Return the sizes and tensor shapes that a run prints after its first step."""
        sizes = " ".join(f"{name}={value}" for name, value in self.sizes.items())
        lines = ["[LatentState shapes]", f"train_mode={mode} {sizes}"]
        for names in SHAPE_LINES:
            fields = [f"{name}={_format_shape(self.shapes[name])}" for name in names if name in self.shapes]
            if fields:
                lines.append("  ".join(fields))
        return "\n".join(lines)


def _format_shape(shape: tuple[int, ...]) -> str:
    return f"[{','.join(map(str, shape))}]"
