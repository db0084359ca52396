"""Compares the two action heads on the two-route task, where the data goes left or right and never between."""

import io
import json
from dataclasses import dataclass
from pathlib import Path

lazy import torch
lazy from matplotlib.figure import Figure
lazy from PIL import Image
lazy from torch import Tensor

from cache.runtime import flags
from cache.runtime.flags import flag
from stateplay_models.errors import UserError
lazy from cache.io.output_images import require_replaceable_image, write_image
lazy from cache.io.progress import create_progress_bar
lazy from stateplay_models.action_heads import ActionHead, DiffusionActionHead, RegressionActionHead

CHUNK_COUNT = 6000
CHUNK_LENGTH = 8
CHANNEL_COUNT = 4
ROUTE_CHANNEL = 1
ROUTE_END = 0.8  # the route channel ends at plus or minus this
ROUTE_MARGIN = 0.3
NOISE_STD = 0.03
CONDITION_WIDTH = 12
BATCH_SIZE = 128
PLOTTED_CHUNK_COUNT = 300


@dataclass(frozen=True, kw_only=True)
class Settings:
    """Train both action heads on a task with two good routes. Regression averages them; diffusion takes one."""

    seed: int = flag(flags.parse_non_negative_int, "Seeds the data, the heads and the samples.", 0)
    samples: int = flag(flags.parse_positive_int, "The number of samples to draw from the diffusion head.", 2000)
    output: Path = flag(Path, "The PNG file to write.", Path("outputs/action_heads.png"))
    json: bool = flag(flags.parse_boolean, "Print only the metrics, as JSON.", False)

    def __post_init__(self) -> None:
        if self.output.suffix.lower() != ".png":
            raise UserError(f"--output {self.output} must end in .png.")


def main(settings: Settings) -> None:
    require_replaceable_image(settings.output)
    torch.manual_seed(settings.seed)
    torch.set_num_threads(1)  # the matrices are too small to gain from more
    data = create_two_route_data()
    conditions = torch.zeros(settings.samples, CONDITION_WIDTH)

    regression_head = RegressionActionHead()
    train_head(regression_head, data, learning_rate=1e-3, step_count=1500, show_progress=not settings.json)
    regression_chunk = regression_head.sample(conditions[:1])[0]
    diffusion_head = DiffusionActionHead()
    train_head(diffusion_head, data, learning_rate=2e-3, step_count=8000, show_progress=not settings.json)
    samples = diffusion_head.sample(conditions)

    metrics = compute_metrics(regression_chunk, samples)
    draw_comparison(settings.output, data, samples, regression_chunk)
    if settings.json:
        print(json.dumps(metrics))
        return
    print(f"The routes end at ±{ROUTE_END}. The regression ends at {metrics['regression_endpoint']:+.3f}.")
    print(
        f"Of {settings.samples} diffusion samples, {metrics['near_route']:.1%} end near a route: "
        f"{metrics['left']} left, {metrics['between']} between and {metrics['right']} right."
    )
    print(f"Wrote {settings.output}")


def create_two_route_data() -> Tensor:
    """Return [CHUNK_COUNT, CHUNK_LENGTH, CHANNEL_COUNT]. The chunks differ only in the route's sign and in noise."""
    signs = torch.randint(2, (CHUNK_COUNT, 1)) * 2 - 1
    chunks = torch.zeros(CHUNK_COUNT, CHUNK_LENGTH, CHANNEL_COUNT)
    chunks[:, :, 0] = 0.5
    chunks[:, :, ROUTE_CHANNEL] = torch.linspace(0.2, ROUTE_END, CHUNK_LENGTH) * signs
    chunks[:, :, 2] = 0.1 * torch.linspace(0, 3.14, CHUNK_LENGTH).sin()
    return chunks + NOISE_STD * torch.randn_like(chunks)


def train_head(head: ActionHead, data: Tensor, learning_rate: float, step_count: int, show_progress: bool) -> None:
    optimizer = torch.optim.Adam(head.parameters(), learning_rate, fused=True)
    # The rate decays to zero. Otherwise the last few batches would decide how the samples split between the routes.
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, step_count)
    conditions = torch.zeros(BATCH_SIZE, CONDITION_WIDTH)
    for _ in create_progress_bar(type(head).__name__, range(step_count), unit="step", enabled=show_progress):
        batch = data[torch.randint(len(data), (BATCH_SIZE,))]
        noise = torch.randn_like(batch)
        noise_levels = torch.rand(BATCH_SIZE)
        head.compute_loss(conditions, batch, noise, noise_levels).mean().backward()
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()


def compute_metrics(regression_chunk: Tensor, samples: Tensor) -> dict[str, float]:
    endpoints = samples[:, -1, ROUTE_CHANNEL]
    is_near_route = (endpoints.abs() - ROUTE_END).abs() <= ROUTE_MARGIN
    return {
        "regression_endpoint": regression_chunk[-1, ROUTE_CHANNEL].item(),
        "near_route": is_near_route.double().mean().item(),
        "left": int((endpoints < -ROUTE_MARGIN).sum()),
        "between": int((endpoints.abs() <= ROUTE_MARGIN).sum()),
        "right": int((endpoints > ROUTE_MARGIN).sum()),
    }


def draw_comparison(path: Path, data: Tensor, samples: Tensor, regression_chunk: Tensor) -> None:
    figure = Figure((9, 3.6), layout="constrained")
    panels = {"Data": data, "Diffusion head's samples": samples}
    last_steps = [CHUNK_LENGTH - 1] * 2
    for axes, (title, chunks) in zip(figure.subplots(1, 2, sharey=True), panels.items(), strict=True):
        axes.plot(chunks[:PLOTTED_CHUNK_COUNT, :, ROUTE_CHANNEL].T, color="tab:blue", alpha=0.08)
        axes.plot(regression_chunk[:, ROUTE_CHANNEL], "o-", color="tab:red", label="regression head")
        axes.scatter(last_steps, [-ROUTE_END, ROUTE_END], 120, "black", marker="*", zorder=3, label="the routes' ends")
        axes.set(title=title, xlabel="step", ylabel=f"channel {ROUTE_CHANNEL}")
    axes.legend(loc="upper left")
    buffer = io.BytesIO()
    figure.savefig(buffer, format="png", dpi=110)
    write_image(path, Image.open(buffer))


if __name__ == "__main__":
    flags.run_command(Settings, main, None)
