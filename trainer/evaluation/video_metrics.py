"""The metrics that need the DiT: the video loss, and generated video against real video. The ranks share the clips."""

import math
from collections import defaultdict
from collections.abc import Sequence
from itertools import batched
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from cache.io.progress import create_progress_bar
from cache.reader import ClipDataset
from stateplay_models.configs import FRAMES_PER_LATENT_FRAME
from trainer.data.video_batches import BaselineReader, VideoReader
from trainer.evaluation.footage import count_latent_frames, decode_footage, plan_segments, read_footage
from trainer.evaluation.scoring import ExampleVideo, Scorer, Scores
from trainer.evaluation.statistics import compute_mean, compute_psnr
from trainer.inference.rollout import Video, choose_batch_size
from trainer.inference.starts import CachedStarts
from trainer.inference.world_model import WorldModel
from trainer.objectives.explicit_state import ExplicitStateObjective
from trainer.objectives.latent_state import LatentStateObjective

NOISE_LEVELS = (1 / 8, 3 / 8, 5 / 8, 7 / 8)
MAX_EXAMPLE_VIDEOS = 4
EXAMPLE_HEIGHT = 256
SSIM_WINDOW = 7
SSIM_LUMINANCE_CONSTANT = 0.01**2
SSIM_CONTRAST_CONSTANT = 0.03**2

# The suffixes of PSNR and SSIM, by what is compared with the real video.
OWN_ACTIONS = ""
OTHER_ACTIONS = "_other_actions"  # the same model, with another clip's actions
FIRST_FRAME = "_first_frame"  # the first frame, repeated

Measurements = dict[str, Tensor]  # each has one row per clip


class Similarity(NamedTuple):
    mean_squared_error: Tensor  # [T]
    ssim: Tensor  # [T]


def score_world_model(scorer: Scorer, scores: Scores, world: WorldModel, windows: int) -> None:
    ranks = scorer.ranks
    evaluator = _VideoEvaluator(scorer, world, windows)
    local_clips = scorer.clips.scored[ranks.index :: ranks.count]
    batches = list(batched(local_clips, choose_batch_size(world.spec, world.has_text_encoder), strict=False))
    for batch in create_progress_bar(scores.path.name, batches, unit="batch", enabled=ranks.is_main):
        evaluator.measure_batch(batch)
    scores.example_videos = evaluator.example_videos

    measurements = evaluator.gather_measurements()
    scores.metrics["video_loss"] = compute_mean(measurements["video_loss"].numpy())
    _record_similarity(scores, measurements)
    _record_action_following(scorer, scores, measurements)


class _VideoEvaluator:
    """Generates video for this rank's clips, and accumulates the measurements of each."""

    def __init__(self, scorer: Scorer, world: WorldModel, windows: int) -> None:
        clips = scorer.clips
        self._scorer = scorer
        self._world = world
        self._cached_starts = CachedStarts(clips.dataset, world.metadata, clips.unseen)
        self._segments = plan_segments(clips.dataset, clips.scored, clips.unseen, windows)
        self._horizon = max(count_latent_frames(segments) for segments in self._segments.values())
        actual_windows = self._horizon / (world.spec.latent_frames - 1)
        if actual_windows < windows:
            clips.add_note(_explain_short_horizon(actual_windows, windows, clips.dataset))

        # Each clip is also generated with the actions of another, from the opposite end of the list.
        rotated_clips = np.roll(clips.scored, len(clips.scored) // 2).tolist()
        self._other_clips = dict(zip(clips.scored, rotated_clips, strict=True))
        if len(clips.scored) == 1 and clips.training:
            self._other_clips[clips.scored[0]] = clips.training[0]
            self._segments |= plan_segments(clips.dataset, clips.training[:1], candidates=[], windows=1)

        self._measurements: dict[str, list[Tensor]] = defaultdict(list)
        self.example_videos: list[ExampleVideo] = []

    def measure_batch(self, batch: Sequence[int]) -> None:
        footage = [read_footage(self._cached_starts, self._segments[clip], self._horizon) for clip in batch]
        other_segments = [self._segments[self._other_clips[clip]] for clip in batch]
        other_footage = [read_footage(self._cached_starts, segments, self._horizon) for segments in other_segments]
        actions = torch.stack([clip_footage.actions for clip_footage in footage])
        other_actions = torch.stack([clip_footage.actions for clip_footage in other_footage])
        video = self._generate_video(batch, actions)
        other_video = self._generate_video(batch, other_actions)

        self._measurements["video_loss"].append(self._compute_video_losses(batch))
        self._measurements["actions"].append(actions)
        if self._scorer.labels:
            real_latents = torch.stack([clip_footage.latents for clip_footage in footage])
            self._measurements["predicted_actions"].append(self._scorer.predict_actions(video.latents))
            self._measurements["predicted_actions_real"].append(self._scorer.predict_actions(real_latents))
        for clip, frames, other_frames in zip(batch, video.frames, other_video.frames, strict=True):
            real_frames = decode_footage(self._cached_starts, self._segments[clip], self._world.decoder)
            self._measure_similarity(OWN_ACTIONS, frames, real_frames)
            self._measure_similarity(OTHER_ACTIONS, other_frames, real_frames)
            self._measure_similarity(FIRST_FRAME, real_frames[:1].expand_as(real_frames), real_frames)
            if len(self.example_videos) < MAX_EXAMPLE_VIDEOS:
                example = ExampleVideo(clip, _downsample(frames[: len(real_frames)]), _downsample(real_frames))
                self.example_videos.append(example)

    def gather_measurements(self) -> Measurements:
        """Return the measurements of all ranks, in the order of the scored clips. Every rank must call this."""
        ranks = self._scorer.ranks
        local = {name: torch.cat(tensors) for name, tensors in self._measurements.items()}
        gathered = [measurements for measurements in ranks.all_gather(local) if measurements]
        clip_count = len(self._scorer.clips.scored)
        gathered_indices = np.concatenate([np.arange(rank, clip_count, ranks.count) for rank in range(ranks.count)])
        order = gathered_indices.argsort().tolist()
        return {name: torch.cat([measurements[name] for measurements in gathered])[order] for name in gathered[0]}

    def _generate_video(self, batch: Sequence[int], actions: Tensor) -> Video:
        """`actions` [B, T, N] has all of the cache's columns, and is NaN after a recording's end."""
        world = self._world
        dataset = self._scorer.clips.dataset
        columns = [dataset.spec.game.action_names.index(name) for name in world.action_names]
        actions = actions[..., columns]
        actions = torch.where(actions.isnan(), world.spec.game.actions.rest, actions)
        starts = []
        for clip in batch:
            prompts = world.get_prompt_embeddings(dataset.records[clip].prompt)
            starts.append(self._cached_starts.read_start(clip, prompts, self._scorer.create_draw(clip).seed))
        return world.create_rollout(starts).generate_video(actions)

    def _compute_video_losses(self, batch: Sequence[int]) -> Tensor:
        """Return the training loss at each of NOISE_LEVELS, [B, levels]."""
        scorer = self._scorer
        network: Any = self._world.network
        data = scorer.create_run_data(self._world.metadata)
        is_baseline = self._world.metadata.is_baseline
        read_batch = BaselineReader(data) if is_baseline else VideoReader(data)
        objective: Any = ExplicitStateObjective(network) if is_baseline else LatentStateObjective(network)
        losses = []
        for noise_level in NOISE_LEVELS:
            draws = [scorer.create_draw(clip, noise_level) for clip in batch]
            losses.append(objective.compute_video_losses(read_batch(draws).to(scorer.ranks.device)).cpu())
        return torch.stack(losses, 1)

    def _measure_similarity(self, suffix: str, frames: Tensor, real_frames: Tensor) -> None:
        """Compare the last frame of each generated latent frame, and pad the results with NaN to the horizon."""
        device = self._scorer.ranks.device
        compared = slice(FRAMES_PER_LATENT_FRAME, len(real_frames), FRAMES_PER_LATENT_FRAME)
        similarity = compute_similarity(frames[compared].to(device), real_frames[compared].to(device))
        for name, values in (("psnr", similarity.mean_squared_error), ("ssim", similarity.ssim)):
            padded = F.pad(values.cpu(), (0, self._horizon - len(values)), value=torch.nan)
            self._measurements[name + suffix].append(padded[None])


def compute_similarity(actual_frames: Tensor, expected_frames: Tensor) -> Similarity:
    """Compare two videos of uint8 [T, H, W, 3], frame by frame, with pixels scaled to [0, 1]."""

    def compute_local_mean(values: Tensor) -> Tensor:
        return F.avg_pool2d(values, SSIM_WINDOW, stride=1)

    actual = actual_frames.permute(0, 3, 1, 2) / 255
    expected = expected_frames.permute(0, 3, 1, 2) / 255
    actual_mean = compute_local_mean(actual)
    expected_mean = compute_local_mean(expected)
    mean_product = actual_mean * expected_mean
    mean_squares = actual_mean**2 + expected_mean**2
    covariance = compute_local_mean(actual * expected) - mean_product
    variance_sum = compute_local_mean(actual * actual) + compute_local_mean(expected * expected) - mean_squares
    luminance = (2 * mean_product + SSIM_LUMINANCE_CONSTANT) / (mean_squares + SSIM_LUMINANCE_CONSTANT)
    ssim = luminance * (2 * covariance + SSIM_CONTRAST_CONSTANT) / (variance_sum + SSIM_CONTRAST_CONSTANT)
    return Similarity((actual - expected).square().mean((1, 2, 3)), ssim.mean((1, 2, 3)))


def _record_similarity(scores: Scores, measurements: Measurements) -> None:
    for suffix in (OWN_ACTIONS, OTHER_ACTIONS, FIRST_FRAME):
        for metric, compute_statistic in (("psnr", compute_psnr), ("ssim", compute_mean)):
            name = metric + suffix
            values = measurements[name].numpy()
            scores.curves[name] = [compute_statistic(column).value for column in values.T]
            if suffix == FIRST_FRAME:
                scores.references[name] = compute_statistic(values).value
            else:
                scores.metrics[name] = compute_statistic(values)


def _record_action_following(scorer: Scorer, scores: Scores, measurements: Measurements) -> None:
    labels = scorer.labels
    if labels is None:
        return
    actions = measurements["actions"]
    from_generated = measurements["predicted_actions"]
    scores.metrics |= labels.score_outputs(from_generated, actions, "action_following", "axis_following")
    from_real = measurements["predicted_actions_real"]
    ceilings = labels.score_outputs(from_real, actions, "action_following_real", "axis_following_real")
    scores.references |= {name: statistic.value for name, statistic in ceilings.items()}
    chance_accuracy = labels.compute_chance_accuracy(actions)
    if chance_accuracy is not None:
        scores.references["action_following_chance"] = chance_accuracy


def _downsample(frames: Tensor) -> np.ndarray:
    stride = math.ceil(frames.shape[1] / EXAMPLE_HEIGHT)
    return frames[:, ::stride, ::stride].numpy().copy()


def _explain_short_horizon(actual_windows: float, requested_windows: int, dataset: ClipDataset) -> str:
    clip_length = dataset.spec.num_frames - 1
    remedy = "longer held-out recordings"
    if math.lcm(dataset.stride, FRAMES_PER_LATENT_FRAME) > clip_length:
        remedy = f"a cache whose --stride is a multiple of {FRAMES_PER_LATENT_FRAME}, and at most {clip_length}"
    return f"The horizon is {actual_windows:.4g} of {requested_windows} windows. A longer one needs {remedy}."
