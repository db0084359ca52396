"""Record gameplay for build_cache."""

from collections.abc import Sequence
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path

from cache.runtime.flags import flag, parse_boolean, parse_non_negative_int, parse_positive_int, run_command
from stateplay_models.errors import UserError
lazy from recorder.record import record_gameplay


@dataclass(frozen=True, kw_only=True)
class RecordSettings:
    """Record a random player in a Gymnasium environment, as videos and action tables for build_cache."""

    output: Path = flag(Path, "The output directory. It must be new or empty.")
    env: str = flag(str, "Turret-v0, TurretMemory-v0, a Gymnasium ID or MODULE:ID.", "VizdoomHealthGathering-v1")
    episodes: int = flag(parse_positive_int, "The number of episodes.", 100)
    max_frames: int = flag(parse_positive_int, "The maximum number of frames in an episode.", 2100)
    seed: int = flag(parse_non_negative_int, "Seeds the game and the player.", 0)
    resolution: str = flag(str, "ViZDoom's frame size, such as 640x480.", "160x120")
    mouse_look: bool = flag(parse_boolean, "In Turret or ViZDoom, turn with an axis instead of two buttons.", False)
    shards: int | None = flag(
        parse_non_negative_int, "Write N WebDataset shards. Without N: 100 episodes each.", None, bare_value="0"
    )


def run_recorder(settings: RecordSettings) -> None:
    if find_spec("gymnasium") is None:
        raise UserError('Recording needs gymnasium. Install it with: pip install -e ".[record]"')
    record_gameplay(**vars(settings))


def main(argv: Sequence[str] | None = None) -> None:
    run_command(RecordSettings, run_recorder, argv)


if __name__ == "__main__":
    main()
