"""Atomic file writes: a reader sees the old file or the complete new one."""

import os
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


@contextmanager
def write_atomically(path: Path) -> Iterator[Path]:
    """Yield a temporary path, which is flushed to disk and renamed to `path` if the block succeeds.

    Its name is unique, so concurrent writers of one `path` each publish a complete file.
    """
    temporary_path = path.with_name(f".partial-{uuid.uuid4().hex}{path.suffix}")
    try:
        yield temporary_path
        with temporary_path.open("rb+") as file:
            os.fsync(file.fileno())
        temporary_path.replace(path)
    finally:
        temporary_path.unlink(missing_ok=True)


def write_text(path: Path, text: str) -> None:
    """Write `text` atomically, as UTF-8."""
    with write_atomically(path) as temporary_path:
        # A lone surrogate, as in a path that is not UTF-8, becomes a \uXXXX escape, which JSON reads back.
        temporary_path.write_text(text, encoding="utf-8", errors="backslashreplace")
