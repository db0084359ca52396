"""Cutting the recordings into clips and reading their tables, without decoding any frame."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from typing import NamedTuple

import numpy as np

from cache.builder.clip_grid import choose_clip_starts
from cache.builder.inventory import Inventory
from cache.builder.scan import ProbedVideo
from cache.builder.skipped import describe_error
from cache.format import (
    AXES,
    BUTTONS,
    STATE,
    TABLE_FIELDS,
    ClipEntry,
    EpisodeStart,
    Field,
    Index,
    RecordingEntry,
    Row,
    SkippedRecording,
    compute_digest,
    compute_fingerprint,
)
from cache.io.progress import map_with_progress
from cache.recordings.action_tables import ActionTable, HoldWindowError, PressSpacing, validate_press_spacing
from cache.recordings.alignment import ClipTable, align_table, validate_table_fit
from cache.recordings.coverage import measure_coverage
from cache.recordings.layouts import find_axis_like_columns, read_table
from cache.recordings.metadata_files import Recording
from cache.spec import ClipSpec
from cache.video.info import VideoInfo
from cache.video.timeline import Timeline, list_clip_starts, split_scenes
from stateplay_models.errors import UserError

RULES_VERSION = 3  # raise it when a recording would give other frames or labels, so that builds read all tables again
FRAMES_DIGEST_LENGTH = 16  # hexadecimal digits
EPISODE_START_TOLERANCE = 0.01  # frames by which a rounded start time may lie after its frame
MAX_TABLES_SEARCHED_FOR_AXES = 3
HDR_MESSAGE = (
    "it is HDR (PQ or HLG), and would look grey. Record in SDR, or tone-map it first: ffmpeg -i IN -vf "
    "zscale=t=linear,tonemap=hable,zscale=p=bt709:t=bt709:m=bt709,format=yuv420p OUT.mp4"
)


class ClipPlanSettings(NamedTuple):
    spec: ClipSpec  # with only the scales that a flag or a game file states
    stride: int
    max_log_gap: float | None  # in seconds
    skip_bad: bool


@dataclass
class ClipPlan:
    """The recordings of the new index. A new clip has no features yet, and its table rows have only a digest."""

    recordings: list[RecordingEntry] = field(default_factory=list)
    skipped: list[SkippedRecording] = field(default_factory=list)
    sources_with_missing_tables: set[str] = field(default_factory=set)  # a subset of the skipped ones
    # Of the tables that this build read: each clip's values [num_frames, columns], by field and digest.
    table_values: dict[Field, dict[str, np.ndarray]] = field(
        default_factory=lambda: {name: {} for name in TABLE_FIELDS}
    )
    press_spacings: list[PressSpacing] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)


class _Labels(NamedTuple):
    """A recording's table, aligned with its frames, and the scenes that the table leaves."""

    aligned: ClipTable | None
    scenes: list[range]  # runs of frames without a cut, a gap or a missing row
    grid_scenes: list[range]  # the same, ignoring missing rows and the action offset
    missing_state_columns: list[str]
    notes: list[str]


def plan_clips(
    videos: Mapping[str, ProbedVideo], settings: ClipPlanSettings, inventory: Inventory, previous: Index | None
) -> ClipPlan:
    """Plan the clips of every video. A recording whose inputs are unchanged keeps its cached clips."""
    plan = ClipPlan()
    changed_entries = _reuse_unchanged_recordings(videos, settings, inventory, plan)
    shifted_starts = _collect_shifted_starts(previous, settings.stride)

    def plan_or_skip(entry: RecordingEntry) -> RecordingEntry | SkippedRecording:
        video = videos[entry.source]
        cached_starts = shifted_starts.get((entry.digest, entry.copy_index), [])
        try:
            return _plan_recording(video, entry, settings, cached_starts, plan)
        except (UserError, OSError) as error:
            if isinstance(error, HoldWindowError) and not settings.skip_bad:
                raise
            truncation_note = " The video was cut short." if _is_truncated(video.info) else ""
            return SkippedRecording(entry.source, describe_error(error) + truncation_note)

    for result in map_with_progress(plan_or_skip, changed_entries, "Reading tables"):
        if isinstance(result, SkippedRecording):
            plan.skipped.append(result)
        else:
            plan.recordings.append(result)
    validate_press_spacing(plan.press_spacings, "these tables")
    if not settings.spec.game.axes:
        changed_recordings = [videos[entry.source].recording for entry in changed_entries]
        plan.notes += _describe_unread_axes(changed_recordings, settings.spec)
    return plan


def compute_frames_id(info: VideoInfo, frame_indices: np.ndarray, spec: ClipSpec) -> str:
    """Return the key of a clip's features. It covers all that affects the pixels, so stale features are never found."""
    digest = compute_digest(frame_indices.astype("<i8"))
    pixel_aspect = 1.0 if spec.fit == "stretch" else info.pixel_aspect
    # Each condition keeps the keys of the videos to which it does not apply as earlier releases wrote them.
    if info.assumes_bt709 or pixel_aspect != 1:
        digest = compute_fingerprint(digest, info.assumes_bt709, pixel_aspect)
    if info.stream_index or info.has_alpha:
        digest = compute_fingerprint(digest, "stream", info.stream_index, info.has_alpha)
    return f"{info.digest}-{digest[:FRAMES_DIGEST_LENGTH]}"


def _reuse_unchanged_recordings(
    videos: Mapping[str, ProbedVideo], settings: ClipPlanSettings, inventory: Inventory, plan: ClipPlan
) -> list[RecordingEntry]:
    """Add the unchanged recordings to `plan` with their cached clips. Return entries without clips for the others."""
    settings_fingerprint = compute_fingerprint(
        settings.spec.to_json(), settings.stride, settings.max_log_gap, RULES_VERSION
    )
    cached_entries = {entry.source: entry for entry in inventory.recordings}
    copy_indices = _assign_copy_indices(videos, cached_entries)
    # If an outdated recording is rejected, the axes' scales may be fitted again, which needs the values of all tables.
    has_outdated_entries = any(entry.rules_version < RULES_VERSION for entry in inventory.recordings)
    reusable_entries = {} if has_outdated_entries else cached_entries

    changed_entries = []
    for source, video in videos.items():
        try:
            inputs_fingerprint = _fingerprint_inputs(video, settings_fingerprint)
        except (OSError, ValueError) as error:
            plan.skipped.append(SkippedRecording(source, describe_error(error)))
            plan.sources_with_missing_tables.add(source)
            continue
        entry = _create_entry(video, settings.spec, copy_indices[source], inputs_fingerprint)
        cached = reusable_entries.get(source)
        if cached and cached.inputs_fingerprint == inputs_fingerprint and inventory.has_tables(cached):
            plan.recordings.append(
                entry._replace(clips=cached.clips, note=cached.note, missing_state_columns=cached.missing_state_columns)
            )
        else:
            changed_entries.append(entry)
    return changed_entries


def _fingerprint_inputs(video: ProbedVideo, settings_fingerprint: str) -> str:
    recording = video.recording
    table_signatures = [(table.name, table.get_stat_signature()) for table in recording.tables]
    lerobot_metadata = asdict(recording.lerobot_video) if recording.lerobot_video else None
    return compute_fingerprint(settings_fingerprint, video.info.digest, table_signatures, lerobot_metadata)


def _create_entry(video: ProbedVideo, spec: ClipSpec, copy_index: int, inputs_fingerprint: str) -> RecordingEntry:
    recording = video.recording
    return RecordingEntry(
        source=recording.source,
        digest=video.info.digest,
        copy_index=copy_index,
        prompt=recording.prompt or spec.game.prompt,
        group=recording.group,
        missing_state_columns=[],
        inputs_fingerprint=inputs_fingerprint,
        clips=[],
        stated_split=recording.split,
        weight=recording.weight,
        rules_version=RULES_VERSION,
        stream_digest=video.info.stream_digest,
        episodes=_list_shared_episodes(recording, spec),
    )


def _plan_recording(
    video: ProbedVideo, entry: RecordingEntry, settings: ClipPlanSettings, cached_starts: Sequence[int], plan: ClipPlan
) -> RecordingEntry | SkippedRecording:
    """Return `entry` with its clips, and add their table values to `plan`."""
    spec = settings.spec
    num_frames = spec.num_frames
    if video.info.hdr:
        raise UserError(HDR_MESSAGE)
    timeline = video.compute_timeline(spec)
    if len(timeline) < num_frames:
        cause = f"it has {len(timeline)} frames, and a clip needs {num_frames} (--num_frames)"
        return SkippedRecording(entry.source, cause, too_short=True)
    labels = _read_labels(video, timeline, settings, plan)

    clips = []
    grid_starts = [start for _, start in list_clip_starts(labels.grid_scenes, num_frames, settings.stride)]
    for scene in labels.scenes:
        for start in choose_clip_starts(scene, grid_starts, cached_starts, num_frames, settings.stride):
            clip_frames_id = compute_frames_id(video.info, timeline.frames[start : start + num_frames], spec)
            clip = ClipEntry(start, clip_frames_id, table_rows=num_frames, fields={}, scene_start=scene.start)
            if labels.aligned:
                clip = _attach_table(clip, labels.aligned.slice_clip(start, num_frames), plan)
            clips.append(clip)

    note = _describe_unused_parts(video.info, labels)
    if not clips:
        cause = f"no part of it has {num_frames} labelled frames in a row (--num_frames)"
        return SkippedRecording(entry.source, f"{cause}: {note}" if note else cause, too_short=True)
    return entry._replace(clips=clips, note=note, missing_state_columns=labels.missing_state_columns)


def _read_labels(video: ProbedVideo, timeline: Timeline, settings: ClipPlanSettings, plan: ClipPlan) -> _Labels:
    """Read and validate the recording's table, if it has one, and add its press spacing to `plan`."""
    recording = video.recording
    if not recording.table:
        scenes = split_scenes(timeline.scenes)
        return _Labels(None, scenes, scenes, list(settings.spec.game.state_columns), notes=[])

    table = read_table(recording.table, settings.spec, timeline.video, recording.lerobot_video)
    if table.clamp_error:
        raise UserError(table.clamp_error)
    validate_table_fit(table, timeline, _is_truncated(video.info))
    aligned = align_table(table, timeline)
    coverage = measure_coverage(table, aligned, timeline, settings.max_log_gap)
    plan.press_spacings.append(table.spacing)
    return _Labels(
        aligned,
        scenes=split_scenes(timeline.scenes, aligned.episodes, coverage.labels),
        grid_scenes=split_scenes(timeline.scenes, _label_unshifted_episodes(table, aligned, timeline)),
        missing_state_columns=list(table.missing_state_columns),
        notes=[note for note in (table.note, coverage.note) if note],
    )


def _label_unshifted_episodes(table: ActionTable, aligned: ClipTable, timeline: Timeline) -> np.ndarray:
    """Return `aligned.episodes` as it would be without the table's offset."""
    if not table.offset:
        return aligned.episodes
    try:
        return align_table(replace(table, offset=0, axes=None), timeline).episodes
    except UserError:  # the table starts late and ends with its video, so it fits only with its offset
        return aligned.episodes


def _attach_table(clip: ClipEntry, table: ClipTable, plan: ClipPlan) -> ClipEntry:
    """Return `clip` with the digests of its table's values, and add those values to `plan`."""
    fields = {}
    for name, values in {BUTTONS: table.buttons, AXES: table.axes, STATE: table.state}.items():
        if values is not None and values.size:
            digest = compute_digest(values)
            fields[name] = Row(array_path="", row_index=0, digest=digest)
            plan.table_values[name][digest] = values
    return clip._replace(table_rows=table.table_rows, fields=fields)


def _describe_unused_parts(info: VideoInfo, labels: _Labels) -> str:
    notes = []
    if _is_truncated(info):
        notes.append(f"it was cut short, and its {info.frame_count:,} whole frames are used.")
    notes += labels.notes
    scene_count = len(labels.scenes)
    if scene_count > 1:
        notes.append(f"gaps in time, episodes or missing rows leave {scene_count:,} parts, and no clip spans two.")
    return " Also, ".join(notes)


def _is_truncated(info: VideoInfo) -> bool:
    return info.complete_bytes is not None


def _collect_shifted_starts(previous: Index | None, stride: int) -> dict[tuple[str, int], list[int]]:
    """Return the cached clips' start frames by video digest and copy index, if an offset may have shifted them."""
    if not previous or not previous.spec.action_offset or previous.stride != stride:
        return {}
    return {
        (entry.digest, entry.copy_index): [clip.start_frame for clip in entry.clips] for entry in previous.recordings
    }


def _list_shared_episodes(recording: Recording, spec: ClipSpec) -> tuple[EpisodeStart, ...]:
    """Return the episodes of a LeRobot video if another camera shows one of them, in which case it has a group."""
    if not recording.lerobot_video or not recording.group:
        return ()
    return tuple(
        EpisodeStart(episode.name, math.ceil(episode.start_seconds * spec.fps - EPISODE_START_TOLERANCE))
        for episode in recording.lerobot_video.episodes
    )


def _describe_unread_axes(recordings: Sequence[Recording], spec: ClipSpec) -> list[str]:
    """Return a note if one of the first tables has columns that look like axes."""
    tables = [(recording.table, recording.lerobot_video) for recording in recordings if recording.table]
    for table, lerobot_video in tables[:MAX_TABLES_SEARCHED_FOR_AXES]:
        names = find_axis_like_columns(table, spec, lerobot_video)
        if names:
            return [
                f"{table.name} has columns that look like axes and are not read: {', '.join(names):.200}. To train "
                f"on them, name each with its kind: --axes {names[0]}:delta for a mouse, or :level for a stick."
            ]
    return []


def _assign_copy_indices(
    videos: Mapping[str, ProbedVideo], cached_entries: Mapping[str, RecordingEntry]
) -> dict[str, int]:
    """Number the recordings that share a video, by source. Cached ones keep their index, and so their clips' keys."""
    copy_indices = {}
    used_keys = set()
    for source, video in videos.items():
        cached = cached_entries.get(source)
        if cached and cached.digest == video.info.digest:
            copy_indices[source] = cached.copy_index
            used_keys.add((cached.digest, cached.copy_index))

    next_indices: Counter[str] = Counter()
    for source in sorted(videos.keys() - copy_indices.keys()):
        digest = videos[source].info.digest
        while (digest, next_indices[digest]) in used_keys:
            next_indices[digest] += 1
        copy_indices[source] = next_indices[digest]
        next_indices[digest] += 1
    return copy_indices
