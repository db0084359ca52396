"""Finding the recordings that --videos names, and probing their videos."""

import time
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

from cache.builder.cli import BuildSettings
from cache.builder.skipped import create_no_clips_error, describe_error, print_skipped
from cache.format import Index, SkippedRecording
from cache.io.progress import map_with_progress
from cache.recordings.metadata_files import Recording
from cache.recordings.sources import Sources, is_run_preview
from cache.recordings.stat_cache import StatCache
from cache.spec import ClipSpec
from cache.video.info import VideoInfo
from cache.video.probe import probe_video
from cache.video.timeline import Timeline
from stateplay_models.errors import UserError

PROBE_TOPIC = "video-3"  # in the stat cache; raise the number when `probe` would give another VideoInfo
SAVE_INTERVAL_SECONDS = 30
MIN_SECONDS_TO_SAVE = 3  # probing that took less is cheaper to repeat than to leave a file for


class ProbedVideo(NamedTuple):
    recording: Recording
    stat_signature: str  # of the video file, from before it was read
    info: VideoInfo

    def compute_timeline(self, spec: ClipSpec) -> Timeline:
        return self.info.build_timeline(spec.fps if spec.resampled else None)


class Scan(NamedTuple):
    sources: Sources
    videos: dict[str, ProbedVideo]  # by source
    skipped: list[SkippedRecording]
    recording_count: int  # including the skipped ones


def scan_recordings(settings: BuildSettings, previous: Index | None, stat_cache: StatCache) -> Scan:
    """Probe the recordings. Raise if none is readable, or if a cached one is omitted without --prune."""
    sources = Sources(settings.videos, stat_cache)
    listed_sources = {recording.source for recording in sources.recordings}
    listed_sources |= {skipped.source for skipped in sources.skipped}
    cached_sources = {recording.source for recording in previous.recordings} if previous else set()
    # Previews that were cached by accident may be omitted without --prune.
    cached_previews = {source for source in cached_sources - listed_sources if is_run_preview(source)}
    listed_sources |= cached_previews

    protected_index = None if settings.prune else previous
    may_be_other_dataset = bool(_find_omitted_sources(protected_index, listed_sources, {}))
    saves_progress = not settings.dry_run and not may_be_other_dataset
    videos, unreadable = probe_videos(sources.recordings, stat_cache, saves_progress)
    skipped = sources.skipped + unreadable

    generated_sources = [source for source, video in videos.items() if video.info.generated or is_run_preview(source)]
    excluded_sources = sources.exclude_generated([*generated_sources, *cached_previews])
    for source in excluded_sources:
        videos.pop(source, None)

    omitted_sources = _find_omitted_sources(protected_index, listed_sources, videos)
    if omitted_sources:
        print_skipped(skipped)
        raise UserError(
            f"{settings.cache} holds {len(omitted_sources):,} recordings that --videos leaves out, such as "
            f"{omitted_sources[0]}. Add them to --videos, pass another --cache, or pass --prune to remove them."
        )
    if not videos:
        raise create_no_clips_error(skipped)
    return Scan(sources, videos, skipped, recording_count=len(listed_sources - excluded_sources))


def probe_videos(
    recordings: Sequence[Recording], stat_cache: StatCache, saves_progress: bool
) -> tuple[dict[str, ProbedVideo], list[SkippedRecording]]:
    """Return the readable videos by source, and the unreadable ones. Only files that changed are opened."""
    signatures: dict[Recording, str] = {}
    unreadable = []
    for recording in recordings:
        try:
            signatures[recording] = recording.video.get_stat_signature()
        except (OSError, ValueError) as error:
            unreadable.append(SkippedRecording(recording.source, describe_error(error)))
    unreadable += _probe_into_stat_cache(signatures, stat_cache, saves_progress)

    videos = {}
    for recording, signature in signatures.items():
        info_values = stat_cache.get(PROBE_TOPIC, recording.source, signature)
        if info_values:
            videos[recording.source] = ProbedVideo(recording, signature, VideoInfo(*info_values))
    return videos, unreadable


def _probe_into_stat_cache(
    signatures: Mapping[Recording, str], stat_cache: StatCache, saves_progress: bool
) -> list[SkippedRecording]:
    """Probe the videos that `stat_cache` lacks, and return those that fail."""

    def probe_recording(recording: Recording) -> SkippedRecording | None:
        try:
            stat_cache.put(PROBE_TOPIC, recording.source, signatures[recording], probe_video(recording.video))
        except (UserError, OSError) as error:
            return SkippedRecording(recording.source, describe_error(error))
        return None

    unprobed_recordings = [
        recording
        for recording, signature in signatures.items()
        if not stat_cache.get(PROBE_TOPIC, recording.source, signature)
    ]
    failures = []
    start_time = time.monotonic()
    last_save_time = start_time
    for failure in map_with_progress(probe_recording, unprobed_recordings, "Reading videos"):
        if failure:
            failures.append(failure)
        if saves_progress and time.monotonic() - last_save_time > SAVE_INTERVAL_SECONDS:
            stat_cache.save()
            last_save_time = time.monotonic()
    if saves_progress and time.monotonic() - start_time > MIN_SECONDS_TO_SAVE:
        stat_cache.save()  # a first build often fails once or twice on a missing flag
    return failures


def _find_omitted_sources(
    index: Index | None, listed_sources: Collection[str], videos: Mapping[str, ProbedVideo]
) -> list[str]:
    """Return the recordings of `index` that are not listed, and that no new file in `videos` has the bytes of."""
    if index is None:
        return []
    cached_files = {(recording.source, recording.digest) for recording in index.recordings}
    new_file_counts = Counter(
        video.info.digest for source, video in videos.items() if (source, video.info.digest) not in cached_files
    )
    omitted_sources = []
    for recording in index.recordings:
        if recording.source in listed_sources:
            continue
        if new_file_counts[recording.digest] > 0:  # it was moved
            new_file_counts[recording.digest] -= 1
        else:
            omitted_sources.append(recording.source)
    return omitted_sources
