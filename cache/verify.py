"""Verifying every value of a cache against its digest, and passing the corrupt chunks on to the next build."""

import json
from collections.abc import Collection
from pathlib import Path
from typing import NamedTuple

from cache.format import CORRUPTION_FILE, Extent, Index
from cache.io.atomic import write_text
from cache.io.progress import map_with_progress
from cache.store import CorruptionError, Store


class Corruption(NamedTuple):
    """A corrupt extent. The field names are keys of `inspect_cache --json`."""

    what: str  # a description, such as the field and its clip
    path: str  # of the chunk, relative to the cache
    cause: str


def find_corruption(store: Store, index: Index, only_paths: Collection[str] | None = None) -> list[Corruption]:
    """Read all extents of the index, or those in the chunks `only_paths`, and return the corrupt ones."""

    def find_read_error(extent: Extent) -> str | None:
        try:
            store.read(extent)
        except CorruptionError as error:
            return str(error)
        return None

    described_extents = [
        (description, extent)
        for description, extent in index.iterate_extents()
        if only_paths is None or extent.path in only_paths
    ]
    distinct_extents = list(dict.fromkeys(extent for _, extent in described_extents))
    errors = map_with_progress(find_read_error, distinct_extents, "Verifying")
    error_by_extent = {extent: error for extent, error in zip(distinct_extents, errors, strict=True) if error}
    return [
        Corruption(description, extent.path, error_by_extent[extent])
        for description, extent in described_extents
        if extent in error_by_extent
    ]


def record_corruption(root: Path, corruptions: list[Corruption]) -> None:
    """Record the paths of corrupt chunks for the next build."""
    chunk_paths = sorted({corruption.path for corruption in corruptions})
    record_path = root / CORRUPTION_FILE
    record_path.parent.mkdir(exist_ok=True)
    write_text(record_path, json.dumps(chunk_paths))


def remove_corrupt_chunks(root: Path, index: Index, verify_all: bool) -> None:
    """Verify the recorded chunks, or all, and delete the corrupt ones so that the build writes them again."""
    record_path = root / CORRUPTION_FILE
    if not verify_all and not record_path.exists():
        return
    only_paths = None if verify_all else set(json.loads(record_path.read_bytes()))
    for corruption in find_corruption(Store(root), index, only_paths):
        (root / corruption.path).unlink(missing_ok=True)
    record_path.unlink(missing_ok=True)
