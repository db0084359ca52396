"""The settings that all clips of a cache share: their shape, their frame rate and how their tables are read."""

from dataclasses import dataclass, replace
from typing import Any, Literal

from cache.game import Game
from stateplay_models.configs import FRAMES_PER_LATENT_FRAME, LATENT_CHANNELS, LATENT_STRIDE, TOKEN_STRIDE
from stateplay_models.records import RecordFormat

Fit = Literal["crop", "pad", "stretch"]


@dataclass(frozen=True)
class ClipSpec:
    height: int
    width: int
    num_frames: int
    fps: float
    fit: Fit
    game: Game
    resampled: bool = False  # frames are selected by time at `fps`; otherwise every frame is taken
    action_offset: int = 0  # row r of a table belongs to the video's frame r + action_offset
    time_column: str | None = None  # set when tables are input logs

    @property
    def latent_frames(self) -> int:
        return 1 + (self.num_frames - 1) // FRAMES_PER_LATENT_FRAME

    @property
    def latent_shape(self) -> tuple[int, int, int, int]:
        """[channels, latent frames, height, width] of one clip's latents."""
        return LATENT_CHANNELS, self.latent_frames, self.height // LATENT_STRIDE, self.width // LATENT_STRIDE

    @property
    def grid(self) -> tuple[int, int]:
        """The rows and columns of tokens in a latent frame."""
        return self.height // TOKEN_STRIDE, self.width // TOKEN_STRIDE

    def strip_scales(self) -> ClipSpec:
        """Return a copy without the scales of delta axes, on which no stored table depends."""
        no_scales = [None] * len(self.game.axes)
        return replace(self, game=self.game.replace_scales(no_scales))

    def to_json(self) -> dict[str, Any]:
        values = SPEC_FORMAT.serialize(self)
        values["game"] = self.game.to_json()
        return values

    @classmethod
    def from_json(cls, values: dict[str, Any]) -> ClipSpec:
        spec = SPEC_FORMAT.deserialize(values)
        return replace(spec, game=Game.from_json(values["game"]))


SPEC_FORMAT = RecordFormat(
    ClipSpec,
    {
        "height": "height",
        "width": "width",
        "num_frames": "num_frames",
        "fps": "fps",
        "fit": "fit",
        "game": "game",
        "resampled": "resampled",
        "action_offset": "action_offset",
        "time_column": "time_column",
    },
)


def compute_scaled_size(height: int, width: float, target_height: int, target_width: int, fit: Fit) -> tuple[int, int]:
    """Return the (height, width) to which an image is scaled before it is cropped or padded to the target size."""
    if fit == "stretch":
        return target_height, target_width
    scales = (target_height / height, target_width / width)
    scale = max(scales) if fit == "crop" else min(scales)
    return max(1, round(height * scale)), max(1, round(width * scale))
