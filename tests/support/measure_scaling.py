"""Measure how build_cache scales, with the tiny backbone, on Linux.

python tests/support/measure_scaling.py SCRATCH_DIRECTORY
"""

import json
import os
import shutil
import subprocess
import sys
import time
from pathlib import Path

from recordings import GAME, draw_random_buttons, make_numbered_frame, write_frames, write_table

BUILD = [sys.executable, str(Path(__file__).parents[2] / "tools" / "build_cache.py"), "--backbone", "tiny"]
OPEN = (
    "import sys, time, cache.reader; t = time.time(); cache.open_cache(sys.argv[1]); print(f'{time.time() - t:.2f} s')"
)


def write_recordings_once(directory, count, frames, size):
    if not (directory / "game.json").exists():
        for index in range(count):
            images = (make_numbered_frame(index // 16 + frame, index % 16, size) for frame in range(frames))
            write_frames(directory / f"{index}.mp4", images)
            write_table(directory / f"{index}.csv", draw_random_buttons(frames, index))
        (directory / "game.json").write_text(json.dumps(GAME))
    return directory


def measure_build(label, *arguments):
    started = time.monotonic()
    process = subprocess.Popen([*BUILD, *map(str, arguments)], stdout=subprocess.PIPE, stderr=subprocess.DEVNULL)
    last_line = process.stdout.read().decode().splitlines()[-1]
    _, status, usage = os.wait4(process.pid, 0)
    assert status == 0
    wall = time.monotonic() - started
    cpu = usage.ru_utime + usage.ru_stime
    print(f"{label:<28}{wall:6.1f} s wall {cpu:6.1f} s CPU {usage.ru_maxrss / 1024:5.0f} MiB   {last_line}", flush=True)


def main(scratch):
    cases = {f"{count} clips": (count, 9, (32, 32), 9) for count in (1000, 10000)}
    cases |= {f"{minutes} minutes": (1, minutes * 60 * 20, (64, 96), 101) for minutes in (6, 60)}
    for label, (count, frames, size, num_frames) in cases.items():
        cache = scratch / f"cache of {label}"
        shutil.rmtree(cache, ignore_errors=True)
        flags = ["--videos", write_recordings_once(scratch / label, count, frames, size), "--cache", cache]
        measure_build(label, *flags, "--height", size[0], "--width", size[1], "--num_frames", num_frames)
        if count == 10000:
            measure_build(f"{label}, unchanged", *flags)
            print("open_cache:", end=" ", flush=True)
            subprocess.run([sys.executable, "-c", OPEN, cache], check=True)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
