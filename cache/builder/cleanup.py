"""Deleting files from a cache's directory. The caller holds the cache's lock."""

import shutil
from collections.abc import Collection
from pathlib import Path

from cache.builder.inventory import list_subdirectories, read_shard_attributes
from cache.format import (
    BUILD_DIRECTORY,
    LATENTS,
    PATCH_EMBEDDING_GROUP,
    PROMPTS_GROUP,
    SHARDS_GROUP,
    STAGING_DIRECTORY,
    TABLES_GROUP,
    TOKENS,
    Index,
    get_chunk_path,
    get_video_digest,
)

TEMPORARY_FILE_PATTERN = ".partial-*"  # as cache/io/atomic.py names them


def clear_staging(root: Path) -> None:
    """Delete the shards that were never published."""
    for shard_path in list_subdirectories(root, STAGING_DIRECTORY):
        _remove_directory(root / shard_path)


def remove_temporary_files(root: Path) -> None:
    """Delete the files that a killed build was writing."""
    paths = list(root.glob(TEMPORARY_FILE_PATTERN))
    for group in (SHARDS_GROUP, TABLES_GROUP, PROMPTS_GROUP, PATCH_EMBEDDING_GROUP, BUILD_DIRECTORY):
        paths += (root / group).rglob(TEMPORARY_FILE_PATTERN)
    for path in paths:
        path.unlink(missing_ok=True)


def remove_tokens(root: Path) -> None:
    for shard_path in list_subdirectories(root, SHARDS_GROUP):
        _remove_directory(root / shard_path / TOKENS)


def remove_unused_arrays(root: Path, index: Index, protected_digests: Collection[str]) -> None:
    """Delete all that `index` does not refer to, except the features of the videos with `protected_digests`."""
    kept_chunks = {extent.path for _, extent in index.iterate_extents()}
    kept_chunks |= _list_feature_chunks(root, index, protected_digests)
    kept_directories = {"/".join(chunk_path.split("/")[:2]) for chunk_path in kept_chunks}  # GROUP/NAME

    for group in (SHARDS_GROUP, TABLES_GROUP, PROMPTS_GROUP):
        for directory in list_subdirectories(root, group):
            if directory not in kept_directories:
                _remove_directory(root / directory)
    for chunk_file in (root / SHARDS_GROUP).glob("*/*/c.*"):
        chunk_path = chunk_file.relative_to(root)
        is_in_kept_shard = chunk_path.parents[1].as_posix() in kept_directories
        if is_in_kept_shard and chunk_path.as_posix() not in kept_chunks:
            chunk_file.unlink()


def _list_feature_chunks(root: Path, index: Index, video_digests: Collection[str]) -> set[str]:
    chunk_paths = set()
    for shard_path in list_subdirectories(root, SHARDS_GROUP):
        shard = read_shard_attributes(root, shard_path)
        if not shard:
            continue
        for row_index, frames_id in enumerate(shard.frames_ids):
            if frames_id and get_video_digest(frames_id) in video_digests:
                for field in (LATENTS, TOKENS):
                    chunk_paths.add(get_chunk_path(f"{shard_path}/{field}", row_index, 1 + len(index.shapes[field])))
    return chunk_paths


def _remove_directory(directory: Path) -> None:
    # Windows cannot delete a file that a trainer is reading. A later build deletes it.
    shutil.rmtree(directory, ignore_errors=True)
