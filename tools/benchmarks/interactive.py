"""The frame rate of interactive generation through the Python API, with decoding, over several windows."""

import time
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
from demo import CACHE_FLAGS, SMALL_STATE

from benchmarks.measurement import WARM_UP_STEPS
from cache.builder import cli as build_cli
from trainer import cli
lazy from recorder.record import record_gameplay
lazy from trainer import WorldModel

TINY_CHUNK_FRAMES = (1, 2)
TINY_STEP_COUNT = 100


def measure_frames_per_second(checkpoint: Path, step_count: int = 9) -> float:
    """Measure the decoded frames per second over `step_count` steps, after the warm-up."""
    world = WorldModel.load(checkpoint)
    black_image = np.zeros((world.spec.height, world.spec.width, 3), np.uint8)
    episode = world.start(black_image)
    end_times = []
    for _ in range(WARM_UP_STEPS + 1 + step_count):
        episode.step({world.action_names[0]: 1})
        end_times.append(time.perf_counter())
    seconds = end_times[-1] - end_times[WARM_UP_STEPS]
    return step_count * world.frames_per_step / seconds


def measure_on_tiny() -> dict[str, float]:
    """Measure the frames per second of causal models on the `tiny` backbone, at the demo's sizes."""
    frame_rates = {}
    with TemporaryDirectory() as directory:
        recordings_directory = Path(directory) / "recordings"
        cache_directory = Path(directory) / "cache"
        record_gameplay(
            recordings_directory,
            "Turret-v0",
            episodes=1,
            max_frames=17,
            seed=0,
            resolution="",
            shards=None,
            mouse_look=False,
        )
        build_cli.main(["--videos", str(recordings_directory), "--cache", str(cache_directory), *CACHE_FLAGS.split()])

        for chunk_frames in TINY_CHUNK_FRAMES:
            output_directory = Path(directory) / f"run-{chunk_frames}"
            flags = f"{SMALL_STATE} --use_transition_loss false --max_train_steps 1 --chunk_frames {chunk_frames}"
            cli.main(
                ["stage2", *flags.split(), "--cache", str(cache_directory), "--output_path", str(output_directory)]
            )
            checkpoint = output_directory / "step-1.safetensors"
            frame_rates[f"--chunk_frames {chunk_frames}"] = measure_frames_per_second(checkpoint, TINY_STEP_COUNT)
    return frame_rates
