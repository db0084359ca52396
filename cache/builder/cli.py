"""The flags of build_cache. None means unset: the existing cache's value, or else a default."""

from collections.abc import Sequence
from dataclasses import dataclass
from fractions import Fraction
from typing import Literal

from cache.runtime import flags
from cache.runtime.flags import (
    create_choice_parser,
    create_int_parser,
    flag,
    parse_boolean,
    parse_location,
    parse_names,
)
from stateplay_models.configs import FRAMES_PER_LATENT_FRAME, TINY, TOKEN_STRIDE, WAN
from stateplay_models.errors import UserError

MAX_FRAME_DIMENSION = 8192
MAX_FPS = 1000
MAX_FRAME_COUNT = 10**6
MIN_NUM_FRAMES = 1 + FRAMES_PER_LATENT_FRAME

parse_frame_count = create_int_parser(MAX_FRAME_COUNT)
parse_frame_offset = create_int_parser(MAX_FRAME_COUNT, minimum=-MAX_FRAME_COUNT)


def parse_frame_rate(text: str) -> float:
    """Parse a number or a ratio, such as 30000/1001. argparse prints this function's name for a bad value."""
    try:
        return float(Fraction(text))
    except ArithmeticError as error:
        raise ValueError(text) from error


@dataclass(frozen=True, kw_only=True)
class BuildSettings(flags.DeviceSettings):
    """Encode recordings once, into a cache that every training stage reads.
    Settings left unset come from the existing cache, if there is one. A rerun encodes only what is new."""

    videos: list[str] = flag(str, "Metadata files, videos, directories, globs or tar shards.", is_repeatable=True)
    cache: str = flag(parse_location, "The directory to write.", "outputs/cache")
    backbone: str | None = flag(str, f"{WAN} (the default), {TINY}, or a directory of Wan's weights.", None)
    visual_tokens: str | None = flag(
        create_choice_parser("stored", "derived"), "stored (the default), or derived: no disk.", None
    )
    dry_run: bool = flag(parse_boolean, "Print the plan and write nothing.", False)
    prune: bool = flag(parse_boolean, "Delete cached clips that --videos no longer gives.", False)
    skip_bad: bool = flag(parse_boolean, "Succeed without the unreadable and too short recordings.", False)
    verify: bool = flag(parse_boolean, "First read the whole cache, and repair whatever is corrupt.", False)
    height: int | None = flag(int, "A multiple of 32. Default: the videos' aspect ratio, at about 480 x 832.", None)
    width: int | None = flag(int, "A multiple of 32.", None)
    fit: Literal["crop", "pad", "stretch"] | None = flag(
        create_choice_parser("crop", "pad", "stretch"), "crop (the default), pad or stretch.", None
    )
    num_frames: int | None = flag(
        parse_frame_count, "1 + 4k. Default: 101, or 97 for recordings of 97 to 100 frames.", None
    )
    stride: int | None = flag(
        parse_frame_count, "Frames from one clip's start to the next. Default: num_frames - 1.", None
    )
    fps: float | None = flag(
        parse_frame_rate, "Choose frames by time at this frame rate. Default: take every frame.", None
    )
    game: str | None = flag(
        parse_location, "sf3 or a file. Default: game.json beside the videos, or sf3 if it fits.", None
    )
    buttons: tuple[str, ...] | None = flag(parse_names, "The button columns, as A,B,C, in place of --game.", None)
    axes: tuple[str, ...] | None = flag(parse_names, "The axis columns, as mouse_dx:delta,stick_x:level.", None)
    state_columns: tuple[str, ...] | None = flag(parse_names, "The state columns, as A,B. Default: the game's.", None)
    state_norm_max: tuple[float, ...] | None = flag(flags.parse_floats, "The largest value of each state column.", None)
    action_hold_window: int | None = flag(
        parse_frame_count, "Only every N-th row is filled in, and holds for N frames.", None
    )
    action_offset: int | None = flag(parse_frame_offset, "Row r belongs to the video's frame r + N. Default: 0.", None)
    time_column: str | None = flag(str, "Tables are input logs, with seconds since the first frame here.", None)
    max_log_gap: float | None = flag(
        flags.create_positive_float_parser(10**6),
        "Seconds that a log may go without a row. Default: inferred from each log.",
        None,
    )
    val_fraction: float | None = flag(flags.parse_fraction, "The share of clips to hold out. Default: 0.05.", None)
    resplit: bool = flag(parse_boolean, "Decide the training and held-out split of every recording again.", False)

    def __post_init__(self) -> None:
        for name, pixel_count in (("--height", self.height), ("--width", self.width)):
            if pixel_count is not None and (pixel_count % TOKEN_STRIDE or not 0 < pixel_count <= MAX_FRAME_DIMENSION):
                raise UserError(
                    f"{name} must be a multiple of {TOKEN_STRIDE} up to {MAX_FRAME_DIMENSION}, not {pixel_count}."
                )
        if self.num_frames is not None and (
            self.num_frames % FRAMES_PER_LATENT_FRAME != 1 or self.num_frames < MIN_NUM_FRAMES
        ):
            raise UserError(f"--num_frames must be 1 + 4k and at least 5, such as 33 or 101, not {self.num_frames}.")
        if self.fps is not None and not 0 < self.fps <= MAX_FPS:
            raise UserError(f"--fps must be above 0 and at most {MAX_FPS}, not {self.fps:g}.")
        if self.game is not None and self.buttons is not None:
            raise UserError("--game and --buttons both name the buttons. Pass one of them.")
        if self.buttons == () and not self.axes:
            raise UserError("--buttons needs at least one name, as in --buttons LEFT,RIGHT,JUMP.")
        if "://" in self.cache:
            raise UserError(f"--cache must be a directory, not {self.cache}. Build locally, then copy the cache there.")


def main(argv: Sequence[str] | None = None) -> None:
    flags.run_command(BuildSettings, "cache.builder.run:build_cache", argv)
