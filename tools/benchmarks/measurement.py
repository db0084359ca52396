"""What all measurements share: their configuration, their result and the timing functions."""

import statistics
import time
from dataclasses import dataclass, field
from itertools import pairwise
from pathlib import Path

lazy import torch

WARM_UP_STEPS = 3  # initial steps that no result includes
VIDEO_FRAMES_PER_CHUNK_FRAME = 20  # 4 video frames per latent frame, times 5 chunks


@dataclass(frozen=True)
class BenchmarkConfig:
    """The configuration of the benchmark at one clip shape."""

    work_directory: Path
    backbone: Path
    frames: int
    height: int
    width: int
    batch_size: int
    clip_count: int
    steps: int
    steps_per_interval: int  # steps per timed interval, in the modes without a DiT
    launch_time: float = 0.0  # the time.time() at which the measuring process was launched

    @property
    def label(self) -> str:
        return f"{self.frames}x{self.height}x{self.width}"

    @property
    def chunk_frames(self) -> str:
        """The value of --chunk_frames that gives about five chunks."""
        return str(max(1, self.frames // VIDEO_FRAMES_PER_CHUNK_FRAME))

    @property
    def directory(self) -> Path:
        return self.work_directory / self.label

    @property
    def recordings(self) -> Path:
        return self.directory / "recordings"

    @property
    def cache(self) -> Path:
        return self.directory / "cache"

    @property
    def checkpoint(self) -> Path:
        return self.directory / "step-0.safetensors"

    def get_recording_path(self, index: int) -> Path:
        return self.recordings / f"{index:03d}.mp4"


@dataclass
class Measurement:
    seconds: float  # per clip, unless the job's unit is a solver step, a frame or a save
    peak_gib: float | None = None
    first_step_seconds: float | None = None
    flops: float | None = None  # the operations in that unit, without recomputation
    details: dict[str, float] = field(default_factory=dict)


def get_synchronized_time() -> float:
    """Wait for the GPU's queued work, and return the time."""
    if torch.cuda.is_available():
        torch.cuda.synchronize()
    return time.time()


def compute_median_interval(times: list[float]) -> float:
    """Return the median interval between the steps' end times, after the warm-up."""
    return statistics.median(later - earlier for earlier, later in pairwise(times[WARM_UP_STEPS:]))


def compute_mean_interval(times: list[float]) -> float:
    """Return the mean interval of a pipeline, whose results come in bursts.

    The first half is omitted, because it may consume prefetched work.
    """
    steady_times = times[len(times) // 2 :]
    return (steady_times[-1] - steady_times[0]) / (len(steady_times) - 1)


def read_and_reset_peak_gib() -> float | None:
    """Return the peak of allocated GPU memory in GiB, and reset it. Without a GPU, return None."""
    if not torch.cuda.is_available():
        return None
    peak_gib = torch.cuda.max_memory_allocated() / 2**30
    torch.cuda.reset_peak_memory_stats()
    return peak_gib
