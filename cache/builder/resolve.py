"""Resolving a build's clip shape and frame rate. A flag comes first, then the existing cache, then the recordings."""

import math
import statistics
from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import Any

from cache.builder.cli import BuildSettings
from cache.builder.game_flags import resolve_game
from cache.builder.scan import Scan
from cache.spec import ClipSpec
from cache.video.info import VideoInfo
from stateplay_models.configs import TOKEN_STRIDE
from stateplay_models.errors import UserError

DEFAULT_NUM_FRAMES = 101
SHORTER_NUM_FRAMES = 97  # for data sets of 100-frame recordings
MAX_SLIGHTLY_SHORT_SHARE = 0.01  # with more recordings between those two lengths, the shorter one is the default
MAX_NATIVE_FPS = 40  # a higher frame rate needs --fps
NATIVE_FPS_TOLERANCE = 0.001  # relative
MIXED_FPS_TOLERANCE = 0.01  # relative
FPS_FLAG_TOLERANCE = 0.005  # absolute, so that --fps 29.97 matches 30000/1001
SUGGESTED_FPS = 20


def validate_unchanged(location: str, setting_name: str, cached_value: object, requested_value: object) -> None:
    """Raise if a value is requested that differs from the cache's."""
    if requested_value is not None and requested_value != cached_value:
        raise UserError(
            f"{location} was built with {setting_name} {cached_value}, not {requested_value}. A cache has one clip "
            "shape, frame rate and backbone: keep the cache's, or pass another --cache."
        )


def validate_unchanged_geometry(settings: BuildSettings, cached_spec: ClipSpec) -> None:
    for name in ("height", "width", "num_frames", "fit"):
        validate_unchanged(settings.cache, f"--{name}", getattr(cached_spec, name), getattr(settings, name))
    if settings.fps is not None and abs(settings.fps - cached_spec.fps) > FPS_FLAG_TOLERANCE:
        validate_unchanged(settings.cache, "--fps", f"{cached_spec.fps:g}", f"{settings.fps:g}")


def resolve_spec(
    settings: BuildSettings, cached_spec: ClipSpec | None, game_flags: dict[str, Any], scan: Scan, default_area: int
) -> ClipSpec:
    """Return the spec of the new index, with only the axis scales that a flag or a game file states."""
    time_column = _resolve_time_column(settings, cached_spec)
    videos = {source: video.info for source, video in scan.videos.items()}
    if cached_spec:
        num_frames = cached_spec.num_frames
        resampled = cached_spec.resampled or settings.fps is not None
    else:
        num_frames = settings.num_frames or _choose_num_frames(videos.values(), settings.fps)
        resampled = settings.fps is not None

    # Recordings that are too short for a clip do not affect the frame rate or the size.
    usable_videos = {source: video for source, video in videos.items() if resampled or video.frame_count >= num_frames}
    if usable_videos and not resampled:
        _validate_native_frame_rates(usable_videos, cached_spec)

    game = resolve_game(settings, game_flags, cached_spec, scan.sources)
    if cached_spec:
        spec = replace(cached_spec, game=game)
    else:
        reference_videos = (usable_videos or videos).values()
        height, width = _choose_size(settings, reference_videos, default_area)
        fps = settings.fps or statistics.median_low(video.rate for video in reference_videos)
        spec = ClipSpec(height, width, num_frames, fps, settings.fit or "crop", game)
    action_offset = spec.action_offset if settings.action_offset is None else settings.action_offset
    return replace(spec, resampled=resampled, action_offset=action_offset, time_column=time_column)


def _resolve_time_column(settings: BuildSettings, cached_spec: ClipSpec | None) -> str | None:
    """An empty --time_column clears the cache's."""
    time_column = settings.time_column
    if time_column is None and cached_spec:
        time_column = cached_spec.time_column
    if not time_column:
        return None
    if settings.action_hold_window is not None and settings.action_hold_window > 1:
        raise UserError("--action_hold_window does not apply with --time_column: a log's rows hold until the next.")
    return time_column


def _choose_num_frames(videos: Collection[VideoInfo], fps: float | None) -> int:
    frame_counts = [video.frame_count if fps is None else video.count_frames_at(fps) for video in videos]
    slightly_short_count = sum(SHORTER_NUM_FRAMES <= count < DEFAULT_NUM_FRAMES for count in frame_counts)
    if slightly_short_count > MAX_SLIGHTLY_SHORT_SHARE * len(frame_counts):
        return SHORTER_NUM_FRAMES
    return DEFAULT_NUM_FRAMES


def _choose_size(settings: BuildSettings, videos: Collection[VideoInfo], default_area: int) -> tuple[int, int]:
    """Return (height, width). A dimension without a flag follows the videos' most common aspect ratio."""
    aspect = statistics.mode(video.width * video.pixel_aspect / video.height for video in videos)
    if settings.height:
        height = settings.height
    elif settings.width:
        height = _round_to_token_stride(settings.width / aspect)
    else:
        height = _round_to_token_stride(math.sqrt(default_area / aspect))
    width = settings.width or _round_to_token_stride(height * aspect)
    return height, width


def _round_to_token_stride(pixels: float) -> int:
    return max(1, round(pixels / TOKEN_STRIDE)) * TOKEN_STRIDE


def _validate_native_frame_rates(videos: Mapping[str, VideoInfo], cached_spec: ClipSpec | None) -> None:
    """Raise unless taking every frame gives clips of one constant, moderate frame rate."""
    remedy = f"Pass --fps {cached_spec.fps if cached_spec else SUGGESTED_FPS:g} to choose frames by time."
    for source, video in videos.items():
        if not video.is_steady:
            raise UserError(f"{source} has a variable frame rate. {remedy}")

    rates = [(video.rate, source) for source, video in videos.items()]
    if cached_spec:
        rates.append((cached_spec.fps, "the cache"))
    min_rate, slowest_source = min(rates)
    max_rate, fastest_source = max(rates)
    if max_rate > min_rate * (1 + MIXED_FPS_TOLERANCE):
        raise UserError(
            f"{slowest_source} runs at {min_rate:.4g} fps and {fastest_source} at {max_rate:.4g} fps. {remedy}"
        )
    if max_rate > MAX_NATIVE_FPS * (1 + NATIVE_FPS_TOLERANCE):
        raise UserError(f"{fastest_source} runs at {max_rate:.4g} fps, so a clip would span very little play. {remedy}")
