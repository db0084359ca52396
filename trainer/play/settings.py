"""The flags of `play`."""

from collections.abc import Sequence
from dataclasses import dataclass

from cache.clip_names import parse_clip_list
from cache.runtime.flags import create_int_parser, flag, parse_location, parse_names, parse_non_negative_int, parse_path
from stateplay_models.errors import UserError
from trainer.inference.settings import GenerationSettings


@dataclass(frozen=True, kw_only=True)
class PlaySettings(GenerationSettings):
    """play a checkpoint in the browser"""

    clip: Sequence[str] = flag(
        parse_clip_list,
        "Offer the first frames of these clips, each SOURCE@START_FRAME or an index. Default: some held-out ones.",
        (),
        is_repeatable=True,
    )
    image: list[str] | None = flag(parse_path, "Or offer these images.", None, is_repeatable=True)
    cache: str | None = flag(parse_location, "The cache for --clip. Default: the checkpoint's.", None)
    policy: str | None = flag(parse_path, "An action head to hand over to.", None)
    bind: tuple[str, ...] = flag(
        parse_names, "Other bindings, as JUMP=Space,FIRE=Mouse0,steer=KeyA/KeyD,look=MouseX.", ()
    )
    seed: int = flag(parse_non_negative_int, "The seed of the first episode. Each restart adds 1.", 0)
    port: int = flag(create_int_parser(65535, 0), "The port on 127.0.0.1; 0 takes any free one.", 8765)
    output: str = flag(parse_path, "The directory for saved videos and tables.", "outputs/play")

    def __post_init__(self) -> None:
        if self.image and (self.clip or self.cache):
            raise UserError("play starts from --image or from the cache's clips. Give only one.")
