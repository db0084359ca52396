"""Recordings → clips → features → zarr, and reading them back."""

from pathlib import Path

lazy from cache.reader import ClipDataset

__all__ = ["open_cache"]


def open_cache(location: str | Path) -> ClipDataset:
    """Open a cache in a directory or at an fsspec URL, as a torch Dataset."""
    return ClipDataset(location)
