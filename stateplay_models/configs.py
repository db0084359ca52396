"""The backbones' names and geometry, a game's axes, and the sizes of our modules. This module imports no torch."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

from stateplay_models.errors import UserError
from stateplay_models.records import RecordFormat

WAN = "wan2.2-ti2v-5b"
TINY = "tiny"

LATENT_CHANNELS = 48
LATENT_STRIDE = 16  # pixels per latent cell
TOKEN_STRIDE = 32  # pixels per token
FRAMES_PER_LATENT_FRAME = 4  # video frames per latent frame, after the first
TEXT_TOKENS = 512  # the length to which Wan pads a prompt

StateSampling = Literal["end", "avg", "interpolation"]
MAX_VOCAB_SIZE = 2**18


@dataclass(frozen=True)
class Axis:
    """A continuous action: a `delta`, such as a mouse's motion, or a `level`, such as a stick's position."""

    name: str
    kind: str
    min: float = -1.0  # of a level
    max: float = 1.0
    rest: float = 0.0  # the neutral value
    scale: float | None = None  # of a delta: the motion per frame that is normalized to 1

    def __post_init__(self) -> None:
        if self.kind not in ("delta", "level"):
            raise UserError(f"Axis {self.name} needs the kind delta or level, not {self.kind!r}.")
        has_finite_range = math.isfinite(self.max - self.min) and self.min < self.max
        if not (has_finite_range and self.min <= self.rest <= self.max):
            raise UserError(
                f"Axis {self.name} needs a finite min below its max, and its rest between them, not "
                f"{self.min:g}, {self.max:g} and {self.rest:g}."
            )
        if self.scale is not None and not 0 < self.scale < math.inf:
            raise UserError(f"Axis {self.name} needs a scale above 0, not {self.scale:g}.")

    @property
    def is_delta(self) -> bool:
        return self.kind == "delta"

    def __str__(self) -> str:
        """Format the axis in the syntax of --axes."""
        numbers = [self.scale] if self.is_delta else [self.min, self.max, self.rest]
        formatted = [_format_number(number) for number in numbers if number is not None]
        return ":".join([self.name, self.kind, *formatted])


@dataclass(frozen=True)
class LatentStateConfig:
    """The sizes of the latent-state modules. Most fields have a flag, `--latent_state_` + the field's name."""

    visual_dim: int = 3072  # C
    num_buttons: int = 11  # K, plus the number of axes
    grid: tuple[int, int] | None = None  # (h, w); None puts a frame's tokens in one row
    vocab_size: int = 512  # V
    num_tokens: int = 4  # M
    dim: int = 256  # C_s
    initializer_layers: int = 2
    transition_layers: int = 2
    num_heads: int = 8
    mlp_ratio: float = 4.0
    dropout: float = 0.0
    max_frames: int = 64
    bidirectional: bool = False
    carries_state: bool = False  # whether a corrector carries the state from clip to clip

    def __post_init__(self) -> None:
        _validate_head_count("--latent_state_dim", self.dim, "--latent_state_num_heads", self.num_heads)


LATENT_STATE_FORMAT = RecordFormat(
    LatentStateConfig,
    {
        "visual_dim": "visual_dim",
        "num_buttons": "num_buttons",
        "grid": "grid",
        "vocab_size": "vocab_size",
        "num_tokens": "num_tokens",
        "dim": "dim",
        "initializer_layers": "initializer_layers",
        "transition_layers": "transition_layers",
        "num_heads": "num_heads",
        "mlp_ratio": "mlp_ratio",
        "dropout": "dropout",
        "max_frames": "max_frames",
        "bidirectional": "bidirectional",
        "remembers": "carries_state",
    },
)


@dataclass(frozen=True)
class TokenizerConfig:
    """The tokenizer's sizes. Most fields have a flag, `--transition_tokenizer_` + the field's name."""

    visual_dim: int = 3072  # C
    grid: tuple[int, int] | None = None  # (h, w); None puts a frame's tokens in one row
    num_tokens: int = 4  # M
    dim: int = 256
    layers: int = 2
    heads: int = 8
    mlp_ratio: float = 4.0
    dropout: float = 0.0
    fsq_levels: tuple[int, ...] = (8, 8, 8)

    def __post_init__(self) -> None:
        _validate_head_count("--transition_tokenizer_dim", self.dim, "--transition_tokenizer_heads", self.heads)
        if not self.fsq_levels or min(self.fsq_levels) < 2 or self.vocab_size > MAX_VOCAB_SIZE:
            levels = ",".join(map(str, self.fsq_levels))
            raise UserError(
                "--transition_tokenizer_fsq_levels takes levels of 2 or more, such as 8,8,8, "
                f"whose product is at most {MAX_VOCAB_SIZE}, not {levels!r}."
            )

    @property
    def vocab_size(self) -> int:
        return math.prod(self.fsq_levels)


TOKENIZER_FORMAT = RecordFormat(
    TokenizerConfig,
    {
        "visual_dim": "visual_dim",
        "grid": "grid",
        "num_tokens": "num_tokens",
        "dim": "dim",
        "layers": "layers",
        "heads": "heads",
        "mlp_ratio": "mlp_ratio",
        "dropout": "dropout",
        "fsq_levels": "fsq_levels",
    },
)


def convert_lists_to_tuples(values: Mapping[str, Any]) -> dict[str, Any]:
    """Return a copy of a JSON object with its top-level lists converted to tuples."""
    return {key: tuple(value) if isinstance(value, list) else value for key, value in values.items()}


def _format_number(number: float) -> str:
    """Format without loss of precision, and integers without a decimal point."""
    return f"{number:.17g}" if number % 1 == 0 else str(number)


def _validate_head_count(dim_flag: str, dim: int, heads_flag: str, head_count: int) -> None:
    if dim % head_count != 0:
        raise UserError(f"{dim_flag} {dim} must be a multiple of {heads_flag} {head_count}.")
