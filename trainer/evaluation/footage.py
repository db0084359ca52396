"""The real video that a rollout is scored against, joined from consecutive or overlapping clips."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from cache.reader import ClipDataset
from stateplay_models.backbones.base import VideoDecoder
from stateplay_models.configs import FRAMES_PER_LATENT_FRAME
from trainer.inference.starts import CachedStarts


class Segment(NamedTuple):
    """The latent frames of a clip that follow `start_index`, up to and including `end_index`."""

    clip: int
    start_index: int
    end_index: int

    @property
    def row_slice(self) -> slice:
        """The rows of actions that lead to those latent frames."""
        return slice(FRAMES_PER_LATENT_FRAME * self.start_index, FRAMES_PER_LATENT_FRAME * self.end_index)


class Footage(NamedTuple):
    """A clip and its continuation, padded with NaN to a horizon of n latent frames."""

    actions: Tensor  # [4n, N], with all of the cache's axes
    latents: Tensor  # [48, 1+n, H, W]


def plan_segments(
    clips: ClipDataset, first_clips: Sequence[int], candidates: Sequence[int], windows: int
) -> dict[int, list[Segment]]:
    """Return, for each of `first_clips`, the segments of `candidates` that cover up to `windows` clip lengths from it.

    A clip can continue another only if it starts on one of that clip's latent frames.
    """
    records = clips.records
    index_by_start = {(records[index].scene, records[index].start_frame): index for index in candidates}
    clip_length = clips.spec.latent_frames - 1  # all lengths here are in latent frames

    def find_next_segment(clip: int, remaining_length: int) -> Segment | None:
        for overlap in range(clip_length):
            start_frame = records[clip].start_frame + FRAMES_PER_LATENT_FRAME * (clip_length - overlap)
            next_clip = index_by_start.get((records[clip].scene, start_frame))
            if next_clip is not None:
                return Segment(next_clip, overlap, min(clip_length, overlap + remaining_length))
        return None

    def plan_chain(first_clip: int) -> list[Segment]:
        segments = [Segment(first_clip, 0, clip_length)]
        remaining_length = (windows - 1) * clip_length
        while remaining_length > 0:
            segment = find_next_segment(segments[-1].clip, remaining_length)
            if segment is None:
                break
            segments.append(segment)
            remaining_length -= count_latent_frames([segment])
        return segments

    return {clip: plan_chain(clip) for clip in first_clips}


def count_latent_frames(segments: Sequence[Segment]) -> int:
    """Return the number of latent frames after the first."""
    return sum(segment.end_index - segment.start_index for segment in segments)


def read_footage(cached_starts: CachedStarts, segments: Sequence[Segment], horizon: int) -> Footage:
    actions = []
    latents = [cached_starts.read_latents(segments[0].clip)[:, :1]]
    for segment in segments:
        actions.append(cached_starts.clips.read_actions(segment.clip)[segment.row_slice])
        latents.append(cached_starts.read_latents(segment.clip)[:, segment.start_index + 1 : segment.end_index + 1])
    padding = horizon - count_latent_frames(segments)
    return Footage(
        actions=F.pad(torch.cat(actions), (0, 0, 0, FRAMES_PER_LATENT_FRAME * padding), value=torch.nan),
        latents=F.pad(torch.cat(latents, 1), (0, 0, 0, 0, 0, padding), value=torch.nan),
    )


def decode_footage(cached_starts: CachedStarts, segments: Sequence[Segment], decoder: VideoDecoder) -> Tensor:
    """Return uint8 [1+4n, H, W, 3]. Each clip is decoded from its own first latent frame, as it was encoded."""
    parts: list[Tensor] = []
    for segment in segments:
        frames = decoder.decode(cached_starts.read_latents(segment.clip)[:, : segment.end_index + 1])
        if not parts:
            parts.append(frames[:1])
        parts.append(frames[1:][segment.row_slice])
    return torch.cat(parts)
