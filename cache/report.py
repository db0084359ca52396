"""The lines in which build_cache and inspect_cache describe a cache."""

from collections.abc import Iterable, Sequence

from tqdm import tqdm

from cache.format import AXES, BUTTONS, LATENTS, STATE, TOKENS, UNUSED, VALIDATION, Field, Index, SkippedRecording
from cache.spec import ClipSpec, compute_scaled_size
from cache.split_units import find_copies
from stateplay_models.configs import Axis

DEFAULT_MAX_LINES = 10
BYTE_UNITS = ("B", "kB", "MB", "GB", "TB")
FRACTION_TOLERANCE = 0.3  # a validation share that is further from the fraction, relative to it, is explained


def format_bytes(byte_count: int) -> str:
    digit_count = len(str(byte_count))
    exponent = min((digit_count - 1) // 3, len(BYTE_UNITS) - 1)
    return f"{byte_count / 1000**exponent:.1f} {BYTE_UNITS[exponent]}"


def truncate_lines(lines: Sequence[str], max_lines: int | None = DEFAULT_MAX_LINES) -> list[str]:
    """Return the first `max_lines` lines, and one that counts the rest."""
    if max_lines is None or len(lines) <= max_lines:
        return list(lines)
    return [*lines[:max_lines], f"... and {len(lines) - max_lines:,} more."]


def describe_cache(index: Index) -> list[str]:
    """Describe the cache's clips, shape, size and tables."""
    spec = index.spec
    game = spec.game
    clip_count = len(index.list_clips())
    clip_seconds = spec.num_frames / spec.fps
    latent_shape = " x ".join(map(str, spec.latent_shape))
    lines = [
        f"Clips:    {clip_count:,} from {len(index.recordings):,} recordings, one every {index.stride} frames",
        f"Shape:    {spec.num_frames} x {spec.height} x {spec.width} at {spec.fps:.4g} fps, "
        f"for {index.backbone.name} (latents {latent_shape})",
        f"Duration: {clip_seconds:.2f} s a clip, {tqdm.format_interval(clip_count * clip_seconds)} in all",
        f"Size:     {_describe_size(index)}",
        f"Buttons:  {_describe_columns(index, BUTTONS, game.buttons)}",
        f"Axes:     {_describe_columns(index, AXES, [_describe_axis(axis) for axis in game.axes])}",
        f"State:    {_describe_columns(index, STATE, game.state_columns)}",
    ]
    if game.action_names:
        timing = f"times from {spec.time_column}" if spec.time_column else f"hold window {game.action_hold_window}"
        lines.append(f"Tables:   game {game.name}, {timing}, offset {spec.action_offset}")
    return lines


def _describe_size(index: Index) -> str:
    distinct_count = len({clip.frames_id for _, clip in index.list_clips()})  # copies of a video share their features
    latent_bytes = distinct_count * index.clip_bytes[LATENTS]
    token_bytes = distinct_count * index.clip_bytes[TOKENS]
    derived_size = format_bytes(latent_bytes)
    stored_size = format_bytes(latent_bytes + token_bytes)
    if index.tokens_stored:
        return f"{stored_size} with stored tokens ({derived_size} if derived)"
    return f"{derived_size} with derived tokens ({stored_size} if stored)"


def _describe_columns(index: Index, field: Field, columns: Sequence[str]) -> str:
    if not columns:
        return "none"
    clip_count = sum(field in clip.fields for _, clip in index.list_clips())
    return f"{' '.join(columns)}, in {clip_count:,} clips"


def _describe_axis(axis: Axis) -> str:
    description = f"{axis.name}:{axis.kind}"
    return f"{description} (scale {axis.scale:g})" if axis.scale else description


def describe_split(index: Index, fraction: float) -> str:
    """Describe the validation split, and why its share differs from `fraction` if it does."""
    splits = [clip.split for _, clip in index.list_clips()]
    validation_count = splits.count(VALIDATION)
    unused_count = splits.count(UNUSED)
    share = validation_count / len(splits)
    has_split_column = any(recording.stated_split for recording in index.recordings)

    line = f"Held out: {validation_count:,} of {len(splits):,} clips ({share:.1%})"
    if has_split_column and fraction == index.split.fraction:
        line += ", following the split column"
    elif abs(share - fraction) > FRACTION_TOLERANCE * fraction:
        line += (
            f", not the {fraction:.3g} of --val_fraction, because clips, recordings and groups are not divided, "
            "and keep their split until build_cache --resplit"
        )
    if unused_count:
        line += f". {unused_count:,} more overlap or equal a clip of the other split, and are unused"
    return f"{line}."


def describe_recordings(index: Index) -> list[str]:
    """Describe the cached recordings that have a note or are copies."""
    notes = [f"{recording.source}: {recording.note}" for recording in index.recordings if recording.note]
    copy_notes = [
        f"{copy_source} is a copy of {original_source}, so no clip of theirs is in both splits."
        for copy_source, original_source in find_copies(index).items()
    ]
    return [f"Note: {line}" for line in truncate_lines(notes) + truncate_lines(copy_notes)]


def describe_fit(spec: ClipSpec, video_sizes: Iterable[tuple[int, int]]) -> str:
    """Describe how the (height, width) whose aspect ratio differs most from the clips' is fitted."""
    clip_aspect = spec.width / spec.height

    def compute_aspect_mismatch(size: tuple[int, int]) -> float:
        height, width = size
        return max(width / height / clip_aspect, height / width * clip_aspect)

    height, width = max(video_sizes, key=compute_aspect_mismatch)
    scaled_height, scaled_width = compute_scaled_size(height, width, spec.height, spec.width, spec.fit)
    if scaled_height != spec.height:
        share = f"{abs(scaled_height - spec.height) / max(scaled_height, spec.height):.0%} of the height"
    else:
        share = f"{abs(scaled_width - spec.width) / max(scaled_width, spec.width):.0%} of the width"
    outcome_by_fit = {
        "crop": f"crop cuts off {share}",
        "pad": f"padding fills {share}",
        "stretch": "stretched, no crop",
    }
    return f"Fit:      {height} x {width} scaled to {scaled_height} x {scaled_width}; {outcome_by_fit[spec.fit]}"


def describe_skipped(skipped_recordings: Sequence[SkippedRecording], max_lines: int | None = None) -> list[str]:
    unreadable_first = sorted(skipped_recordings, key=lambda skipped: skipped.too_short)
    return truncate_lines([f"Skipped {skipped.source}: {skipped.cause}" for skipped in unreadable_first], max_lines)
