"""The cache's layout on disk and the records of its index. docs/cache-format.md describes both.

Chunks are uncompressed and little-endian, so a clip's bytes can be read straight into a tensor. The index lives in
the root group's attributes and is replaced in one rename. The arrays that it refers to are written first and never
edited. cache/serialization.py has the keys under which each record is stored.

The default of a record's field is what a file without its key means.
"""

import json
import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Literal, NamedTuple

import numpy as np
import xxhash

from cache.spec import ClipSpec
from stateplay_models.backbones.base import Part

FORMAT_NAME = "stateplay-cache"
FORMAT_VERSION = 2

# Paths relative to the cache's root directory.
METADATA_FILE = "zarr.json"
SHARDS_GROUP = "shards"
TABLES_GROUP = "tables"
PROMPTS_GROUP = "prompts"
PATCH_EMBEDDING_GROUP = "patch_embedding"
BUILD_DIRECTORY = "stateplay_build"  # the builder's own files, which no reader needs
LOCK_FILE = f"{BUILD_DIRECTORY}/lock"
STAT_CACHE_FILE = f"{BUILD_DIRECTORY}/memo.json"
CORRUPTION_FILE = f"{BUILD_DIRECTORY}/damaged.json"
STAGING_DIRECTORY = f"{BUILD_DIRECTORY}/staging"

Field = Literal["input_latents", "clean_visual_tokens", "keyboard_action", "axis_action", "state"]
LATENTS: Field = "input_latents"
TOKENS: Field = "clean_visual_tokens"
BUTTONS: Field = "keyboard_action"
AXES: Field = "axis_action"
STATE: Field = "state"
TABLE_FIELDS = (BUTTONS, AXES, STATE)
DTYPES: dict[Field, str] = {LATENTS: "float16", TOKENS: "float16", BUTTONS: "uint8", AXES: "float32", STATE: "float32"}

SplitName = Literal["train", "held_out", "unused"]
TRAIN: SplitName = "train"
VALIDATION: SplitName = "held_out"
UNUSED: SplitName = "unused"

# The frame at which a video's validation part starts.
type Boundary = int | None
ALL_VALIDATION: Boundary = 0
ALL_TRAINING: Boundary = None

CONTENT_ID_LENGTH = 16  # hexadecimal digits


def compute_digest(values: np.ndarray) -> str:
    """Return the XXH3-128 digest of an array's bytes, in hexadecimal."""
    return xxhash.xxh3_128_hexdigest(np.ascontiguousarray(values).data)


def compute_fingerprint(*values: Any) -> str:
    """Return the digest of JSON values, in hexadecimal."""
    return xxhash.xxh3_128_hexdigest(json.dumps(values, sort_keys=True).encode())


def get_chunk_path(array_path: str, chunk_index: int, ndim: int) -> str:
    """Return the file of an array's chunk. Arrays are chunked along their first axis only."""
    other_indices = ".0" * (ndim - 1)
    return f"{array_path}/c.{chunk_index}{other_indices}"


def get_prompt_path(prompt: str) -> str:
    """Return the path of a prompt's embedding."""
    if prompt.isascii():
        return f"{PROMPTS_GROUP}/{compute_fingerprint(prompt)}"
    # Format version 1 could tokenize other characters wrongly, so its embeddings of them must not be found.
    return f"{PROMPTS_GROUP}/{compute_fingerprint(prompt, 2)}"


def get_video_digest(frames_id: str) -> str:
    return frames_id.partition("-")[0]


class Extent(NamedTuple):
    """A byte range of one file, which is read and verified as a unit."""

    path: str  # relative to the cache
    offset: int  # in bytes
    shape: tuple[int, ...]
    dtype: str
    digest: str

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * np.dtype(self.dtype).itemsize


class Row(NamedTuple):
    """The location and digest of one field of one clip."""

    array_path: str
    row_index: int
    digest: str


class ArrayEntry(NamedTuple):
    """An array of one chunk, which is always read in full."""

    array_path: str
    shape: list[int]
    dtype: str
    digest: str

    @property
    def get_extent(self) -> Extent:
        chunk_path = get_chunk_path(self.array_path, 0, len(self.shape))
        return Extent(chunk_path, 0, tuple(self.shape), self.dtype, self.digest)


class ClipEntry(NamedTuple):
    start_frame: int  # counted at the cache's frame rate
    frames_id: str  # the video's digest, a dash, and a digest of the frame indices and of how they are decoded
    table_rows: int
    fields: dict[Field, Row]
    split: SplitName = TRAIN
    scene_start: int = 0  # the first frame after the last cut or gap before the clip

    @property
    def has_actions(self) -> bool:
        return BUTTONS in self.fields or AXES in self.fields

    @property
    def content_id(self) -> str:
        """Equal for clips with equal latents. Before a clip is encoded, it is its `frames_id`."""
        if LATENTS in self.fields:
            return self.fields[LATENTS].digest[:CONTENT_ID_LENGTH]
        return self.frames_id

    def get_digest(self, name: Field) -> str:
        """Return the digest of a field, or an empty string if the clip lacks it."""
        return self.fields[name].digest if name in self.fields else ""


class EpisodeStart(NamedTuple):
    name: str  # equal in all videos that show the episode
    start_frame: int  # counted at the cache's frame rate


class RecordingEntry(NamedTuple):
    source: str
    digest: str  # of the video's bytes
    copy_index: int  # distinguishes recordings with the same digest
    prompt: str
    group: str | None
    missing_state_columns: list[str]
    inputs_fingerprint: str  # while it is unchanged, the table need not be read again
    clips: list[ClipEntry]
    stated_split: SplitName | None = None  # from a metadata file's split column
    weight: float = 1.0  # how often its clips are sampled, relative to others
    note: str = ""  # describes the parts that give no clip
    rules_version: int = 1  # of the rules that selected its frames and labels
    stream_digest: str = ""  # of the video's packets, which a remux keeps
    episodes: tuple[EpisodeStart, ...] = ()  # in order; empty unless another camera's video shows one of them

    def describe_clip(self, clip: ClipEntry) -> str:
        return f"{self.source} at frame {clip.start_frame}"


class SkippedRecording(NamedTuple):
    """A recording that gives no clip."""

    source: str
    cause: str
    too_short: bool = False


class VideoSplit(NamedTuple):
    """A video's boundary, and the values by which a remuxed or overwritten file is recognized."""

    boundary: Boundary
    source: str
    groups: list[str]
    stream_digest: str = ""


class ClipSplit(NamedTuple):
    split: SplitName
    video_boundary: Boundary


class SplitRecord(NamedTuple):
    """All that the cache has decided about its split, including for videos and clips that it has since lost."""

    fraction: float
    videos: dict[str, VideoSplit]  # by video digest
    retired_clips: dict[str, ClipSplit]  # by content id


class BackboneEntry(NamedTuple):
    name: str
    location: str
    digests: dict[Part, str]
    token_width: int


@dataclass(frozen=True)
class Index:
    """A cache's settings, and the location of every value in it."""

    spec: ClipSpec
    stride: int
    game_flags: dict[str, Any]  # as passed to earlier builds, for later ones that leave them unset
    backbone: BackboneEntry
    tokens_stored: bool
    is_complete: bool = False  # False until the first build ends; its recordings have no clips until then
    patch_embedding: dict[str, ArrayEntry] = field(default_factory=dict)
    prompts: dict[str, ArrayEntry] = field(default_factory=dict)
    recordings: list[RecordingEntry] = field(default_factory=list)
    skipped: list[SkippedRecording] = field(default_factory=list)
    split: SplitRecord = field(default_factory=lambda: SplitRecord(0.0, {}, {}))
    format_version: int = FORMAT_VERSION  # of the file that it was read from

    @cached_property
    def shapes(self) -> dict[Field, tuple[int, ...]]:
        """The shape of each field of one clip."""
        spec = self.spec
        token_count = spec.latent_frames * math.prod(spec.grid)
        return {
            LATENTS: spec.latent_shape,
            TOKENS: (token_count, self.backbone.token_width),
            BUTTONS: (spec.num_frames, len(spec.game.buttons)),
            AXES: (spec.num_frames, len(spec.game.axes)),
            STATE: (spec.num_frames, len(spec.game.state)),
        }

    @cached_property
    def clip_bytes(self) -> dict[Field, int]:
        """The size of each field of one clip."""
        return {name: math.prod(shape) * np.dtype(DTYPES[name]).itemsize for name, shape in self.shapes.items()}

    @property
    def feature_fields(self) -> tuple[Field, ...]:
        """The fields that are computed from a clip's frames and stored in shards."""
        return (LATENTS, TOKENS) if self.tokens_stored else (LATENTS,)

    @property
    def encoder_fingerprint(self) -> str:
        """The fingerprint of all settings that turn frames into features. A shard with another one is never used."""
        spec = self.spec
        return compute_fingerprint(spec.height, spec.width, spec.num_frames, spec.fit, self.backbone.digests)

    def get_extent(self, name: Field, row: Row) -> Extent:
        """Return the bytes of a row. Features have a chunk per clip, and a table array is a single chunk."""
        if name in TABLE_FIELDS:
            chunk_index = 0
            offset = row.row_index * self.clip_bytes[name]
        else:
            chunk_index = row.row_index
            offset = 0
        shape = self.shapes[name]
        chunk_path = get_chunk_path(row.array_path, chunk_index, 1 + len(shape))
        return Extent(chunk_path, offset, shape, DTYPES[name], row.digest)

    def list_clips(self) -> list[tuple[RecordingEntry, ClipEntry]]:
        """Return every clip with its recording, in the order of the dataset."""
        return [(recording, clip) for recording in self.recordings for clip in recording.clips]

    def iterate_extents(self) -> Iterator[tuple[str, Extent]]:
        """Yield every extent that the index refers to, after a description for messages."""
        for recording, clip in self.list_clips():
            for name, row in clip.fields.items():
                yield f"{name} of {recording.describe_clip(clip)}", self.get_extent(name, row)
        for prompt, array in self.prompts.items():
            yield f"embedding of the prompt {prompt!r:.80}", array.get_extent
        for part, array in self.patch_embedding.items():
            yield f"patch embedding's {part}", array.get_extent
