"""Reading a cached clip's frames again from its source video."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from cache.builder.plan import compute_frames_id
from cache.io.input_file import InputFile
from cache.reader import ClipDataset
from cache.video.frames import fit_frames
from cache.video.probe import probe_video
from cache.video.read import read_frames
from stateplay_models.errors import UserError


class SourceFrames(NamedTuple):
    frame_indices: list[int]  # in the source video; resampling may skip or repeat frames
    frames: Tensor  # uint8 [num_frames, H, W, 3]


def read_source_frames(clips: ClipDataset, index: int, size: tuple[int, int] | None = None) -> SourceFrames:
    """Return the frames of clip `index`, resized to `size` (height, width), or by default as the cache resized them."""
    record = clips.records[index]
    spec = clips.spec
    file = InputFile.from_name(record.source)
    try:
        info = probe_video(file)
        if info.digest != record.video_digest:
            raise UserError("it has changed since the cache was built")
    except (UserError, OSError) as error:
        raise UserError(f"This needs the clip's video, {record.source}: {error}") from error

    timeline = info.build_timeline(spec.fps if spec.resampled else None)
    frame_indices = timeline.frames[record.start_frame : record.start_frame + spec.num_frames]
    if clips.get_frames_id(index) != compute_frames_id(info, frame_indices, spec):
        raise UserError(f"The cache has other frames of {record.source} than this release selects. Build it again.")

    height, width = size or (spec.height, spec.width)
    unique_indices = np.unique(frame_indices).tolist()
    frames_by_index = {}
    for frame_index, image in zip(unique_indices, read_frames(file, info, unique_indices), strict=True):
        resized = fit_frames(torch.from_numpy(image)[None], height, width, spec.fit, info.pixel_aspect)
        frames_by_index[frame_index] = resized[0]
    frames = torch.stack([frames_by_index[frame_index] for frame_index in frame_indices.tolist()])
    return SourceFrames(frame_indices.tolist(), frames)
