"""A cache as a torch Dataset."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import Dataset

from cache.format import (
    AXES,
    BUTTONS,
    DTYPES,
    LATENTS,
    STATE,
    TABLE_FIELDS,
    TOKENS,
    ClipEntry,
    Extent,
    Field,
    Index,
    RecordingEntry,
    SplitName,
    compute_fingerprint,
)
from cache.migrations import compute_version_1_digest, derive_version_1_split, migrate_index
from cache.report import describe_split
from cache.split import resize_split
from cache.store import CorruptionError, NoCacheError, Store
from stateplay_models.configs import Axis
from stateplay_models.errors import UserError
from stateplay_models.patch_embedding import PatchEmbedding


@dataclass(frozen=True, slots=True)
class ClipRecord:
    """A clip's metadata, which is available without reading any chunk."""

    key: str  # unique in the cache; unchanged by rebuilds, and by moves of the cache or the recordings
    digest: str  # of the latents, buttons, state and prompt
    source: str
    start_frame: int  # counted at the cache's frame rate
    video_digest: str  # the digest of the video
    group: str | None
    prompt: str
    has_actions: bool
    has_state: bool
    missing_state_columns: tuple[str, ...]
    content_id: str  # equal for clips with equal latents
    stream_digest: str  # the digest of the video's packets, or empty
    split: SplitName  # its split in the cache
    weight: float
    scene: str  # equal for the clips of a recording that have no cut or gap between them


class ClipDataset(Dataset[dict[str, Any]]):
    """The clips that the cache had when it was opened, ordered by source and then start frame. It is thread-safe."""

    def __init__(self, location: str | Path) -> None:
        self._store = Store(location)
        cache_index = self._store.read_index()
        self._cache_index = cache_index
        self._entries = cache_index.list_clips()
        self._encoder_fingerprint = cache_index.encoder_fingerprint
        self._rebuilt_cache: _RebuiltCache | None = None

        self.location = self._store.location
        self.spec = cache_index.spec
        self.stride = cache_index.stride
        self.backbone_name = cache_index.backbone.name
        self.backbone_location = cache_index.backbone.location
        self.backbone_digests = cache_index.backbone.digests
        self.token_width = cache_index.backbone.token_width
        self.val_fraction = cache_index.split.fraction
        self.tokens_stored = cache_index.tokens_stored
        self.shapes = cache_index.shapes  # of one clip's fields
        self.records: Sequence[ClipRecord] = [_create_record(recording, clip) for recording, clip in self._entries]

    def __len__(self) -> int:
        return len(self._entries)

    def __getitem__(self, index: int) -> dict[str, Any]:
        """Return all values of a clip, as docs/cache-format.md lists them."""
        recording, clip = self._entries[index]
        latents = self._read_field(index, LATENTS)
        values: dict[str, Any] = {
            LATENTS: latents,
            TOKENS: self._read_field(index, TOKENS) if self.tokens_stored else self._patch_embedding(latents),
            "table_rows": clip.table_rows,
            "source": recording.source,
            "start_frame": clip.start_frame,
            "prompt": recording.prompt,
        }
        for field in TABLE_FIELDS:
            if field in clip.fields:
                values[field] = self._read_field(index, field).float()
        return values

    def read_into(self, index: int, field: Field, out: Tensor) -> None:
        """Fill `out`, a contiguous CPU tensor of the field's size and dtype, and verify its digest."""
        recording, clip = self._entries[index]
        if field not in clip.fields:
            raise UserError(f"The clip of {recording.describe_clip(clip)} has no {field} in {self.location}.")
        values = out.numpy()
        expected_bytes = self._cache_index.clip_bytes[field]
        if values.dtype != DTYPES[field] or values.nbytes != expected_bytes or not out.is_contiguous():
            raise ValueError(f"{field} needs a contiguous {DTYPES[field]} tensor of shape {self.shapes[field]}")
        try:
            self._store.read_into(self._cache_index.get_extent(field, clip.fields[field]), values)
        except CorruptionError as error:
            if not self._recover_field(index, field, values):
                raise self._create_corruption_error(f"{field} of {recording.describe_clip(clip)}", error) from None

    def read_actions(self, index: int, axes: Sequence[Axis] | None = None) -> Tensor:
        """Return float32 [num_frames, K + A]: the buttons, then `axes` or else all axes, in the table's units."""
        game = self.spec.game
        axis_names = [axis.name for axis in game.axes]
        selected_axes = game.axes if axes is None else axes
        axis_columns = [axis_names.index(axis.name) for axis in selected_axes]
        parts = []
        if game.buttons or not axis_columns:  # a clip without any action raises here
            parts.append(self._read_field(index, BUTTONS).float())
        if axis_columns:
            parts.append(self._read_field(index, AXES)[:, axis_columns])
        return torch.cat(parts, dim=1)

    def read_state(self, index: int) -> Tensor:
        """Return float32 [num_frames, S], in [-1, 1]."""
        return self._read_field(index, STATE)

    def get_table_rows(self, index: int) -> int:
        """Return `num_frames`, or one less if the clip's table ends before its last frame."""
        _, clip = self._entries[index]
        return clip.table_rows

    def get_frames_id(self, index: int) -> str:
        _, clip = self._entries[index]
        return clip.frames_id

    def validate_index(self, index: int) -> None:
        if not 0 <= index < len(self):
            raise UserError(f"--clip {index} is out of range: {self.location} has clips 0 to {len(self) - 1}.")

    def stop_retrying(self) -> None:
        """Make reads from an unavailable server fail at once, so that a run can shut down."""
        self._store.retries_enabled = False

    def compute_fingerprint(self, index: int, used_fields: Collection[str]) -> str:
        """Return a fingerprint of a clip's frames and of `used_fields`, which may include "prompt".

        It does not depend on the latents' values, so it survives encoding the clip again on another GPU.
        """
        recording, clip = self._entries[index]
        used_tables = [field for field in TABLE_FIELDS if field in used_fields and field in clip.fields]
        table_digests = [clip.fields[field].digest for field in used_tables]
        prompt = recording.prompt if "prompt" in used_fields and self._cache_index.prompts else ""
        table_rows = clip.table_rows if STATE in used_fields else 0
        return compute_fingerprint(self._encoder_fingerprint, clip.frames_id, table_digests, prompt, table_rows)

    def compute_splits(self, val_fraction: float | None = None) -> tuple[list[SplitName], str]:
        """Return each clip's split, at `val_fraction` or else the cache's, and a line that describes the result."""
        fraction = self.val_fraction if val_fraction is None else val_fraction
        cache_index = self._cache_index
        if fraction != self.val_fraction:
            cache_index = resize_split(migrate_index(cache_index, fraction), fraction)
        return [clip.split for _, clip in cache_index.list_clips()], describe_split(cache_index, fraction)

    def compute_version_1_splits(self, val_fraction: float) -> list[SplitName]:
        """Return each clip's split as a run of format version 1 derived it."""
        cache_index = derive_version_1_split(self._cache_index, val_fraction)
        return [clip.split for _, clip in cache_index.list_clips()]

    def read_prompt_embedding(self, prompt: str) -> Tensor | None:
        """Return float16 [L, D] for a clip's prompt or the empty one, or None if the backbone has no text encoder."""
        prompts = self._cache_index.prompts
        if not prompts:
            return None
        if prompt not in prompts:
            raise UserError(f"No clip of {self.location} has the prompt {prompt!r:.80}.")
        return self._read_array(f"embedding of the prompt {prompt!r:.80}", prompts[prompt].get_extent)

    def has_prompt(self, prompt: str) -> bool:
        return prompt in self._cache_index.prompts

    @cached_property
    def longest_prompt(self) -> int:
        """The token count of the longest prompt."""
        return max((array.shape[0] for array in self._cache_index.prompts.values()), default=0)

    def load_patch_embedding(self) -> PatchEmbedding:
        """Load the frozen patch embedding that turns the cache's latents into its tokens."""
        arrays = self._cache_index.patch_embedding
        tensors = {part: self._read_array("patch embedding", array.get_extent) for part, array in arrays.items()}
        return PatchEmbedding(**tensors)

    @cached_property
    def _patch_embedding(self) -> PatchEmbedding:
        return self.load_patch_embedding()

    def _read_field(self, index: int, field: Field) -> Tensor:
        out = torch.from_numpy(np.empty(self.shapes[field], DTYPES[field]))
        self.read_into(index, field, out)
        return out

    def _read_array(self, description: str, extent: Extent) -> Tensor:
        try:
            return torch.from_numpy(self._store.read(extent))
        except CorruptionError as error:
            raise self._create_corruption_error(description, error) from None

    def _recover_field(self, index: int, field: Field, out: np.ndarray) -> bool:
        """Fill `out` from the cache as a later build has left it, and return whether that succeeded."""
        if self._rebuilt_cache and self._read_from_rebuilt_cache(self._rebuilt_cache, index, field, out):
            return True
        try:
            self._rebuilt_cache = _RebuiltCache(self._store.read_index())
        except NoCacheError:
            raise UserError(f"The cache is no longer at {self.location}. If it has moved, pass --cache DIR.") from None
        return self._read_from_rebuilt_cache(self._rebuilt_cache, index, field, out)

    def _read_from_rebuilt_cache(self, rebuilt: _RebuiltCache, index: int, field: Field, out: np.ndarray) -> bool:
        """Read equal values from where the build has written them again, or derive tokens that it has deleted."""
        if field == TOKENS and not rebuilt.index.tokens_stored:
            tokens = self._patch_embedding(self._read_field(index, LATENTS))
            out[...] = tokens.numpy().reshape(out.shape)
            return True

        _, clip = self._entries[index]
        identifying_field = LATENTS if field == TOKENS else field
        rebuilt_clip = rebuilt.clip_by_digest.get((identifying_field, clip.fields[identifying_field].digest))
        if not rebuilt_clip or rebuilt.index.encoder_fingerprint != self._encoder_fingerprint:
            return False
        try:
            self._store.read_into(rebuilt.index.get_extent(field, rebuilt_clip.fields[field]), out)
        except CorruptionError:
            return False
        return True

    def _create_corruption_error(self, description: str, cause: CorruptionError) -> CorruptionError:
        return CorruptionError(
            f"The {description} cannot be read from {self.location}: {cause}. Unless a build has pruned it since the "
            "cache was opened, the cache is corrupt: run inspect_cache --verify, then build_cache again to repair it."
        )


class _RebuiltCache:
    """An index that was read after the dataset was opened."""

    def __init__(self, index: Index) -> None:
        self.index = index
        self.clip_by_digest = {
            (field, row.digest): clip for _, clip in index.list_clips() for field, row in clip.fields.items()
        }


def _create_record(recording: RecordingEntry, clip: ClipEntry) -> ClipRecord:
    recording_key = f"{recording.digest}-{recording.copy_index}"
    return ClipRecord(
        key=f"{recording_key}-{clip.start_frame}",
        digest=compute_version_1_digest(recording, clip),
        source=recording.source,
        start_frame=clip.start_frame,
        video_digest=recording.digest,
        group=recording.group,
        prompt=recording.prompt,
        has_actions=clip.has_actions,
        has_state=STATE in clip.fields,
        missing_state_columns=tuple(recording.missing_state_columns),
        content_id=clip.content_id,
        stream_digest=recording.stream_digest,
        split=clip.split,
        weight=recording.weight,
        scene=f"{recording_key}-{clip.scene_start}",
    )
