"""The flags of `sample` and `check`."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from cache.clip_names import parse_clip_list, parse_clip_reference
from cache.runtime import flags
from cache.runtime.flags import create_int_parser, flag, parse_boolean, parse_indices, parse_location, parse_path
from stateplay_models.errors import UserError

DEFAULT_STEP_COUNTS = {
    "multistep": 14,
    "euler": 30,
}  # the default step count of each solver; multistep has no more error than euler
DEFAULT_CFG_SCALE = 5.0


@dataclass(frozen=True, kw_only=True)
class SamplerSettings:
    solver: str = flag(
        flags.create_choice_parser(*DEFAULT_STEP_COUNTS), "multistep (second order) or euler.", "multistep"
    )
    num_inference_steps: int | None = flag(create_int_parser(10_000), "Default: 14, or 30 for euler.", None)
    sigma_shift: float = flag(flags.create_positive_float_parser(1000), "The timestep shift, towards pure noise.", 5.0)
    cfg_scale: float | None = flag(
        flags.parse_non_negative_float, "Text guidance; 1 is none. Default: 5, where it can act.", None
    )
    action_cfg_scale: float = flag(
        flags.parse_non_negative_float, "Action guidance, after --action_dropout_prob; 1 is none.", 1.0
    )
    context_noise: float = flag(flags.parse_fraction, "The sigma at which a causal model sees its earlier chunks.", 0.1)

    @property
    def step_count(self) -> int:
        return self.num_inference_steps or DEFAULT_STEP_COUNTS[self.solver]


@dataclass(frozen=True, kw_only=True)
class GenerationSettings(SamplerSettings, flags.DeviceSettings):
    """The flags that `sample`, `play` and `WorldModel.load` share."""

    checkpoint: str = flag(parse_path, "A step-N.safetensors of stage2, joint or baseline.")
    prompt: str | None = flag(str, "Default: the clip's, else the game's.", None)
    negative_prompt: str = flag(str, "The prompt that guidance steers away from. Default: the empty prompt.", "")
    backbone: str | None = flag(str, "The location of the checkpoint's backbone, if it has moved.", None)


@dataclass(frozen=True, kw_only=True)
class SampleSettings(GenerationSettings):
    """generate videos of any length from a checkpoint"""

    output: str = flag(parse_path, "The MP4 file to write. Several videos add their clip and seed to its name.")
    clip: Sequence[str] = flag(
        parse_clip_list, "The clips to start from, each SOURCE@START_FRAME or an index.", (), is_repeatable=True
    )
    image: str | None = flag(parse_path, "Or start from this image.", None)
    actions: str | None = flag(
        parse_path, "A table with a row of actions per frame. A baseline also reads its state.", None
    )
    policy: str | None = flag(parse_path, "An action head that plays, in place of a table.", None)
    frames: int | None = flag(
        create_int_parser(10**6, 2), "The video's length. Default: the table's, or one clip.", None
    )
    cache: str | None = flag(parse_location, "The cache for --clip. Default: the checkpoint's.", None)
    action_hold_window: int | None = flag(
        flags.parse_positive_int, "The hold window of --actions. Default: the game's.", None
    )
    actions_fps: float | None = flag(
        flags.create_positive_float_parser(1000), "Rows per second in --actions. Default: the clips' rate.", None
    )
    draw_buttons: bool = flag(parse_boolean, "Draw the actions on the video.", True)
    seed: tuple[int, ...] = flag(parse_indices, "Seeds the noise and the policy. N,M gives a video for each.", (0,))
    batch_size: int | None = flag(create_int_parser(4096), "Videos at once. Default: as many as fill a GPU.", None)

    def __post_init__(self) -> None:
        if Path(self.output).suffix.lower() != ".mp4":
            raise UserError(f"--output {self.output} must end in .mp4.")
        if bool(self.clip) == bool(self.image):
            raise UserError("sample starts from --clip N or from --image FILE. Give exactly one.")
        if self.actions and self.policy:
            raise UserError("The actions come from --actions or from --policy. Give only one.")
        if self.image and not (self.actions or self.policy):
            raise UserError("--image needs buttons: give --actions TABLE or --policy FILE.")
        if self.image and self.cache:
            raise UserError("--cache would do nothing: --image reads no cache.")
        for name in ("action_hold_window", "actions_fps"):
            if getattr(self, name) and not self.actions:
                raise UserError(f"--{name} would do nothing without --actions.")


@dataclass(frozen=True, kw_only=True)
class CheckSettings(flags.DeviceSettings):
    """compare a cache and the models with DiffSynth's, on your weights"""

    cache: str = flag(parse_location, "A directory or an fsspec URL.", "outputs/cache")
    clip: str = flag(parse_clip_reference, "SOURCE@START_FRAME or an index. The clip's video must still exist.", "0")
    backbone: str | None = flag(str, "The location of the cache's backbone, if it has moved.", None)
    output: str = flag(parse_path, "The image to write.", "outputs/check.png")

    def __post_init__(self) -> None:
        if Path(self.output).suffix.lower() != ".png":
            raise UserError(f"--output {self.output} must end in .png.")
