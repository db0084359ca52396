"""Where a run's metrics go: the console, metrics.jsonl, curves.png and a tracker. Only rank 0 writes."""

import json
import math
from contextlib import suppress
from pathlib import Path

lazy from matplotlib.axes import Axes
lazy from matplotlib.figure import Figure

from cache.io.atomic import write_atomically, write_text
from cache.runtime.ranks import Ranks
from trainer.objectives.metric_names import (
    SHUFFLED_ACTIONS,
    SHUFFLED_STATE,
    STANDARD_LOSSES,
    TOTAL_LOSS,
    VALIDATION_PREFIX,
    is_reserved_name,
    is_training_loss,
)
from trainer.training.settings import TrainingSettings
from trainer.training.trackers import start_tracker

METRICS_FILENAME = "metrics.jsonl"
CURVES_FILENAME = "curves.png"

PANEL_WIDTH_INCHES = 4.5
PANEL_HEIGHT_INCHES = 3.6
CURVES_DPI = 110
# By loss, the validation metrics that its panel shows for comparison.
REFERENCE_METRICS = {
    "tokenizer_loss": ("val_copy_loss", "val_shuffled_codes_loss"),
    "transition_loss": ("val_code_entropy",),
}

MetricsLine = dict[str, float | None]  # a line of metrics.jsonl, where None stands for a non-finite value


class MetricsLog:
    def __init__(
        self,
        settings: TrainingSettings,
        ranks: Ranks,
        mode: str,
        run_directory: Path,
        source_directory: Path,
        step: int,
    ) -> None:
        """Start from the lines in `source_directory` up to `step`. Later ones belong to steps that were not saved."""
        self.mode = mode
        self.run_directory = run_directory
        self.ranks = ranks
        if not ranks.is_main:
            return
        kept_lines = [line for line in read_metrics(source_directory) if (line["step"] or 0) <= step]
        write_text(run_directory / METRICS_FILENAME, "".join(json.dumps(line) + "\n" for line in kept_lines))
        if settings.log_with != "none":
            start_tracker(settings, ranks.accelerator, run_directory, step)

    def write(self, step: int, metrics: dict[str, float], sizes: dict[str, int]) -> None:
        """Log one step's metrics. `sizes` are only printed."""
        if not self.ranks.is_main:
            return
        metrics = _add_standard_losses(metrics)
        self._print_losses(step, metrics, sizes)
        self._print_validation_metrics(step, metrics)
        with (self.run_directory / METRICS_FILENAME).open("a") as file:
            file.write(format_metrics_line(step, metrics))
        self.ranks.accelerator.log(metrics, step)

    def close(self) -> None:
        for tracker in self.ranks.accelerator.trackers:
            tracker.finish()

    def _print_losses(self, step: int, metrics: dict[str, float], sizes: dict[str, int]) -> None:
        """Extra losses follow the total loss, so that the documented fields keep their positions."""
        loss_names = [name for name in metrics if is_training_loss(name)]
        built_in_names = [name for name in loss_names if is_reserved_name(name)]
        extra_names = [name for name in loss_names if not is_reserved_name(name)]
        fields = [f"{name}={metrics[name]:.6f}" for name in built_in_names + extra_names]
        fields += [f"{name}={size}" for name, size in sizes.items()]
        self.ranks.print_main(f"[loss_components] mode={self.mode} {' '.join(fields)} step={step}")

    def _print_validation_metrics(self, step: int, metrics: dict[str, float]) -> None:
        fields = [f"{name}={value:.6f}" for name, value in metrics.items() if name.startswith(VALIDATION_PREFIX)]
        if fields:
            self.ranks.print_main(f"[held_out] step={step} {' '.join(fields)}")


def format_metrics_line(step: int, metrics: dict[str, float]) -> str:
    """Return one line of metrics.jsonl, with its newline."""
    line: MetricsLine = {"step": step}
    for name, value in _add_standard_losses(metrics).items():
        line[name] = value if math.isfinite(value) else None
    return json.dumps(line) + "\n"


def read_metrics(run_directory: Path) -> list[MetricsLine]:
    """Return the lines of metrics.jsonl, without those that a crash truncated or filled with NUL bytes."""
    path = run_directory / METRICS_FILENAME
    if not path.exists():
        return []
    lines = []
    for text in path.read_bytes().replace(b"\0", b"\n").split(b"\n"):
        with suppress(ValueError):
            lines.append(json.loads(text))
    return [line for line in lines if isinstance(line, dict) and "step" in line]


def draw_curves(run_directory: Path) -> None:
    """Write curves.png from metrics.jsonl, with a panel for each loss term and one for the gradient norm."""
    lines = read_metrics(run_directory)
    nonzero_names = list(dict.fromkeys(name for line in lines for name, value in line.items() if value))
    panel_names = [name for name in nonzero_names if is_training_loss(name) and name != TOTAL_LOSS]
    if "grad_norm" in nonzero_names:
        panel_names.append("grad_norm")
    if not panel_names:
        return

    figure = Figure((PANEL_WIDTH_INCHES * len(panel_names), PANEL_HEIGHT_INCHES), layout="constrained")
    panels = figure.subplots(1, len(panel_names), squeeze=False)[0]
    for axes, panel_name in zip(panels, panel_names, strict=True):
        _draw_panel(axes, panel_name, lines)
    with write_atomically(run_directory / CURVES_FILENAME) as temporary_path:
        figure.savefig(temporary_path, format="png", dpi=CURVES_DPI)


def _draw_panel(axes: Axes, panel_name: str, lines: list[MetricsLine]) -> None:
    """Plot a training metric as a line, and the validation metrics that belong to it with markers."""
    validation_names = [VALIDATION_PREFIX + panel_name + suffix for suffix in ("", SHUFFLED_ACTIONS, SHUFFLED_STATE)]
    validation_names += REFERENCE_METRICS.get(panel_name, ())
    has_negative_value = False  # an extra loss may have one, which a logarithmic axis would hide
    for name in (panel_name, *validation_names):
        value_by_step = _select_nonzero_values(lines, name)
        if not value_by_step:
            continue
        style = "-" if name == panel_name else "o-"
        axes.plot(list(value_by_step), list(value_by_step.values()), style, markersize=3, linewidth=1, label=name)
        has_negative_value |= min(value_by_step.values()) < 0
    axes.set(title=panel_name, xlabel="step", yscale="linear" if has_negative_value else "log")
    axes.grid(which="both", alpha=0.2)
    axes.legend(fontsize=7)


def _select_nonzero_values(lines: list[MetricsLine], name: str) -> dict[float, float]:
    """Return a metric's values by step."""
    value_by_step = {}
    for line in lines:
        value = line.get(name)
        if value:
            value_by_step[line["step"] or 0] = value
    return value_by_step


def _add_standard_losses(metrics: dict[str, float]) -> dict[str, float]:
    """Every line starts with the standard losses, which are 0 in a mode that lacks them."""
    return dict.fromkeys(STANDARD_LOSSES, 0.0) | metrics
