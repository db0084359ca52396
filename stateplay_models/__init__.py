"""Networks and their pretrained weights.

Symbols in tensor shapes:

    B     batch size                        K     buttons
    f     latent frames                     A     axes
    H, W  latent height and width           N     actions, K + A
    h, w  the grid of tokens, H/2 and W/2   S     state columns
    P     tokens per latent frame, h*w      M     state or code tokens
    C     the DiT's width                   C_s   the width of a state or code token
    L     tokens in a sequence              V     codes in the vocabulary

Latents are [B, 48, f, H, W]. In the shape of an image or a video, H and W are in pixels.

The names below are imported on first use, so that `--help` needs no torch and Stage 1 no DiffSynth.
"""

lazy from stateplay_models.action_heads import DiffusionActionHead, RegressionActionHead
lazy from stateplay_models.backbones import open_backbone
lazy from stateplay_models.configs import LatentStateConfig, TokenizerConfig
lazy from stateplay_models.tokenizer.loading import load_tokenizer
lazy from stateplay_models.tokenizer.model import GameTransitionTokenizer
lazy from stateplay_models.world.explicit_state_model import ExplicitStateModel
lazy from stateplay_models.world.latent_state import (
    LatentStateInitializer,
    LatentStateRollout,
    LatentStateToVisualAttention,
    LatentStateTransition,
    LatentTransitionPredictor,
)
lazy from stateplay_models.world.latent_state_model import LatentStateWorldModel

__all__ = [
    "DiffusionActionHead",
    "ExplicitStateModel",
    "GameTransitionTokenizer",
    "LatentStateConfig",
    "LatentStateInitializer",
    "LatentStateRollout",
    "LatentStateToVisualAttention",
    "LatentStateTransition",
    "LatentStateWorldModel",
    "LatentTransitionPredictor",
    "RegressionActionHead",
    "TokenizerConfig",
    "load_tokenizer",
    "open_backbone",
]
