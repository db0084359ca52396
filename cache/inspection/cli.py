"""The flags of inspect_cache."""

from collections.abc import Sequence
from dataclasses import dataclass

from cache.clip_names import parse_clip_reference
from cache.runtime.flags import flag, parse_boolean, parse_location, parse_path, run_command
from stateplay_models.errors import UserError


@dataclass(frozen=True, kw_only=True)
class InspectSettings:
    """Summarize a cache, check it for corruption, or draw one of its clips."""

    cache: str = flag(parse_location, "A directory or an fsspec URL.")
    verify: bool = flag(
        parse_boolean, "Read everything and list the corrupt files, for the next build to repair.", False
    )
    json: bool = flag(parse_boolean, "Print JSON.", False)
    contact_sheet: str | None = flag(
        parse_path, "A PNG file in which to draw a clip's frames, actions and state.", None
    )
    clip: str | None = flag(
        parse_clip_reference, "The clip for --contact_sheet: SOURCE@START_FRAME or an index. Default: the first.", None
    )

    def __post_init__(self) -> None:
        if self.clip is not None and not self.contact_sheet:
            raise UserError("--clip needs --contact_sheet PNG.")


def main(argv: Sequence[str] | None = None) -> None:
    run_command(InspectSettings, "cache.inspection.summary:inspect_cache", argv)
