"""Writing a cache's arrays. Each file appears by a rename, after its bytes are on disk."""

import itertools
import os
import time
import uuid
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
lazy import zarr

from cache.builder.inventory import read_shard_attributes, read_token_digests
from cache.format import (
    BUILD_DIRECTORY,
    DTYPES,
    LATENTS,
    METADATA_FILE,
    PATCH_EMBEDDING_GROUP,
    PROMPTS_GROUP,
    SHARDS_GROUP,
    STAGING_DIRECTORY,
    TABLES_GROUP,
    TOKENS,
    ArrayEntry,
    Field,
    Index,
    Row,
    compute_digest,
    get_chunk_path,
)
from cache.io.atomic import write_atomically, write_text
from cache.serialization import (
    ARRAY_DIGEST_KEY,
    ROW_DIGESTS_KEY,
    SHARD_FORMAT,
    WEIGHTS_DIGEST_KEY,
    ShardAttributes,
    serialize_group,
    serialize_index,
)

MAX_TABLE_ARRAY_BYTES = 2**18  # a reader at a URL downloads the full array for one clip's rows


def create_groups(root: Path) -> None:
    for group in (SHARDS_GROUP, TABLES_GROUP, PROMPTS_GROUP, PATCH_EMBEDDING_GROUP, BUILD_DIRECTORY, STAGING_DIRECTORY):
        metadata_path = root / group / METADATA_FILE
        if not metadata_path.exists():
            metadata_path.parent.mkdir(exist_ok=True)
            write_text(metadata_path, serialize_group())


def write_index(root: Path, index: Index) -> None:
    """Replace the cache's index. Readers that open the cache from now on see the new one."""
    write_text(root / METADATA_FILE, serialize_index(index))


def write_array(root: Path, array_path: str, values: np.ndarray, weights_digest: str | None = None) -> ArrayEntry:
    """Write an array of one chunk. `weights_digest` identifies the weights that computed it, if any did."""
    directory = root / array_path
    directory.mkdir(exist_ok=True)
    (directory / METADATA_FILE).unlink(missing_ok=True)  # it must never describe the new chunk with the old digest
    digest = _write_chunk(directory, 0, values, values.ndim)
    attributes = {} if weights_digest is None else {WEIGHTS_DIGEST_KEY: weights_digest}
    attributes[ARRAY_DIGEST_KEY] = digest
    _write_array_metadata(directory, values.shape, len(values), values.dtype.name, attributes)
    return ArrayEntry(array_path, list(values.shape), values.dtype.name, digest)


def write_table_rows(root: Path, field: Field, values_by_digest: Mapping[str, np.ndarray]) -> list[Row]:
    """Pack clips' actions or state into new arrays, and return the row of each."""
    if not values_by_digest:
        return []
    digests = sorted(values_by_digest)
    rows_per_array = max(1, MAX_TABLE_ARRAY_BYTES // values_by_digest[digests[0]].nbytes)
    rows = []
    for array_digests in itertools.batched(digests, rows_per_array, strict=False):
        values = np.stack([values_by_digest[digest] for digest in array_digests])
        array_path = f"{TABLES_GROUP}/{field}-{compute_digest(values)}"
        write_array(root, array_path, values)
        rows += [Row(array_path, row_index, digest) for row_index, digest in enumerate(array_digests)]
    return rows


class _WrittenClip(NamedTuple):
    frames_id: str | None
    digests: dict[Field, str]


class ShardWriter:
    """A new shard, which one rank fills in the staging directory. Threads may write different rows at once."""

    def __init__(self, root: Path, index: Index) -> None:
        timestamp = time.strftime("%Y%m%d-%H%M%S", time.gmtime())
        self._root = root
        self._index = index
        self._directory = root / STAGING_DIRECTORY / f"{timestamp}-{uuid.uuid4().hex[:12]}"
        self._clip_by_row: dict[int, _WrittenClip] = {}
        self._directory.mkdir()
        for field in index.feature_fields:
            (self._directory / field).mkdir()

    def write_clip(self, row_index: int, frames_id: str, features: Sequence[np.ndarray]) -> None:
        """Write `features`: a clip's latents and, if they are stored, its tokens."""
        digests = {}
        for field, values in zip(self._index.feature_fields, features, strict=True):
            digests[field] = _write_chunk(self._directory / field, row_index, values, 1 + values.ndim)
        self._clip_by_row[row_index] = _WrittenClip(frames_id, digests)

    def publish(self) -> None:
        """Write the metadata and move the shard among the published ones, unless it is empty."""
        if not self._clip_by_row:
            return
        row_count = max(self._clip_by_row) + 1
        unwritten_clip = _WrittenClip(frames_id=None, digests={})
        clips = [self._clip_by_row.get(row_index, unwritten_clip) for row_index in range(row_count)]
        shard_attributes = ShardAttributes(
            digests=[clip.digests.get(LATENTS) for clip in clips],
            encoder_fingerprint=self._index.encoder_fingerprint,
            frames_ids=[clip.frames_id for clip in clips],
        )
        latents_shape = (row_count, *self._index.shapes[LATENTS])
        attributes = SHARD_FORMAT.serialize(shard_attributes)
        _write_array_metadata(self._directory / LATENTS, latents_shape, 1, DTYPES[LATENTS], attributes)
        if self._index.tokens_stored:
            _write_token_metadata(self._directory, self._index, [clip.digests.get(TOKENS) for clip in clips])
        write_text(self._directory / METADATA_FILE, serialize_group())
        self._directory.rename(self._root / SHARDS_GROUP / self._directory.name)


class TokenWriter:
    """Adds tokens to rows of a published shard. A row counts as present once `publish` has recorded its digest."""

    def __init__(self, root: Path, index: Index, shard_path: str, row_indices: Sequence[int]) -> None:
        self._shard_directory = root / shard_path
        self._index = index
        shard = read_shard_attributes(root, shard_path)
        assert shard, f"{shard_path} has lost its metadata since the build was planned"
        self._digests = read_token_digests(root, shard_path) or [None for _ in shard.digests]
        for row_index in row_indices:
            self._digests[row_index] = None
        (self._shard_directory / TOKENS).mkdir(exist_ok=True)
        self.publish()

    def write_tokens(self, row_index: int, features: Sequence[np.ndarray]) -> None:
        (tokens,) = features
        self._digests[row_index] = _write_chunk(self._shard_directory / TOKENS, row_index, tokens, 1 + tokens.ndim)

    def publish(self) -> None:
        _write_token_metadata(self._shard_directory, self._index, self._digests)


def _write_chunk(array_directory: Path, chunk_index: int, values: np.ndarray, ndim: int) -> str:
    """Write a chunk of an array with `ndim` dimensions, and return its digest."""
    values = np.ascontiguousarray(values)
    chunk_path = Path(get_chunk_path(os.fspath(array_directory), chunk_index, ndim))
    with write_atomically(chunk_path) as temporary_path:
        temporary_path.write_bytes(values.data)
    return compute_digest(values)


def _write_token_metadata(shard_directory: Path, index: Index, digests: list[str | None]) -> None:
    shape = (len(digests), *index.shapes[TOKENS])
    _write_array_metadata(shard_directory / TOKENS, shape, 1, DTYPES[TOKENS], {ROW_DIGESTS_KEY: digests})


def _write_array_metadata(
    array_directory: Path, shape: Sequence[int], rows_per_chunk: int, dtype: str, attributes: dict[str, Any]
) -> None:
    memory_store: dict[str, Any] = {}  # zarr creates the metadata here, and it is then written atomically
    zarr.create_array(
        memory_store,
        shape=tuple(shape),
        chunks=(rows_per_chunk, *shape[1:]),
        dtype=dtype,
        compressors=None,
        fill_value=255 if dtype == "uint8" else np.nan,  # what zarr's own reader returns for a missing chunk
        chunk_key_encoding={"name": "default", "separator": "."},
        attributes=attributes,
    )
    write_text(array_directory / METADATA_FILE, memory_store[METADATA_FILE].to_bytes().decode())
