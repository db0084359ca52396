"""Everything that a build decides before it loads any weights: the settings, the clips, and what is skipped."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from cache import report
from cache.builder.cli import BuildSettings
from cache.builder.game_flags import merge_game_flags
from cache.builder.inventory import Inventory
from cache.builder.memory import validate_decoding_memory, validate_frame_area
from cache.builder.outdated import describe_outdated_clips, find_rejected_sources, withdraw_rejected_clips
from cache.builder.plan import ClipPlan, ClipPlanSettings, plan_clips
from cache.builder.resolve import resolve_spec, validate_unchanged, validate_unchanged_geometry
from cache.builder.scales import resolve_scales, skip_saturated_recordings
from cache.builder.scan import Scan, scan_recordings
from cache.builder.skipped import create_no_clips_error, print_skipped
from cache.format import SHARDS_GROUP, STAT_CACHE_FILE, BackboneEntry, Index, SkippedRecording
from cache.migrations import migrate_index
from cache.recordings.stat_cache import StatCache
from cache.split import DEFAULT_FRACTION, decide_split
from cache.store import Store
from cache.verify import remove_corrupt_chunks
from stateplay_models.backbones import open_backbone
from stateplay_models.backbones.base import Backbone
from stateplay_models.backbones.wan.modules import DiTSize
from stateplay_models.configs import WAN
from stateplay_models.errors import UserError

MAX_TOO_SHORT_SHARE = 0.1  # of the recordings; more fail the build


@dataclass(frozen=True)
class BuildPlan:
    settings: BuildSettings
    root: Path  # the cache's directory
    backbone: Backbone
    stat_cache: StatCache
    previous: Index | None  # the index before this build
    inventory: Inventory
    scan: Scan
    clip_plan: ClipPlan
    empty_index: Index  # the settings of the new index, without recordings
    rejected_sources: set[str]  # cached by an earlier release, and rejected by this one

    @property
    def skipped(self) -> list[SkippedRecording]:
        return self.scan.skipped + self.clip_plan.skipped

    @property
    def val_fraction(self) -> float:
        if self.settings.val_fraction is not None:
            return self.settings.val_fraction
        return self.previous.split.fraction if self.previous else DEFAULT_FRACTION

    def apply_split(self, index: Index) -> Index:
        previous = None if self.settings.resplit else self.previous
        return decide_split(index, previous, self.val_fraction)

    def describe_findings(self, index: Index) -> list[str]:
        """Describe the outdated clips, the unusual recordings and the split of the new `index`."""
        lines = []
        if self.previous:
            alpha_sources = {source for source, video in self.scan.videos.items() if video.info.has_alpha}
            lines += describe_outdated_clips(self.previous, index, self.rejected_sources, alpha_sources)
        lines += report.describe_recordings(index)
        lines.append(report.describe_split(index, self.val_fraction))
        return lines


def create_build_plan(settings: BuildSettings, root: Path, core_count: int) -> BuildPlan:
    """Read the recordings and their tables, and raise every error that can be found without the weights."""
    previous = _read_previous_index(root, settings.val_fraction)
    backbone = _open_requested_backbone(settings, previous)
    if previous:
        validate_unchanged_geometry(settings, previous.spec)
    game_flags = merge_game_flags(settings, previous)

    stat_cache = StatCache(root / STAT_CACHE_FILE)
    scan = scan_recordings(settings, previous, stat_cache)
    spec = resolve_spec(settings, previous.spec if previous else None, game_flags, scan, backbone.default_area)
    validate_frame_area(spec)
    default_stride = previous.stride if previous else spec.num_frames - 1
    stride = settings.stride or default_stride

    if previous and not settings.dry_run:
        remove_corrupt_chunks(root, previous, verify_all=settings.verify)
    inventory = Inventory(root, previous)
    clip_plan_settings = ClipPlanSettings(spec, stride, game_flags.get("max_log_gap"), settings.skip_bad)
    clip_plan = plan_clips(scan.videos, clip_plan_settings, inventory, previous)
    spec = resolve_scales(spec, clip_plan, previous)
    skip_saturated_recordings(spec, clip_plan)

    rejected_sources = find_rejected_sources(previous, spec, clip_plan)
    if not clip_plan.recordings:
        if previous and rejected_sources and not settings.dry_run:
            withdraw_rejected_clips(root, previous, rejected_sources)
        raise create_no_clips_error(scan.skipped + clip_plan.skipped)
    validate_decoding_memory(spec, _count_new_clips(clip_plan, previous), core_count)

    backbone_entry = BackboneEntry(backbone.name, backbone.location, {}, _predict_token_width(backbone, previous))
    empty_index = Index(spec, stride, game_flags, backbone_entry, _should_store_tokens(settings, previous))
    return BuildPlan(
        settings, root, backbone, stat_cache, previous, inventory, scan, clip_plan, empty_index, rejected_sources
    )


def print_build_plan(plan: BuildPlan) -> None:
    """Print what the build will cache. A split column or group that would move a recording raises here."""
    recordings = plan.clip_plan.recordings
    planned_index = plan.apply_split(replace(plan.empty_index, recordings=recordings))
    video_sizes = {plan.scan.videos[recording.source].info.displayed_size for recording in recordings}
    lines = report.describe_cache(planned_index)
    lines.append(report.describe_fit(planned_index.spec, video_sizes))
    lines += [f"Note: {note}" for note in plan.scan.sources.notes + plan.clip_plan.notes]
    if plan.settings.dry_run:
        lines += plan.describe_findings(planned_index)
    print(*lines, sep="\n", flush=True)
    print_skipped(plan.skipped)


def validate_skipped_count(plan: BuildPlan, skipped: Sequence[SkippedRecording]) -> None:
    """Without --skip_bad, raise if any recording is unreadable or many are too short."""
    recording_count = plan.scan.recording_count
    too_short_count = sum(recording.too_short for recording in skipped)
    unreadable_count = len(skipped) - too_short_count
    has_failed = unreadable_count > 0 or too_short_count > MAX_TOO_SHORT_SHARE * recording_count
    if has_failed and not plan.settings.skip_bad:
        raise UserError(
            f"Of {recording_count:,} recordings, {unreadable_count:,} could not be read and {too_short_count:,} are "
            "too short. Fix them and run the build again, or pass --skip_bad to leave them out."
        )


def _read_previous_index(root: Path, val_fraction: float | None) -> Index | None:
    index = Store(root).find_index()
    if index is None:
        return None
    if not index.is_complete and not any((root / SHARDS_GROUP).glob("*/")):
        return None  # nothing was encoded, so its settings may change
    return migrate_index(index, val_fraction)


def _open_requested_backbone(settings: BuildSettings, previous: Index | None) -> Backbone:
    default_location = previous.backbone.location if previous else WAN
    backbone = open_backbone(default_location if settings.backbone is None else settings.backbone)
    if previous:
        validate_unchanged(settings.cache, "--backbone", previous.backbone.name, backbone.name)
    return backbone


def _predict_token_width(backbone: Backbone, previous: Index | None) -> int:
    """Return the token width without downloading Wan's ten gigabytes, which would delay the printed plan."""
    if previous:
        return previous.backbone.token_width
    if backbone.location == WAN:
        return DiTSize().dim
    return backbone.load_patch_embedding().width


def _should_store_tokens(settings: BuildSettings, previous: Index | None) -> bool:
    if settings.visual_tokens:
        return settings.visual_tokens == "stored"
    return previous.tokens_stored if previous else True


def _count_new_clips(clip_plan: ClipPlan, previous: Index | None) -> int:
    planned_ids = {clip.frames_id for recording in clip_plan.recordings for clip in recording.clips}
    cached_ids = {clip.frames_id for _, clip in previous.list_clips()} if previous else set()
    return len(planned_ids - cached_ids)
