"""The end of a build: assembling the new index from the plan and the arrays on disk, and publishing it."""

import sys
from dataclasses import replace

from cache.builder.build_plan import BuildPlan
from cache.builder.cleanup import clear_staging, remove_unused_arrays
from cache.builder.inventory import FeatureRows, Inventory
from cache.builder.skipped import create_no_clips_error, print_skipped
from cache.builder.work import EncodeFailures, EncodeWork
from cache.builder.writer import write_array, write_index, write_table_rows
from cache.format import (
    PATCH_EMBEDDING_GROUP,
    TABLE_FIELDS,
    ArrayEntry,
    ClipEntry,
    Index,
    RecordingEntry,
    SkippedRecording,
    get_video_digest,
)


def publish_build(plan: BuildPlan, work: EncodeWork, failures: EncodeFailures, encode_seconds: float) -> Index:
    """Write the tables and the new index, print a summary, and return the index."""
    clear_staging(plan.root)
    inventory = plan.inventory if work.is_empty else Inventory(plan.root, plan.previous)
    assembler = _IndexAssembler(plan, inventory)
    assembler.write_new_tables()

    failed_recordings = []
    for recording in plan.clip_plan.recordings:
        if not assembler.add_recording(recording):
            cause = failures.get(recording.digest, "its clips were not written")
            failed_recordings.append(SkippedRecording(recording.source, cause))
    skipped = plan.skipped + failed_recordings
    if not assembler.recordings:
        raise create_no_clips_error(skipped)
    _keep_unreadable_recordings(plan, assembler, skipped)

    index = plan.apply_split(assembler.create_index(skipped))
    if index != plan.previous:
        write_index(plan.root, index)

    print_skipped(failed_recordings)
    print(*plan.describe_findings(index), sep="\n")
    _prune_or_report_unused_clips(plan, index, assembler.features)
    encoded_count = sum(clip.frames_id in assembler.features for segment in work.segments for clip in segment.clips)
    clips_per_second = encoded_count / encode_seconds if encode_seconds else 0.0
    print(f"{plan.root} holds {len(index.list_clips()):,} clips.")
    print(f"Encoded {encoded_count} clips in {encode_seconds:.1f} s ({clips_per_second:.2f} clips per second).")
    return index


class _IndexAssembler:
    """Collects the recordings whose values are all on disk, with the location of each value."""

    def __init__(self, plan: BuildPlan, inventory: Inventory) -> None:
        self._plan = plan
        self._inventory = inventory
        self._table_rows = dict(inventory.table_rows)
        self._prompts: dict[str, ArrayEntry] = {}
        self.features = inventory.find_features(plan.empty_index)
        self.recordings: list[RecordingEntry] = []

    def write_new_tables(self) -> None:
        for field, values_by_digest in self._plan.clip_plan.table_values.items():
            new_values = {
                digest: values for digest, values in values_by_digest.items() if (field, digest) not in self._table_rows
            }
            for row in write_table_rows(self._plan.root, field, new_values):
                self._table_rows[field, row.digest] = row

    def add_recording(self, recording: RecordingEntry) -> bool:
        """Add the recording unless one of its values is missing, and return whether it was added."""
        try:
            clips = [self._locate_fields(clip) for clip in recording.clips]
        except KeyError:
            return False
        has_prompts = self._add_prompt("") and self._add_prompt(recording.prompt)
        if has_prompts:
            self.recordings.append(recording._replace(clips=clips))
        return has_prompts

    def create_index(self, skipped: list[SkippedRecording]) -> Index:
        return replace(
            self._plan.empty_index,
            is_complete=True,
            patch_embedding={part: self._store_patch_embedding(part) for part in ("weight", "bias")},
            prompts=self._prompts,
            recordings=sorted(self.recordings, key=lambda recording: recording.source),
            skipped=sorted(skipped),
        )

    def _locate_fields(self, clip: ClipEntry) -> ClipEntry:
        """Return `clip` with the stored row of each field. Raise KeyError if one is missing."""
        feature_rows = self.features[clip.frames_id]
        fields = {field: feature_rows[field] for field in self._plan.empty_index.feature_fields}
        for field, row in clip.fields.items():
            if field in TABLE_FIELDS:
                fields[field] = self._table_rows[field, row.digest]
        return clip._replace(fields=fields)

    def _add_prompt(self, prompt: str) -> bool:
        """List the prompt's embedding, and return False if one is needed and missing."""
        if not self._plan.backbone.has_text_encoder or prompt in self._prompts:
            return True
        array = self._inventory.find_prompt(prompt, self._plan.empty_index)
        if array:
            self._prompts[prompt] = array
        return array is not None

    def _store_patch_embedding(self, part: str) -> ArrayEntry:
        array_path = f"{PATCH_EMBEDDING_GROUP}/{part}"
        weights_digest = self._plan.empty_index.backbone.digests["patch_embedding"]
        stored_array = self._inventory.find_array(array_path, weights_digest)
        if stored_array:
            return stored_array
        values = self._plan.backbone.load_patch_embedding().state_dict()[part].numpy()
        return write_array(self._plan.root, array_path, values, weights_digest)


def _keep_unreadable_recordings(plan: BuildPlan, assembler: _IndexAssembler, skipped: list[SkippedRecording]) -> None:
    """Keep the cached clips of recordings that have become unreadable, as through a typo in a table or a lost mount."""
    previous = plan.previous
    if not previous or not previous.is_complete or previous.spec != plan.empty_index.spec or plan.settings.skip_bad:
        return
    unreadable_sources = {recording.source for recording in skipped if not recording.too_short}
    kept_sources = unreadable_sources - plan.rejected_sources
    kept_count = 0
    for recording in previous.recordings:
        if recording.source in kept_sources and assembler.add_recording(recording):
            kept_count += 1
    if kept_count:
        print(f"{kept_count:,} unreadable recordings keep the clips that they had.", file=sys.stderr)


def _prune_or_report_unused_clips(plan: BuildPlan, index: Index, features: FeatureRows) -> None:
    protected_digests = _find_skipped_video_digests(plan, index)
    if plan.settings.prune:
        remove_unused_arrays(plan.root, index, protected_digests)
        return
    unused_ids = features.keys() - {clip.frames_id for _, clip in index.list_clips()}
    replaced_count = sum(get_video_digest(frames_id) not in protected_digests for frames_id in unused_ids)
    if replaced_count:
        print(f"{replaced_count:,} replaced clips stay on disk for trainers that are running. --prune deletes them.")


def _find_skipped_video_digests(plan: BuildPlan, index: Index) -> set[str]:
    """Return the videos of the skipped recordings. Their features stay, so a corrected table costs no encoding."""
    skipped_sources = {skipped.source for skipped in index.skipped}
    skipped_prefixes = tuple(f"{source}/" for source in skipped_sources)  # archives, and dangling links to directories
    digests = {video.info.digest for source, video in plan.scan.videos.items() if source in skipped_sources}
    for recording in plan.inventory.recordings:
        if recording.source in skipped_sources or recording.source.startswith(skipped_prefixes):
            digests.add(recording.digest)
    return digests
