"""Progress bars that work on a terminal and in a log file."""

import os
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Any

from tqdm import tqdm

SECONDS_BETWEEN_LOG_LINES = 30
TERMINAL_DELAY_SECONDS = 0.5  # a shorter task shows no bar
MAX_THREAD_COUNT = 16


def create_progress_bar(
    label: str,
    items: Iterable[Any] | None = None,
    total: int | None = None,
    unit: str = "it",
    done: int = 0,
    enabled: bool = True,
) -> tqdm:
    """Create a bar that redraws itself on a terminal, and otherwise prints a line every SECONDS_BETWEEN_LOG_LINES."""
    display_options: dict[str, Any]
    if sys.stderr.isatty():
        display_options = {"delay": TERMINAL_DELAY_SECONDS}
    else:
        display_options = {"mininterval": SECONDS_BETWEEN_LOG_LINES, "miniters": 1, "bar_format": "{l_bar}{r_bar}\n"}
    return tqdm(items, desc=label, total=total, unit=unit, initial=done, disable=not enabled, **display_options)


def print_line(text: str) -> None:
    """Print a line to stdout without corrupting a progress bar."""
    with suppress(OSError):  # a closed terminal must not abort a save
        if sys.stderr.isatty():
            tqdm.write(text)
        else:
            print(text, flush=True)


def map_with_progress[Item, Result](
    function: Callable[[Item], Result], items: Sequence[Item], label: str
) -> Iterator[Result]:
    """Apply `function` to `items` in a thread pool, and yield the results in order."""
    cpu_count = os.process_cpu_count() or 1
    pool = ThreadPoolExecutor(min(MAX_THREAD_COUNT, cpu_count))
    try:
        results = pool.map(function, items)
        yield from create_progress_bar(label, results, total=len(items), unit="file", enabled=bool(items))
    finally:
        pool.shutdown(cancel_futures=True)
