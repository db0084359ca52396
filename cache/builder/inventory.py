"""The arrays that a cache's directory already has, including those of builds that were killed."""

import json
import os
from functools import cached_property
from pathlib import Path
from typing import Any

from cache.format import (
    LATENTS,
    METADATA_FILE,
    SHARDS_GROUP,
    TABLE_FIELDS,
    TOKENS,
    ArrayEntry,
    Extent,
    Field,
    Index,
    RecordingEntry,
    Row,
    get_prompt_path,
)
from cache.serialization import ARRAY_DIGEST_KEY, ROW_DIGESTS_KEY, SHARD_FORMAT, WEIGHTS_DIGEST_KEY, ShardAttributes

type FeatureRows = dict[str, dict[Field, Row]]  # by frames_id: its latents, and its tokens if they are stored


class Inventory:
    """A chunk counts as present if its file is long enough. Only `--verify` and the trainers read its bytes."""

    def __init__(self, root: Path, previous: Index | None) -> None:
        self._root = root
        self._previous = previous
        self._file_sizes: dict[str, int] = {}
        self.recordings = previous.recordings if previous else []

    @cached_property
    def table_rows(self) -> dict[tuple[Field, str], Row]:
        """The present rows of actions and state, by field and digest."""
        if not self._previous:
            return {}
        rows = {}
        for _, clip in self._previous.list_clips():
            for field, row in clip.fields.items():
                if field in TABLE_FIELDS and self._is_present(self._previous.get_extent(field, row)):
                    rows[field, row.digest] = row
        return rows

    def has_tables(self, recording: RecordingEntry) -> bool:
        """Return whether the actions and state of all the recording's clips are present."""
        for clip in recording.clips:
            for field, row in clip.fields.items():
                if field in TABLE_FIELDS and (field, row.digest) not in self.table_rows:
                    return False
        return True

    def find_features(self, index: Index) -> FeatureRows:
        """Return the present features of the shards that were encoded with the settings of `index`."""
        features: FeatureRows = {}
        encoder_fingerprint = index.encoder_fingerprint
        for shard_path in list_subdirectories(self._root, SHARDS_GROUP):
            shard = read_shard_attributes(self._root, shard_path)
            if not shard or shard.encoder_fingerprint != encoder_fingerprint:
                continue
            digests_by_field = {LATENTS: shard.digests}
            token_digests = read_token_digests(self._root, shard_path) if index.tokens_stored else None
            if token_digests:
                digests_by_field[TOKENS] = token_digests
            for row_index, frames_id in enumerate(shard.frames_ids):
                rows = self._find_present_rows(index, shard_path, row_index, digests_by_field)
                if frames_id and LATENTS in rows:
                    features.setdefault(frames_id, rows)
        return features

    def find_prompt(self, prompt: str, index: Index) -> ArrayEntry | None:
        return self.find_array(get_prompt_path(prompt), index.backbone.digests["text_encoder"])

    def find_array(self, array_path: str, weights_digest: str) -> ArrayEntry | None:
        """Return the array if it is present and was computed from the weights with `weights_digest`."""
        metadata = _read_metadata(self._root, array_path)
        attributes = metadata.get("attributes", {})
        if attributes.get(WEIGHTS_DIGEST_KEY) != weights_digest:
            return None
        array = ArrayEntry(array_path, metadata["shape"], metadata["data_type"], attributes[ARRAY_DIGEST_KEY])
        return array if self._is_present(array.get_extent) else None

    def _find_present_rows(
        self, index: Index, shard_path: str, row_index: int, digests_by_field: dict[Field, list[str | None]]
    ) -> dict[Field, Row]:
        rows = {}
        for field, digests in digests_by_field.items():
            digest = digests[row_index]
            if digest is None:
                continue
            row = Row(f"{shard_path}/{field}", row_index, digest)
            if self._is_present(index.get_extent(field, row)):
                rows[field] = row
        return rows

    def _is_present(self, extent: Extent) -> bool:
        if extent.path not in self._file_sizes:
            try:
                self._file_sizes[extent.path] = os.stat(f"{self._root}/{extent.path}").st_size  # noqa: PTH116
            except FileNotFoundError:
                return False
        return self._file_sizes[extent.path] >= extent.offset + extent.nbytes


def list_subdirectories(root: Path, group: str) -> list[str]:
    """Return the paths of a group's members, relative to the cache and sorted."""
    return sorted(f"{group}/{path.name}" for path in (root / group).glob("*/"))


def read_shard_attributes(root: Path, shard_path: str) -> ShardAttributes | None:
    metadata = _read_metadata(root, f"{shard_path}/{LATENTS}")
    try:
        return SHARD_FORMAT.deserialize(metadata["attributes"])
    except KeyError, TypeError:
        return None


def read_token_digests(root: Path, shard_path: str) -> list[str | None] | None:
    metadata = _read_metadata(root, f"{shard_path}/{TOKENS}")
    return metadata.get("attributes", {}).get(ROW_DIGESTS_KEY)


def _read_metadata(root: Path, array_path: str) -> dict[str, Any]:
    """Return an array's metadata. If it is missing or corrupt the result is empty, and the array is written again."""
    try:
        return json.loads((root / array_path / METADATA_FILE).read_bytes())
    except FileNotFoundError, ValueError:
        return {}
