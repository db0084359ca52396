"""The flags of `evaluate`."""

from dataclasses import dataclass

from cache.runtime.flags import (
    DeviceSettings,
    create_int_parser,
    flag,
    parse_location,
    parse_non_negative_int,
    parse_path,
    parse_positive_int,
)
from trainer.inference.settings import SamplerSettings


@dataclass(frozen=True, kw_only=True)
class EvaluateSettings(SamplerSettings, DeviceSettings):
    """score checkpoints and tokenizers on the same unseen clips, and compare them"""

    checkpoint: list[str] = flag(
        parse_path, "Checkpoints of any mode, or tokenizers. The first is the reference.", is_repeatable=True
    )
    cache: str | None = flag(parse_location, "Default: the first checkpoint's.", None)
    backbone: str | None = flag(str, "The location of the checkpoints' backbone, if it has moved.", None)
    output: str = flag(parse_path, "The directory for the report.", "outputs/evaluate")
    max_clips: int | None = flag(
        parse_positive_int, "The maximum number of clips to score. Default: 32 on Wan, and 256 on tiny.", None
    )
    windows: int = flag(create_int_parser(1000), "The horizon in clip lengths, where the recording is that long.", 2)
    seed: int = flag(parse_non_negative_int, "Seeds the noise, the probes and the intervals.", 0)
