"""Decoding clips on background threads, a bounded number ahead of the encoder."""

import queue
import threading
from collections import deque
from collections.abc import Generator, Iterator, Sequence
from contextlib import closing
from typing import NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from cache.builder.work import EncodeFailures, Segment
from cache.spec import ClipSpec
from cache.video.frames import fit_frames
from cache.video.read import read_frames
from stateplay_models.errors import UserError

MAX_WORKERS = 12
MAX_FFMPEG_THREADS = 8  # for each worker
MAX_QUEUED_CLIPS = 4


class DecodedClip(NamedTuple):
    video_digest: str
    frames_id: str
    frames: Tensor  # uint8 [num_frames, H, W, 3]


def count_frame_buffers(core_count: int) -> int:
    """Return the most decoded clips that a rank holds at once: in its workers, in the queue and in the encoder."""
    return _count_workers(core_count) + MAX_QUEUED_CLIPS + 1


def _count_workers(core_count: int) -> int:
    return max(1, min(MAX_WORKERS, core_count - 1))


class ClipDecoder:
    """A context manager that runs the worker threads. Iterating gives the clips in the order in which they finish.

    A video that cannot be decoded is added to `failures`. The remaining clips of any video in there are skipped.
    """

    def __init__(
        self,
        segments: Sequence[Segment],
        spec: ClipSpec,
        device: torch.device,
        core_count: int,
        failures: EncodeFailures,
    ) -> None:
        self._spec = spec
        self._device = device
        self._core_count = core_count
        self._failures = failures
        self._pending_segments = deque(segments)
        # A worker queues its clips, any unexpected error, and finally None.
        self._results: queue.Queue[DecodedClip | BaseException | None] = queue.Queue(MAX_QUEUED_CLIPS)
        self._stop_event = threading.Event()
        self._running_count = 0
        self._worker_count = max(1, min(_count_workers(core_count), len(segments)))
        self._ffmpeg_threads = min(MAX_FFMPEG_THREADS, max(1, core_count // self._worker_count))
        self._original_torch_threads = torch.get_num_threads()

    def __enter__(self) -> Self:
        # Torch's threads spin while they wait. With one on every core, they slow the workers several times over.
        torch.set_num_threads(max(1, min(self._original_torch_threads, self._core_count - 1)))
        for _ in range(self._worker_count):
            threading.Thread(target=self._run_worker, daemon=True).start()
            self._running_count += 1
        return self

    def __exit__(self, *_: object) -> None:
        self._stop_event.set()
        self._pending_segments.clear()
        for _result in self._receive_results():
            pass  # a worker cannot end while the queue is full
        torch.set_num_threads(self._original_torch_threads)

    def __iter__(self) -> Iterator[DecodedClip]:
        for result in self._receive_results():
            if isinstance(result, BaseException):
                raise result
            yield result

    def _receive_results(self) -> Iterator[DecodedClip | BaseException]:
        """Yield the queue's items until all workers have ended."""
        while self._running_count:
            result = self._results.get()
            if result is None:
                self._running_count -= 1
            else:
                yield result

    def _run_worker(self) -> None:
        try:
            torch.set_num_threads(1)  # for this thread only
            if self._device.type == "cuda":
                torch.cuda.set_device(self._device)  # otherwise pinning would open a context on the first GPU
            for segment in iter(self._take_segment, None):
                self._queue_segment(segment)
        except BaseException as error:
            self._results.put(error)
        finally:
            self._results.put(None)

    def _take_segment(self) -> Segment | None:
        try:
            return self._pending_segments.popleft()
        except IndexError:
            return None

    def _queue_segment(self, segment: Segment) -> None:
        video_digest = segment.video.info.digest
        try:
            with closing(self._decode_segment(segment)) as clips:
                while not self._stop_event.is_set() and video_digest not in self._failures:
                    clip = next(clips, None)
                    if clip is None:
                        break
                    self._results.put(clip)
        except (UserError, OSError) as error:
            self._failures[video_digest] = str(error)

    def _decode_segment(self, segment: Segment) -> Generator[DecodedClip]:
        """Yield the segment's clips. A frame that several of them contain is decoded and resized once."""
        video = segment.video
        file = video.recording.video
        indices_by_clip = [clip.frame_indices.tolist() for clip in segment.clips]
        next_indices_by_clip: list[list[int]] = [*indices_by_clip[1:], []]
        distinct_indices = sorted(set().union(*indices_by_clip))

        frame_by_index: dict[int, np.ndarray] = {}
        with closing(read_frames(file, video.info, distinct_indices, self._ffmpeg_threads)) as images:
            for clip, indices, next_indices in zip(segment.clips, indices_by_clip, next_indices_by_clip, strict=True):
                frames = self._allocate_frames()
                for frame, frame_index in zip(frames.numpy(), indices, strict=True):
                    if frame_index in frame_by_index:
                        frame[...] = frame_by_index[frame_index]
                    else:
                        frame[...] = self._fit_image(next(images), video.info.pixel_aspect)
                        frame_by_index[frame_index] = frame
                # Copies, so that they do not keep this clip's buffer alive.
                shared_indices = frame_by_index.keys() & next_indices
                frame_by_index = {frame_index: frame_by_index[frame_index].copy() for frame_index in shared_indices}

                # Otherwise another video's frames would be cached permanently under this one's digest.
                if not file.is_unmodified_since(video.stat_signature):
                    raise UserError("it changed during the build. Run the build again")
                yield DecodedClip(video.info.digest, clip.frames_id, frames)

    def _allocate_frames(self) -> Tensor:
        shape = (self._spec.num_frames, self._spec.height, self._spec.width, 3)
        return torch.empty(shape, dtype=torch.uint8, pin_memory=self._device.type == "cuda")

    def _fit_image(self, image: np.ndarray, pixel_aspect: float) -> np.ndarray:
        """Resize uint8 [h, w, 3] to the clips' height and width."""
        spec = self._spec
        batch = torch.from_numpy(image)[None]
        return fit_frames(batch, spec.height, spec.width, spec.fit, pixel_aspect)[0].numpy()
