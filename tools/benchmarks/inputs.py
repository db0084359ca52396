"""The inputs that our jobs and the reference share: a backbone, and recordings of a scrolling texture."""

from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pandas as pd
import torch

from benchmarks.measurement import BenchmarkConfig, get_synchronized_time
from cache.game import SF3
from cache.video.write import write_video
from stateplay_models.backbones.wan.modules import DiTSize
from stateplay_models.backbones.wan.random_weights import write_random_wan

CPU_DIT_SIZE = DiTSize(dim=384, ffn_dim=1024, num_heads=3, num_layers=4, text_dim=64)
PROMPT = "A fighter blocks high and low attacks, then answers with a rising kick. " * 2
STATE_VALUES = {"timer": 60, "hp1": 120, "hp2": 80, "meter1": 50, "meter2": 20}
FPS = 20
FRAMES_PER_ACTION = 10
PRESS_PROBABILITY = 0.3
TEXTURE_CELL_PIXELS = 16
SCROLL_PIXELS_PER_FRAME = 4
MATMUL_COUNT = 12


def prepare_benchmark(benches: list[BenchmarkConfig]) -> dict[str, float | str]:
    """Write the missing inputs, and return the report's description of the device."""
    write_inputs(benches)
    has_gpu = torch.cuda.is_available()
    return {
        "device": torch.cuda.get_device_name() if has_gpu else f"CPU, {torch.get_num_threads()} threads",
        "torch": str(torch.__version__),
        "matrix_flops": _measure_matmul_flops(),
    }


def write_inputs(benches: list[BenchmarkConfig]) -> None:
    """Write the backbone and the recordings that do not exist yet."""
    with ThreadPoolExecutor() as pool:
        futures = [
            pool.submit(_write_recording, bench, index)
            for bench in benches
            for index in range(bench.clip_count)
            if not bench.get_recording_path(index).exists()
        ]
        _write_backbone(benches[0].backbone)
        for future in futures:
            future.result()


def _measure_matmul_flops() -> float:
    """Return the device's FLOP/s on a large matrix product."""
    if torch.cuda.is_available():
        matrix = torch.randn(8192, 8192, device="cuda", dtype=torch.bfloat16)
    else:
        matrix = torch.randn(1024, 1024)
    end_times = []
    for _ in range(MATMUL_COUNT):
        torch.mm(matrix, matrix)
        end_times.append(get_synchronized_time())
    seconds = float(np.median(np.diff(end_times)))
    return 2 * len(matrix) ** 3 / seconds


def _write_backbone(directory: Path) -> None:
    if directory.exists():
        return
    temporary_directory = directory.with_name(f"{directory.name}.partial")
    if torch.cuda.is_available():
        write_random_wan(temporary_directory, DiTSize(), (160, 256), "cuda")
    else:
        write_random_wan(temporary_directory, CPU_DIT_SIZE, (16, 16))
    temporary_directory.rename(directory)


def _write_recording(bench: BenchmarkConfig, index: int) -> None:
    """Write a table of random presses, a prompt, and a video in which LEFT and RIGHT scroll a random texture."""
    generator = np.random.default_rng(index)
    path = bench.get_recording_path(index)
    path.parent.mkdir(parents=True, exist_ok=True)

    action_count = bench.frames // FRAMES_PER_ACTION + 1
    is_pressed = generator.random((action_count, len(SF3.buttons))) < PRESS_PROBABILITY
    rows = np.zeros((bench.frames, len(SF3.buttons)), int)
    action_rows = rows[::FRAMES_PER_ACTION]  # a view; the table records only the first frame of each action
    action_rows[:] = is_pressed[: len(action_rows)]
    table = pd.DataFrame(rows, columns=list(SF3.buttons)).assign(**STATE_VALUES)
    table.to_parquet(path.with_suffix(".parquet"))
    path.with_suffix(".txt").write_text(PROMPT)

    cell_shape = (bench.height // TEXTURE_CELL_PIXELS, bench.width // TEXTURE_CELL_PIXELS, 3)
    cells = generator.integers(256, size=cell_shape, dtype=np.uint8)
    texture = cells.repeat(TEXTURE_CELL_PIXELS, 0).repeat(TEXTURE_CELL_PIXELS, 1)
    directions = is_pressed[:, SF3.buttons.index("RIGHT")].astype(int) - is_pressed[:, SF3.buttons.index("LEFT")]
    offsets = SCROLL_PIXELS_PER_FRAME * directions.repeat(FRAMES_PER_ACTION)[: bench.frames].cumsum()
    write_video(path, (np.roll(texture, offset, 1) for offset in offsets), FPS, generated=False)
