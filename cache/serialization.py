"""The serialized form of the index and of the arrays' attributes.

Every key, and the order of every positional list, is written out here, so renaming or reordering the fields of a
record does not change the files. tests/cache/test_serialization.py compares them with literal values.
"""

import json
from typing import Any, NamedTuple

import xxhash

from cache.format import (
    FORMAT_NAME,
    FORMAT_VERSION,
    METADATA_FILE,
    ArrayEntry,
    BackboneEntry,
    ClipEntry,
    ClipSplit,
    EpisodeStart,
    Index,
    RecordingEntry,
    Row,
    SkippedRecording,
    SplitRecord,
    VideoSplit,
)
from cache.spec import ClipSpec
from stateplay_models.errors import UserError
from stateplay_models.records import RecordFormat

DIGEST_PLACEHOLDER = "?" * 32


class ShardAttributes(NamedTuple):
    """The attributes of a shard's latents. Both lists have a value per row, which is None for an unwritten row."""

    digests: list[str | None]
    encoder_fingerprint: str
    frames_ids: list[str | None]


# Each mapping is {serialized key: field name}, in the order of the file.
SHARD_FORMAT = RecordFormat(
    ShardAttributes, {"digests": "digests", "encoder": "encoder_fingerprint", "frames_ids": "frames_ids"}
)
ARRAY_FORMAT = RecordFormat(ArrayEntry, {"array": "array_path", "shape": "shape", "dtype": "dtype", "digest": "digest"})
BACKBONE_FORMAT = RecordFormat(
    BackboneEntry, {"name": "name", "location": "location", "digests": "digests", "token_width": "token_width"}
)
SKIPPED_FORMAT = RecordFormat(SkippedRecording, {"source": "source", "cause": "cause", "too_short": "too_short"})
VIDEO_SPLIT_FORMAT = RecordFormat(
    VideoSplit, {"held_from": "boundary", "source": "source", "groups": "groups", "stream": "stream_digest"}
)
CLIP_FORMAT = RecordFormat(
    ClipEntry,
    {
        "start_frame": "start_frame",
        "frames_id": "frames_id",
        "table_rows": "table_rows",
        "fields": "fields",
        "side": "split",
        "scene_start": "scene_start",
    },
)
RECORDING_FORMAT = RecordFormat(
    RecordingEntry,
    {
        "source": "source",
        "digest": "digest",
        "copy": "copy_index",
        "prompt": "prompt",
        "group": "group",
        "missing_state_columns": "missing_state_columns",
        "inputs": "inputs_fingerprint",
        "clips": "clips",
        "split": "stated_split",
        "weight": "weight",
        "note": "note",
        "rules": "rules_version",
        "stream": "stream_digest",
        "episodes": "episodes",
    },
)

# The attributes of the other arrays.
ROW_DIGESTS_KEY = "digests"  # of a shard's tokens: a digest or None per row
ARRAY_DIGEST_KEY = "digest"  # of an array of one chunk
WEIGHTS_DIGEST_KEY = "origin"  # of the weights that a prompt embedding or the patch embedding comes from


def serialize_group(attributes: dict[str, Any] | None = None) -> str:
    """Return the text of a zarr group's metadata file."""
    metadata = {"zarr_format": 3, "node_type": "group", "attributes": attributes or {}}
    return json.dumps(metadata, separators=(",", ":"))


def serialize_index(index: Index) -> str:
    """Return the text of the root group's metadata file. Its last value is the digest of all bytes before it."""
    attributes = {
        "format": FORMAT_NAME,
        "format_version": FORMAT_VERSION,
        "complete": index.is_complete,
        "spec": index.spec.to_json(),
        "stride": index.stride,
        "game_flags": index.game_flags,
        "backbone": BACKBONE_FORMAT.serialize(index.backbone),
        "tokens_stored": index.tokens_stored,
        "patch_embedding": {part: ARRAY_FORMAT.serialize(array) for part, array in index.patch_embedding.items()},
        "prompts": {prompt: ARRAY_FORMAT.serialize(array) for prompt, array in index.prompts.items()},
        "recordings": [_serialize_recording(recording) for recording in index.recordings],
        "skipped": [SKIPPED_FORMAT.serialize(skipped) for skipped in index.skipped],
        "split": _serialize_split(index.split),
        "digest": DIGEST_PLACEHOLDER,
    }
    head, _, tail = serialize_group(attributes).rpartition(DIGEST_PLACEHOLDER)
    return head + xxhash.xxh3_128_hexdigest(head.encode()) + tail


def deserialize_index(document: bytes, location: str) -> Index:
    """Parse and verify the root group's metadata file. `location` names the cache in error messages."""
    try:
        attributes = json.loads(document).get("attributes", {})
        _validate_format(attributes, location)
        expected_digest = attributes["digest"]
        head, _, _ = document.rpartition(expected_digest.encode())
        if xxhash.xxh3_128_hexdigest(head) != expected_digest:
            raise ValueError("it does not match its digest")
        return Index(
            spec=ClipSpec.from_json(attributes["spec"]),
            stride=attributes["stride"],
            game_flags=attributes["game_flags"],
            backbone=BACKBONE_FORMAT.deserialize(attributes["backbone"]),
            tokens_stored=attributes["tokens_stored"],
            is_complete=attributes["complete"],
            patch_embedding=_deserialize_arrays(attributes["patch_embedding"]),
            prompts=_deserialize_arrays(attributes["prompts"]),
            recordings=[_deserialize_recording(values) for values in attributes["recordings"]],
            skipped=[SKIPPED_FORMAT.deserialize(values) for values in attributes["skipped"]],
            split=_deserialize_split(attributes.get("split")),
            format_version=attributes["format_version"],
        )
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise UserError(
            f"{location}/{METADATA_FILE} is corrupt ({error!s:.100}). Delete that file and run build_cache again with "
            "the first build's flags: the encoded clips will be found and kept."
        ) from error


def _validate_format(attributes: dict[str, Any], location: str) -> None:
    if attributes.get("format") != FORMAT_NAME:
        raise UserError(f"{location} is a zarr store, but not a cache made by build_cache.")
    version = attributes["format_version"]
    if version > FORMAT_VERSION:
        raise UserError(
            f"{location} has format version {version}, and this release reads up to {FORMAT_VERSION}. "
            "Upgrade stateplay-trainer."
        )


def _deserialize_arrays(values_by_name: dict[str, Any]) -> dict[str, ArrayEntry]:
    return {name: ARRAY_FORMAT.deserialize(values) for name, values in values_by_name.items()}


def _serialize_recording(recording: RecordingEntry) -> dict[str, Any]:
    values = RECORDING_FORMAT.serialize(recording)
    values["clips"] = [_serialize_clip(clip) for clip in recording.clips]
    values["episodes"] = [[episode.name, episode.start_frame] for episode in recording.episodes]
    if not recording.episodes:  # release 0.2.0 can open an index without this key
        del values["episodes"]
    return values


def _deserialize_recording(values: dict[str, Any]) -> RecordingEntry:
    values["clips"] = [_deserialize_clip(clip_values) for clip_values in values["clips"]]
    if "episodes" in values:
        values["episodes"] = tuple(EpisodeStart(name=name, start_frame=frame) for name, frame in values["episodes"])
    return RECORDING_FORMAT.deserialize(values)


def _serialize_clip(clip: ClipEntry) -> dict[str, Any]:
    values = CLIP_FORMAT.serialize(clip)
    values["fields"] = {name: [row.array_path, row.row_index, row.digest] for name, row in clip.fields.items()}
    return values


def _deserialize_clip(values: dict[str, Any]) -> ClipEntry:
    rows = values["fields"]
    for name, (array_path, row_index, digest) in rows.items():
        rows[name] = Row(array_path=array_path, row_index=row_index, digest=digest)
    return CLIP_FORMAT.deserialize(values)


def _serialize_split(record: SplitRecord) -> dict[str, Any]:
    return {
        "fraction": record.fraction,
        "videos": {digest: VIDEO_SPLIT_FORMAT.serialize(video) for digest, video in record.videos.items()},
        "retired": {content_id: [clip.split, clip.video_boundary] for content_id, clip in record.retired_clips.items()},
    }


def _deserialize_split(values: dict[str, Any] | None) -> SplitRecord:
    if values is None:
        return SplitRecord(fraction=0.0, videos={}, retired_clips={})
    videos = {digest: VIDEO_SPLIT_FORMAT.deserialize(video) for digest, video in values["videos"].items()}
    retired_clips = {
        content_id: ClipSplit(split=split, video_boundary=boundary)
        for content_id, (split, boundary) in values["retired"].items()
    }
    return SplitRecord(fraction=values["fraction"], videos=videos, retired_clips=retired_clips)
