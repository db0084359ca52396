"""Measures whether a model still follows its actions after a long time, and turns in proportion to the mouse.

`evaluate` cannot: it follows real footage, which ends after a few clips, and never holds an axis at a chosen value.
"""

import math
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from cache.io.output_images import require_replaceable_image, write_image
from cache.runtime import flags
from cache.runtime.flags import flag
from cache.runtime.ranks import Ranks
from cache.video.drawing import draw_actions
from stateplay_models.configs import FRAMES_PER_LATENT_FRAME
from trainer import WorldModel
from trainer.evaluation.clips import EvaluationClips, choose_clips
from trainer.evaluation.scoring import Scorer
from trainer.evaluation.settings import EvaluateSettings
from trainer.inference.rollout import Start
from trainer.inference.starts import CachedStarts
from trainer.weights.build import read_world_model_metadata

SCORED_FRACTION_DENOMINATOR = 6  # the first and the last sixth of each video are scored
SPEED_FRACTIONS = (-0.75, -0.375, 0, 0.375, 0.75)  # of a delta axis's scale
ANIMATED_VIDEO_COUNT = 3


@dataclass(frozen=True, kw_only=True)
class Settings:
    """Generate long videos from held-out first frames, with the actions of random training clips. Made for tiny."""

    checkpoint: str = flag(flags.parse_path, "A checkpoint of stage2, joint or baseline.")
    output: str = flag(flags.parse_path, "The directory for rollout.gif.", "outputs/trials")
    seconds: int = flag(
        flags.parse_positive_int, "The length of each video. Its first and its last sixth are scored.", 30
    )
    videos: int = flag(flags.parse_positive_int, "The number of videos.", 24)


@torch.no_grad()
def main(settings: Settings) -> None:
    animation_path = Path(settings.output) / "rollout.gif"
    require_replaceable_image(animation_path)
    checkpoint = Path(settings.checkpoint)
    evaluate_settings = EvaluateSettings(checkpoint=[settings.checkpoint], max_clips=settings.videos)
    clips = choose_clips(evaluate_settings, [(checkpoint, read_world_model_metadata(checkpoint))])
    world = WorldModel.load(checkpoint)
    cached_starts = CachedStarts(clips.dataset, world.metadata, clips.unseen)
    starts = [cached_starts.read_start(clip, seed=clip) for clip in clips.scored]

    step_count = math.ceil(round(settings.seconds * world.fps) / FRAMES_PER_LATENT_FRAME)
    actions = draw_training_actions(clips, len(starts), FRAMES_PER_LATENT_FRAME * step_count)
    video = world.create_rollout(starts).generate_video(actions, frame_stride=FRAMES_PER_LATENT_FRAME)
    print_action_following(Scorer(clips, Ranks(), seed=0), video.latents, actions, settings.seconds)
    for axis in world.spec.game.axes:
        if axis.scale:
            print_turn_speeds(world, starts, axis.name, axis.scale)
    write_animation(animation_path, world, video.frames, actions)
    print(f"Wrote {animation_path}")


def draw_training_actions(clips: EvaluationClips, video_count: int, row_count: int) -> Tensor:
    """Return [video_count, row_count, N], concatenated from the actions of random training clips."""
    clips_per_video = math.ceil(row_count / (clips.dataset.spec.num_frames - 1))
    chosen_clips = np.random.default_rng(0).choice(clips.training, (video_count, clips_per_video))
    actions = []
    for indices in chosen_clips.tolist():
        actions.append(torch.cat([clips.dataset.read_actions(index)[:-1] for index in indices]))
    return torch.stack(actions)[:, :row_count]


def print_action_following(scorer: Scorer, latents: Tensor, actions: Tensor, seconds: int) -> None:
    """Score the start and the end of the videos with the inverse model of `evaluate`."""
    if scorer.labels is None:
        return
    scorer.fit_inverse_model()
    predictions = scorer.predict_actions(latents)
    step_count = predictions.shape[1]
    scored_steps = math.ceil(step_count / SCORED_FRACTION_DENOMINATOR)
    for name, first_step in (("first", 0), ("last", step_count - scored_steps)):
        end_step = first_step + scored_steps
        statistics = scorer.labels.score_outputs(
            predictions[:, first_step:end_step],
            actions[:, FRAMES_PER_LATENT_FRAME * first_step : FRAMES_PER_LATENT_FRAME * end_step],
            "action_following",
            "axis_following",
        )
        results = " ".join(f"{metric} {statistic.value:.3f}" for metric, statistic in statistics.items())
        print(f"The {name} {seconds / SCORED_FRACTION_DENOMINATOR:g} s: {results}")


def print_turn_speeds(world: WorldModel, starts: list[Start], axis_name: str, axis_scale: float) -> None:
    """Hold a delta axis at several speeds for one clip, and compare them with the speeds of the generated videos."""
    requested_speeds = [fraction * axis_scale for fraction in SPEED_FRACTIONS]
    measured_speeds = []
    for speed in requested_speeds:
        actions = world.spec.game.actions.build_row({axis_name: speed}).expand(
            len(starts), world.spec.num_frames - 1, -1
        )
        video = world.create_rollout(starts).generate_video(actions, frame_stride=FRAMES_PER_LATENT_FRAME)
        measured_speeds.append([measure_turn_speed(frames) for frames in video.frames])
    pairs = zip(requested_speeds, measured_speeds, strict=True)
    results = " ".join(f"{requested:.2f} → {np.mean(measured):.2f} px," for requested, measured in pairs)
    correlation = np.corrcoef(np.repeat(requested_speeds, len(starts)), np.ravel(measured_speeds))[0, 1]
    print(f"{axis_name}: {results} correlation over single videos {correlation:.3f}")


def measure_turn_speed(frames: Tensor) -> float:
    """Return the pixels per frame by which the view moves left. `frames` [n, H, W, 3] holds every fourth frame."""
    _, height, width, _ = frames.shape
    top_halves = frames[:, : height // 2].float()  # a gun covers the bottom half
    max_shift = width // 3
    centre = slice(max_shift, -max_shift)

    def compute_error(shift: int) -> float:
        shifted = top_halves[:-1].roll(-shift, 2)
        return (shifted[:, :, centre] - top_halves[1:, :, centre]).square().mean().item()

    return min(range(-max_shift, max_shift + 1), key=compute_error) / FRAMES_PER_LATENT_FRAME


def write_animation(path: Path, world: WorldModel, frames: Tensor, actions: Tensor) -> None:
    """Write the first few videos side by side. `frames` [B, 1+n, H, W, 3] holds every fourth frame."""
    shown_frames = frames[:ANIMATED_VIDEO_COUNT, 1:].numpy()
    shown_actions = actions[:ANIMATED_VIDEO_COUNT, FRAMES_PER_LATENT_FRAME - 1 :: FRAMES_PER_LATENT_FRAME].numpy()
    pairs = zip(shown_frames, shown_actions, strict=True)
    panels = [draw_actions(video, rows, world.spec.game.actions) for video, rows in pairs]
    images = [Image.fromarray(frame) for frame in np.concatenate(panels, axis=2)]
    duration_ms = 1000 * FRAMES_PER_LATENT_FRAME / world.fps
    write_image(path, images[0], save_all=True, append_images=images[1:], duration=duration_ms, loop=0)


if __name__ == "__main__":
    flags.run_command(Settings, main, None)
