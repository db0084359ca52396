"""The training modes. `Mode.parts` alone defines what a mode has; switches and loss weights are derived from it."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from stateplay_models.configs import TINY, WAN
from trainer.parts import (
    ACTION_HEAD,
    CHUNKS,
    DIT,
    EXPLICIT_STATE,
    LATENT_STATE,
    TOKENIZER,
    TOKENIZER_LOSS,
    TRANSITION_LOSS,
    WARM_START,
    Part,
)


class Preset(NamedTuple):
    """The defaults that depend on the mode and the backbone. Each field has the name of its flag."""

    learning_rate: float
    batch_size: int
    max_train_steps: int
    warmup_steps: int
    save_steps: int
    val_max_clips: int


@dataclass(frozen=True, kw_only=True)
class Mode:
    command: str
    name: str  # the value of --train_mode
    summary: str
    parts: set[Part]
    builder: str  # "module:function" in trainer.setup, which is imported only when the mode runs
    presets: dict[str, Preset]  # by backbone
    ablations: dict[str, set[Part]] = field(default_factory=dict)  # by switch, the parts that false removes

    @property
    def switches(self) -> dict[str, bool]:
        """The parts in the form that flags and saved files have."""
        return {
            "use_latent_state": LATENT_STATE in self.parts,
            "use_explicit_state": EXPLICIT_STATE in self.parts,
            "use_transition_tokenizer": TOKENIZER in self.parts,
            "freeze_transition_tokenizer": TOKENIZER in self.parts and TOKENIZER_LOSS not in self.parts,
            "use_transition_loss": TRANSITION_LOSS in self.parts,
        }

    @property
    def loss_weights(self) -> dict[str, float]:
        """The defaults of the loss weight flags."""
        tokenizer_weight = 0.01 if DIT in self.parts else 1.0
        return {
            "video_loss_weight": 1.0 if DIT in self.parts else 0.0,
            "transition_loss_weight": 0.1 if TRANSITION_LOSS in self.parts else 0.0,
            "tokenizer_loss_weight": tokenizer_weight if TOKENIZER_LOSS in self.parts else 0.0,
            "state_loss_weight": 1.0 if EXPLICIT_STATE in self.parts else 0.0,
        }

    @property
    def cache_fields(self) -> list[str]:
        """Cache fields that this mode reads besides latents."""
        fields = []
        if DIT in self.parts or ACTION_HEAD in self.parts:
            fields += ["keyboard_action", "axis_action"]
        if DIT in self.parts:
            fields.append("prompt")
        if EXPLICIT_STATE in self.parts:
            fields.append("state")
        return fields

    def apply_ablations(self, flag_values: Mapping[str, Any]) -> Mode:
        """Return the mode without the parts whose switches are false in `flag_values`."""
        parts = set(self.parts)
        for switch, removed_parts in self.ablations.items():
            if flag_values.get(switch) is False:
                parts -= removed_parts
        return replace(self, parts=parts)


_PREDICTOR_PARTS = {TRANSITION_LOSS, TOKENIZER}
_WORLD_MODEL_PARTS = {DIT, LATENT_STATE, WARM_START, CHUNKS} | _PREDICTOR_PARTS

_TOKENIZER_PRESETS = {
    WAN: Preset(
        learning_rate=3e-4, batch_size=8, max_train_steps=20_000, warmup_steps=200, save_steps=2000, val_max_clips=256
    ),
    TINY: Preset(
        learning_rate=5e-4, batch_size=16, max_train_steps=2000, warmup_steps=50, save_steps=500, val_max_clips=256
    ),
}
_DIT_PRESETS = {
    WAN: Preset(
        learning_rate=5e-5, batch_size=1, max_train_steps=10_000, warmup_steps=100, save_steps=500, val_max_clips=32
    ),
    TINY: Preset(
        learning_rate=1.5e-3, batch_size=8, max_train_steps=2000, warmup_steps=50, save_steps=500, val_max_clips=128
    ),
}
_ACTION_HEAD_PRESET = Preset(
    learning_rate=1e-3, batch_size=16, max_train_steps=4000, warmup_steps=50, save_steps=1000, val_max_clips=256
)

MODES = (
    Mode(
        command="stage1",
        name="transition_tokenizer",
        summary="train the transition tokenizer from a cache, with no backbone loaded",
        parts={TOKENIZER, TOKENIZER_LOSS, WARM_START},
        builder="small_models:build_tokenizer",
        presets=_TOKENIZER_PRESETS,
    ),
    Mode(
        command="stage2",
        name="latent_state_world_model",
        summary="train the DiT and the latent state against a frozen tokenizer",
        parts=_WORLD_MODEL_PARTS,
        builder="world_models:build_latent_state",
        presets=_DIT_PRESETS,
        ablations={"use_transition_loss": _PREDICTOR_PARTS, "use_latent_state": _PREDICTOR_PARTS | {LATENT_STATE}},
    ),
    Mode(
        command="baseline",
        name="explicit_state_baseline",
        summary="train StatePlay's explicit-state model, which needs state labels",
        parts={DIT, EXPLICIT_STATE, WARM_START},
        builder="world_models:build_baseline",
        presets=_DIT_PRESETS,
    ),
    Mode(
        command="joint",
        name="latent_state_joint_finetune",
        summary="train Stage 2's model and the tokenizer together",
        parts=_WORLD_MODEL_PARTS | {TOKENIZER_LOSS},
        builder="world_models:build_latent_state",
        presets=_DIT_PRESETS,
    ),
    Mode(
        command="action_head",
        name="action_head",
        summary="train a policy on a checkpoint's frozen latent state",
        parts={ACTION_HEAD},
        builder="small_models:build_action_head",
        presets={WAN: _ACTION_HEAD_PRESET, TINY: _ACTION_HEAD_PRESET},
    ),
)
MODE_BY_COMMAND = {mode.command: mode for mode in MODES}
MODE_BY_NAME = {mode.name: mode for mode in MODES}
DEFAULT_MODE = MODE_BY_COMMAND["stage2"]
