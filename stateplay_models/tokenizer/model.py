"""The transition tokenizer: it encodes the change between two consecutive latent frames as M discrete codes.

Shapes, besides those in `stateplay_models`: D is the tokenizer's width, and N = B * (f-1) counts transitions.
Attribute names of modules, parameters and buffers are tensor names in checkpoints.
"""

from collections.abc import Iterable
from typing import TypedDict

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from stateplay_models.configs import TokenizerConfig
from stateplay_models.errors import UserError
from stateplay_models.layers import GridPositions, Transformer, build_mlp, create_learned_tokens
from stateplay_models.tokenizer.fsq import FSQ

ERROR_FLOOR = 0.003  # bounds the square root's gradient on a transition without change
SATURATION_WEIGHT = 0.1  # without this penalty, a wide tokenizer collapses to a few codes
MIX_MLP_RATIO = 2.0


class TokenizerOutput(TypedDict):
    z_indices: Tensor  # [B, f-1, M], the codes
    z_embs: Tensor  # [B, f-1, M, D], their embeddings
    loss_tok: Tensor  # a scalar, the mean squared reconstruction error
    clip_losses: Tensor  # [B], that error for each clip
    errors: Tensor  # [B, f-1, P], that error for each token
    saturation: Tensor  # a scalar, the quantizer's saturation penalty


def compute_training_loss(output: TokenizerOutput, form: str) -> Tensor:
    """Return the scalar loss for `form`, which is the value of --tokenizer_loss_form.

    The few largest changes dominate "squared". "root" takes the square root of each transition's error, so that
    the codes also describe small changes.
    """
    if form == "squared":
        return output["loss_tok"]
    transition_errors = output["errors"].mean(2)
    root_error = (transition_errors + ERROR_FLOOR).sqrt().mean()
    return root_error + SATURATION_WEIGHT * output["saturation"]


class TransitionEncoder(nn.Module):
    """M learned queries attend to the previous frame and to its change."""

    def __init__(self, config: TokenizerConfig) -> None:
        super().__init__()
        self.previous = nn.Linear(config.visual_dim, config.dim)
        self.change = nn.Linear(config.visual_dim, config.dim, bias=False)
        self.positions = GridPositions(config.dim, config.grid)
        self.mix = build_mlp(config.dim, MIX_MLP_RATIO)
        self.norm = nn.LayerNorm(config.dim)
        self.queries = create_learned_tokens(config.num_tokens, config.dim)
        self.transformer = Transformer(config.layers, config.dim, config.heads, config.mlp_ratio, config.dropout)

    def forward(self, previous: Tensor, change: Tensor) -> Tensor:
        """Encode the previous frame and its change, both [N, P, C], as unquantized codes [N, M, D]."""
        return self.pool_tokens(self.previous(previous) + self.change(change))

    def pool_tokens(self, projected: Tensor) -> Tensor:
        """Pool the projected tokens [N, P, D] into unquantized codes [N, M, D]."""
        transition_count, token_count, _ = projected.shape
        tokens = projected + self.positions(token_count)
        queries = self.queries.expand(transition_count, -1, -1)
        # The direction of a motion is a product of image and change, so an MLP mixes them before the pooling.
        memory = self.norm(tokens + self.mix(tokens))
        return self.transformer(queries, memory)


class ReconstructionHead(nn.Module):
    """Predicts every token's change from the previous frame and the codes."""

    def __init__(self, config: TokenizerConfig) -> None:
        super().__init__()
        self.previous = nn.Linear(config.visual_dim, config.dim)
        self.positions = GridPositions(config.dim, config.grid)
        self.film = nn.Linear(config.num_tokens * config.dim, 2 * config.dim)
        self.slots = create_learned_tokens(config.num_tokens, config.dim)  # position embeddings of the M codes
        self.transformer = Transformer(config.layers, config.dim, config.heads, config.mlp_ratio, config.dropout)
        self.out = nn.Linear(config.dim, config.visual_dim)

    def forward(self, previous: Tensor, code_embeddings: Tensor) -> Tensor:
        """Predict the change [N, P, C] from the previous frame [N, P, C] and the code embeddings [N, M, D]."""
        features = self.compute_features(self.previous(previous), code_embeddings)
        return self.out(features)

    def compute_features(self, projected: Tensor, code_embeddings: Tensor) -> Tensor:
        """Return the output layer's input [N, P, D], from the projected previous frame [N, P, D]."""
        modulation = self.film(code_embeddings.flatten(1))
        gain, shift = modulation[:, None].chunk(2, -1)
        tokens = projected + self.positions(projected.shape[1])
        tokens = tokens * (1 + gain) + shift
        return self.transformer(tokens, code_embeddings + self.slots)


class GameTransitionTokenizer(nn.Module):
    """An autoencoder of transitions with an FSQ bottleneck. It reads clean visual tokens, never actions or state."""

    token_mean: Tensor  # [C]
    token_scale: Tensor  # the standard deviation of the tokens
    change_scale: Tensor  # the root mean square of their change between latent frames
    heads: Tensor  # the number of attention heads
    trained_on: Tensor  # of the training cache: a hash of its VAE and patch embedding, num_frames, height, width

    def __init__(self, config: TokenizerConfig | None = None) -> None:
        super().__init__()
        config = config or TokenizerConfig()
        self.config = config
        self.encoder = TransitionEncoder(config)
        self.quantizer = FSQ(config.dim, config.fsq_levels)
        self.reconstruction_head = ReconstructionHead(config)
        self.register_buffer("token_mean", torch.zeros(config.visual_dim))
        self.register_buffer("token_scale", torch.ones(()))
        self.register_buffer("change_scale", torch.ones(()))
        # No weight's shape depends on these two. They are buffers so that a bare state dict can be validated.
        self.register_buffer("heads", torch.tensor(config.heads))
        self.register_buffer("trained_on", torch.zeros(4, dtype=torch.int64))

    def forward(self, clean_visual_tokens: Tensor, latent_frames: int) -> TokenizerOutput:
        """Encode, quantize and reconstruct every transition in the tokens [B, f*P, C]."""
        previous, change = self.extract_transitions(clean_visual_tokens, latent_frames)
        unquantized = self._encode_transitions(previous, change)
        indices, embeddings = self.quantizer(unquantized)
        errors = self.compute_reconstruction_errors(previous, change, embeddings)
        clip_losses = errors.mean((1, 2))
        return self.build_output(unquantized, indices, embeddings, clip_losses, errors)

    def build_output(
        self, unquantized: Tensor, indices: Tensor, embeddings: Tensor, clip_losses: Tensor, errors: Tensor
    ) -> TokenizerOutput:
        """Collect the results of a pass, and add its scalar loss and its saturation penalty."""
        return TokenizerOutput(
            z_indices=indices,
            z_embs=embeddings,
            loss_tok=clip_losses.mean(),
            clip_losses=clip_losses,
            errors=errors,
            saturation=self.quantizer.compute_saturation(unquantized),
        )

    def encode(self, clean_visual_tokens: Tensor, latent_frames: int) -> Tensor:
        """Return the codes [B, f-1, M] of the tokens [B, f*P, C], without running the reconstruction head."""
        previous, change = self.extract_transitions(clean_visual_tokens, latent_frames)
        indices, _ = self.quantizer(self._encode_transitions(previous, change))
        return indices

    def extract_transitions(self, clean_visual_tokens: Tensor, latent_frames: int) -> tuple[Tensor, Tensor]:
        """Return each latent frame but the last, and its change to the next. Both are normalized, [B, f-1, P, C]."""
        frames = clean_visual_tokens.unflatten(1, (latent_frames, -1)).to(self.token_mean.dtype)
        previous = (frames[:, :-1] - self.token_mean).div_(self.token_scale)
        change = frames.diff(dim=1).div_(self.change_scale)
        return previous, change

    def compute_reconstruction_errors(self, previous: Tensor, change: Tensor, z_embs: Tensor) -> Tensor:
        """Return each token's mean squared error [B, f-1, P]. Predicting no change scores about 1 on average."""
        predicted = self.reconstruction_head(previous.flatten(0, 1), z_embs.flatten(0, 1)).view_as(change)
        return F.mse_loss(predicted.float(), change.float(), reduction="none").mean(-1)

    @torch.no_grad()
    def calibrate_scales(self, clips: Iterable[Tensor], latent_frames: int) -> None:
        """Set the normalization buffers from a sample of clips, each as tokens [f*P, C]. Training leaves them fixed."""
        means = []
        mean_squares = []
        change_mean_squares = []
        for tokens in clips:
            frames = tokens.unflatten(0, (latent_frames, -1)).double()
            means.append(frames.mean((0, 1)))
            mean_squares.append(frames.square().mean())
            change_mean_squares.append(frames.diff(dim=0).square().mean())

        mean = torch.stack(means).mean(0)
        variance = torch.stack(mean_squares).mean(0) - mean.square().mean()
        change_mean_square = torch.stack(change_mean_squares).mean(0)
        if change_mean_square == 0:
            raise UserError(
                "The cached clips are still images, so a tokenizer has no change to learn from. "
                "Build the cache from videos with motion."
            )
        self.token_mean.copy_(mean)
        self.token_scale.copy_(variance.sqrt())
        self.change_scale.copy_(change_mean_square.sqrt())

    def _encode_transitions(self, previous: Tensor, change: Tensor) -> Tensor:
        """Return the unquantized codes [B, f-1, M, D]."""
        unquantized = self.encoder(previous.flatten(0, 1), change.flatten(0, 1))
        return unquantized.unflatten(0, previous.shape[:2])
