"""Finding and naming the clips that an earlier release cached wrongly, which this build replaces or leaves out."""

from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import replace
from enum import Enum
from pathlib import Path

from cache.builder.plan import RULES_VERSION, ClipPlan
from cache.builder.skipped import MAX_LISTED_RECORDINGS
from cache.builder.writer import write_index
from cache.format import LATENTS, TABLE_FIELDS, TRAIN, UNUSED, ClipEntry, Field, Index, RecordingEntry
from cache.report import truncate_lines
from cache.spec import ClipSpec

MAX_LISTED_CLIPS = 5


class _Change(Enum):
    WRONG = "had wrong frames, pixels or labels, and are replaced or left out"
    UNVERIFIED = "may have transparent pixels, and will be encoded again"
    LEAKED = "show a held-out episode from another camera, and are left out of training"


def find_rejected_sources(previous: Index | None, spec: ClipSpec, plan: ClipPlan) -> set[str]:
    """Return the cached recordings that earlier rules accepted, and that today's reject under the same settings."""
    if not previous or previous.spec.strip_scales() != spec.strip_scales():
        return set()
    outdated_sources = {entry.source for entry in previous.recordings if entry.rules_version < RULES_VERSION}
    skipped_sources = {skipped.source for skipped in plan.skipped} - plan.sources_with_missing_tables
    return outdated_sources & skipped_sources


def withdraw_rejected_clips(root: Path, previous: Index, rejected_sources: Collection[str]) -> None:
    """Remove wrong clips from the index when a build has no new one to publish. Their features stay on disk."""
    entries = [entry for entry in previous.recordings if entry.source not in rejected_sources]
    index = replace(previous, recordings=entries)
    if not entries:
        index = replace(index, is_complete=False, spec=previous.spec.strip_scales())
    write_index(root, index)
    print(*describe_outdated_clips(previous, index, rejected_sources), sep="\n")


def describe_outdated_clips(
    previous: Index, index: Index, rejected_sources: Collection[str], alpha_sources: Collection[str] = ()
) -> list[str]:
    """Return a line for each kind of change to each recording. `alpha_sources` have an alpha channel."""
    is_same_grid = previous.stride == index.stride and previous.spec.resampled == index.spec.resampled
    is_same_spec = previous.spec.strip_scales() == index.spec.strip_scales()
    compared_fields = TABLE_FIELDS if is_same_spec else ()
    new_entries = {(entry.digest, entry.copy_index): entry for entry in index.recordings}
    lines = []
    for old_entry in previous.recordings:
        if old_entry.rules_version >= RULES_VERSION or not old_entry.clips:
            continue
        new_entry = new_entries.get((old_entry.digest, old_entry.copy_index))
        if new_entry and is_same_grid:
            lines += _describe_changes(old_entry, new_entry, compared_fields, new_entry.source in alpha_sources)
        elif not new_entry and old_entry.source in rejected_sources:
            lines.append(f"{old_entry.source}: its {len(old_entry.clips):,} cached clips were wrong, and are left out.")
    return truncate_lines(lines, MAX_LISTED_RECORDINGS)


def _describe_changes(
    old_entry: RecordingEntry, new_entry: RecordingEntry, compared_fields: Sequence[Field], has_alpha: bool
) -> list[str]:
    new_clips = {clip.start_frame: clip for clip in new_entry.clips}
    starts_by_change = defaultdict(list)
    for old_clip in old_entry.clips:
        new_clip = new_clips.get(old_clip.start_frame)
        change = _compare_values(old_clip, new_clip, compared_fields, has_alpha) if new_clip else _Change.WRONG
        has_left_training = new_clip is not None and old_clip.split == TRAIN and new_clip.split == UNUSED
        if change is None and has_left_training and new_entry.episodes:
            change = _Change.LEAKED
        if change:
            starts_by_change[change].append(old_clip.start_frame)
    return [
        f"{new_entry.source}: {_describe_clips(starts)}, {change.value}." for change, starts in starts_by_change.items()
    ]


def _compare_values(
    old_clip: ClipEntry, new_clip: ClipEntry, compared_fields: Sequence[Field], has_alpha: bool
) -> _Change | None:
    if any(old_clip.get_digest(name) != new_clip.get_digest(name) for name in compared_fields):
        return _Change.WRONG
    if old_clip.frames_id == new_clip.frames_id:
        return None
    if not has_alpha:
        return _Change.WRONG
    # An alpha channel changes the frames_id even if every pixel is opaque, so only the latents can tell.
    if LATENTS not in new_clip.fields:  # in a dry run
        return _Change.UNVERIFIED
    return None if old_clip.content_id == new_clip.content_id else _Change.WRONG


def _describe_clips(start_frames: Sequence[int]) -> str:
    listed_frames = ", ".join(map(str, start_frames[:MAX_LISTED_CLIPS]))
    ellipsis = ", ..." if len(start_frames) > MAX_LISTED_CLIPS else ""
    return f"{len(start_frames):,} cached clips, at frames {listed_frames}{ellipsis}"
