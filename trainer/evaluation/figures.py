"""The report's images and its video."""

from collections import Counter
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from PIL import Image, ImageDraw, ImageFont
from torch import Tensor

from cache.io.atomic import write_atomically
from cache.video.drawing import FONT_PATH, draw_actions, get_button_labels
from cache.video.write import open_video_writer
from stateplay_models.action_space import ActionSpace
from stateplay_models.backbones.base import VideoDecoder
from stateplay_models.configs import FRAMES_PER_LATENT_FRAME
from trainer.data.split import select_evenly_spaced
from trainer.evaluation.clips import EvaluationClips
from trainer.evaluation.scoring import Scores
from trainer.evaluation.video_metrics import EXAMPLE_HEIGHT, FIRST_FRAME, OTHER_ACTIONS
from trainer.inference.starts import CachedStarts
from trainer.inference.world_model import WorldModel

CURVE_METRICS = ("psnr", "ssim")
BAR_METRICS = ("action_following", "axis_following", "code_accuracy", "code_axis_r2")
LOSS_METRICS = ("tokenizer_loss", "action_loss")  # drawn only if there is no curve
REFERENCE_LINE_STYLES = {"real": "-", "ceiling": "-", "chance": ":"}

TITLE_HEIGHT = 20
TITLE_FONT_SIZE = 14
FRAMES_PER_CONTROL_STRIP = 5
MAX_CONTROL_CANDIDATES = 64
CONTROL_AXIS_VALUES = (-0.8, 0.8)  # on a scale of -1 to 1
SHOWN_CODE_COUNT = 6
EXAMPLES_PER_CODE = 3

Strips = dict[str, np.ndarray]  # by label, frames side by side as one image [H, W, 3]


def draw_metrics(path: Path, checkpoints: list[Scores], fps: float) -> None:
    available_names = {name for scores in checkpoints for name in scores.metrics}
    has_curves = any(scores.curves for scores in checkpoints)
    candidate_names = CURVE_METRICS + BAR_METRICS if has_curves else BAR_METRICS + LOSS_METRICS
    names = [name for name in candidate_names if name in available_names]
    figure = Figure((4 * len(names), 3.6), layout="constrained")
    for axes, name in zip(figure.subplots(1, len(names), squeeze=False)[0], names, strict=True):
        scores_by_index = {index: scores for index, scores in enumerate(checkpoints) if name in scores.metrics}
        axes.set_title(name)
        if name in CURVE_METRICS:
            _plot_curves(axes, name, scores_by_index, fps)
        else:
            _plot_bars(axes, name, scores_by_index)
        legend_handles, _ = axes.get_legend_handles_labels()
        if legend_handles:
            axes.legend(fontsize="small")
    _save_figure(figure, path)


def _plot_curves(axes: Axes, name: str, scores_by_index: dict[int, Scores], fps: float) -> None:
    first_frame_curve = next(iter(scores_by_index.values())).curves[name + FIRST_FRAME]
    seconds = np.arange(1, len(first_frame_curve) + 1) * FRAMES_PER_LATENT_FRAME / fps
    for index, scores in scores_by_index.items():
        axes.plot(seconds, scores.curves[name], f"C{index}.-", label=f"[{index + 1}]")
        axes.plot(seconds, scores.curves[name + OTHER_ACTIONS], f"C{index}--", alpha=0.6)
    axes.plot([], [], "k--", alpha=0.6, label="with another clip's actions")
    axes.plot(seconds, first_frame_curve, "k:", label="holding the first frame")
    axes.set_xlabel("seconds")


def _plot_bars(axes: Axes, name: str, scores_by_index: dict[int, Scores]) -> None:
    for index, scores in scores_by_index.items():
        axes.bar(f"[{index + 1}]", scores.metrics[name].value, color=f"C{index}")
    references = next(iter(scores_by_index.values())).references
    for suffix, line_style in REFERENCE_LINE_STYLES.items():
        value = references.get(f"{name}_{suffix}")
        if value is not None:
            axes.axhline(value, color="k", linestyle=line_style, label=suffix)


def write_side_by_side(path: Path, clips: EvaluationClips, checkpoints: list[Scores]) -> None:
    """Write the example clips one after another, each with the real video beside every world model's."""
    world_models = {f"[{index + 1}]": scores for index, scores in enumerate(checkpoints) if scores.example_videos}
    first_scores = next(iter(world_models.values()))
    spec = clips.dataset.spec
    # With the cache's spec, the actions include all of its axes.
    cached_starts = CachedStarts(clips.dataset, replace(first_scores.metadata, spec=spec), clips.unseen)
    with open_video_writer(path, spec.fps) as write:
        for index, example in enumerate(first_scores.example_videos):
            actions = cached_starts.read_actions(example.clip, len(example.real)).numpy()
            panels = [_render_panel("real", example.real, actions, spec.game.actions)]
            for title, scores in world_models.items():
                generated = scores.example_videos[index].generated
                panels.append(_render_panel(title, generated, actions, spec.game.actions))
            write(np.concatenate(panels, axis=2))


def _render_panel(title: str, frames: np.ndarray, actions: np.ndarray, space: ActionSpace) -> np.ndarray:
    """Enlarge `frames` [T, H, W, 3], draw `actions` on them, and add a title bar."""
    zoom = max(1, EXAMPLE_HEIGHT // frames.shape[1])
    frames = draw_actions(frames.repeat(zoom, 1).repeat(zoom, 2), actions, space)
    title_bar = Image.new("RGB", (frames.shape[2], TITLE_HEIGHT))
    ImageDraw.Draw(title_bar).text((4, 1), title, font=ImageFont.truetype(FONT_PATH, TITLE_FONT_SIZE))
    title_bars = np.asarray(title_bar)[None].repeat(len(frames), 0)
    return np.concatenate([title_bars, frames], axis=1)


def generate_control_strips(clips: EvaluationClips, world: WorldModel, seed: int) -> Strips:
    """Generate one clip for each action, from the same first frame, with that action applied throughout."""
    cached_starts = CachedStarts(clips.dataset, world.metadata, clips.unseen)

    def measure_asymmetry(clip: int) -> float:
        first_latent = cached_starts.read_latents(clip)[:, 0].float()
        return (first_latent - first_latent.flip(-1)).square().mean().item()

    # A first frame whose left and right differ shows best which way the view moves.
    clip = max(select_evenly_spaced(clips.scored, MAX_CONTROL_CANDIDATES), key=measure_asymmetry)
    start = cached_starts.read_start(clip, world.get_prompt_embeddings(clips.dataset.records[clip].prompt), seed)
    row_count = world.spec.num_frames - 1
    frame_indices = np.linspace(0, row_count, FRAMES_PER_CONTROL_STRIP).round().astype(int).tolist()
    strips = {}
    for label, row in _list_control_actions(world.spec.game.actions).items():
        frames = world.create_rollout([start]).generate_video(row.expand(1, row_count, -1)).frames
        strips[label] = np.hstack(list(frames[0, frame_indices].numpy()))
    return strips


def _list_control_actions(space: ActionSpace) -> dict[str, Tensor]:
    """Return a row [N] by label: the neutral action, each button alone, and each axis in both directions."""
    rows = {"at rest": space.rest}
    for column, (name, label) in enumerate(zip(space.names, get_button_labels(space.names), strict=True)):
        if name in space.buttons:
            rows[label] = space.build_row({name: 1})
            continue
        for value in CONTROL_AXIS_VALUES:
            row = space.from_signed(value * torch.eye(space.size)[column])
            rows[f"{label} {row[column]:+.3g}"] = row
    return rows


def draw_codes(path: Path, clips: EvaluationClips, scores: Scores, decoder: VideoDecoder) -> None:
    """Draw a few steps for each of the most common codes, as the frame before and the frame after."""
    codes = scores.codes
    assert codes is not None
    cached_starts = CachedStarts(clips.dataset, scores.metadata)
    codes_by_step = codes.flatten(0, 1).tolist()
    counts = Counter((token, code) for step_codes in codes_by_step for token, code in enumerate(step_codes))
    strips = {}
    for (token, code), count in counts.most_common(SHOWN_CODE_COUNT):
        occurrences = (codes[..., token] == code).nonzero().tolist()
        images = []
        for example_index in range(EXAMPLES_PER_CODE):
            scored_index, step = occurrences[example_index * len(occurrences) // EXAMPLES_PER_CODE]
            latents = cached_starts.read_latents(clips.scored[scored_index])[:, : step + 2]
            frames = decoder.decode(latents).numpy()
            separator = np.full_like(frames[0, :, ::8], 255)
            images += [frames[-1 - FRAMES_PER_LATENT_FRAME], frames[-1], separator]
        label = f"token {token}, code {code}\n{count / len(codes_by_step):.0%} of steps"
        strips[label] = np.hstack(images[:-1])
    draw_strips(path, strips)


def draw_strips(path: Path, strips: Strips) -> None:
    height, width, _ = next(iter(strips.values())).shape
    figure = Figure((9.2, 8 * height / width * len(strips) + 0.2), layout="constrained")
    for axes, (label, strip) in zip(figure.subplots(len(strips), squeeze=False)[:, 0], strips.items(), strict=True):
        axes.imshow(strip)
        axes.set(xticks=[], yticks=[])
        axes.set_ylabel(label, rotation=0, ha="right", va="center", parse_math=False)
    _save_figure(figure, path)


def _save_figure(figure: Figure, path: Path) -> None:
    with write_atomically(path) as temporary_path:
        figure.savefig(temporary_path, format="png", dpi=90, bbox_inches="tight")
