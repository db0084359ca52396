"""The latent game state G. It is initialized from the first frame, advanced by the actions alone, and read by the DiT.

With a history, a state also arrives from the previous clip, and the first frame corrects it.

Shapes: B videos, f latent frames, P tokens per latent frame, C the DiT's width, K actions, M state tokens of width C_s,
V codes. Attribute names of modules and parameters are tensor names in checkpoints.
"""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from stateplay_models.configs import LatentStateConfig
from stateplay_models.errors import UserError
from stateplay_models.layers import GridPositions, Transformer, compute_multihead_attention, create_learned_tokens

DEFAULT_CONFIG = LatentStateConfig()


class LatentState(NamedTuple):
    G_seq_low: Tensor  # [B, f, M, C_s], the state at each latent frame
    G_seq: Tensor  # [B, f*M, C], the same with frame positions, projected to the DiT's width


class History(NamedTuple):
    """The N clips before a clip, oldest first."""

    first_frame_tokens: Tensor  # [B, N, P, C]
    action_binned: Tensor  # [B, N, f, K]
    step_mask: Tensor  # [B, N, f-1], 1 for the steps before the next clip's start; all 0 for a missing clip

    @property
    def clip_mask(self) -> Tensor:
        """[B, N], 1 for the clips that exist."""
        return self.step_mask[:, :, 0]


def _build_transformer(config: LatentStateConfig, layer_count: int) -> Transformer:
    return Transformer(layer_count, config.dim, config.num_heads, config.mlp_ratio, config.dropout)


class LatentStateInitializer(nn.Module):
    """Learned queries that attend to the first frame's tokens."""

    def __init__(self, config: LatentStateConfig = DEFAULT_CONFIG) -> None:
        super().__init__()
        self.project = nn.Sequential(nn.Linear(config.visual_dim, config.dim), nn.LayerNorm(config.dim))
        self.positions = GridPositions(config.dim, config.grid)
        self.queries = create_learned_tokens(config.num_tokens, config.dim)
        self.transformer = _build_transformer(config, config.initializer_layers)

    def forward(self, first_frame_tokens: Tensor) -> Tensor:
        """Map `first_frame_tokens` [B, P, C] to G_0 [B, M, C_s]."""
        batch_size, token_count, _ = first_frame_tokens.shape
        memory = self.project(first_frame_tokens.to(self.queries.dtype)) + self.positions(token_count)
        return self.transformer(self.queries.expand(batch_size, -1, -1), memory)


class _StateActionTransformer(nn.Module):
    """A transformer over the state's tokens and one action token, with a linear output for each state token."""

    def __init__(self, config: LatentStateConfig, layer_count: int, output_dim: int) -> None:
        super().__init__()
        self.action = nn.Linear(config.num_buttons, config.dim)
        self.slots = create_learned_tokens(config.num_tokens, config.dim)  # a position embedding for each state token
        self.transformer = _build_transformer(config, layer_count)
        self.out = nn.Linear(config.dim, output_dim)

    def _compute_outputs(self, state: Tensor, action: Tensor) -> Tensor:
        """Map `state` [B, M, C_s] and `action` [B, K] to [B, M, output_dim]."""
        action_token = self.action(action.to(state.dtype))[:, None]
        tokens = torch.cat([state + self.slots + action_token, action_token], 1)
        return self.out(self.transformer(tokens)[:, :-1])


class LatentStateTransition(_StateActionTransformer):
    def __init__(self, config: LatentStateConfig = DEFAULT_CONFIG) -> None:
        super().__init__(config, config.transition_layers, config.dim)

    def forward(self, state: Tensor, action: Tensor) -> Tensor:
        """Map G_i [B, M, C_s] and A_i [B, K] to G_{i+1}. The norm keeps its scale over any number of steps."""
        return F.layer_norm(state + self._compute_outputs(state, action), state.shape[-1:])


class LatentTransitionPredictor(_StateActionTransformer):
    """Predicts the tokenizer's codes of each transition from the state and the action before it."""

    def __init__(self, config: LatentStateConfig = DEFAULT_CONFIG) -> None:
        super().__init__(config, layer_count=1, output_dim=config.vocab_size)

    def forward(self, states: Tensor, action_binned: Tensor) -> Tensor:
        """Map G_seq_low [B, f, M, C_s] and A [B, f, K] to logits [B, f-1, M, V]."""
        logits = self._compute_outputs(states[:, :-1].flatten(0, 1), action_binned[:, :-1].flatten(0, 1))
        return logits.unflatten(0, (len(states), -1))


class LatentStateCorrector(nn.Module):
    """Corrects a carried state by a new frame. The update is gated, so that hidden information can pass unchanged."""

    KEEP_GATE_BIAS = 2.0  # an untrained gate keeps 88% of the carried state

    def __init__(self, config: LatentStateConfig = DEFAULT_CONFIG) -> None:
        super().__init__()
        self.mix = nn.Sequential(nn.Linear(2 * config.dim, 2 * config.dim), nn.GELU())
        self.out = nn.Linear(2 * config.dim, 2 * config.dim)

    def forward(self, carried_state: Tensor, observed_state: Tensor) -> Tensor:
        """Combine the state that arrives at a frame with the initializer's output for it, both [B, M, C_s]."""
        hidden = self.mix(torch.cat([carried_state, observed_state], -1))
        gate_logits, update = self.out(hidden).chunk(2, -1)
        new_state = observed_state + update
        keep_gate = (gate_logits + self.KEEP_GATE_BIAS).sigmoid()
        return F.layer_norm(torch.lerp(new_state, carried_state, keep_gate), observed_state.shape[-1:])


class LatentStateRollout(nn.Module):
    """Computes the states of a clip. State i depends on the first frame and on A_0 … A_{i-1}, and on no later frame."""

    def __init__(self, config: LatentStateConfig = DEFAULT_CONFIG) -> None:
        super().__init__()
        self.initializer = LatentStateInitializer(config)
        self.transition = LatentStateTransition(config)
        self.frame_positions = create_learned_tokens(config.max_frames, config.dim)
        self.up = nn.Linear(config.dim, config.visual_dim)
        self.corrector = LatentStateCorrector(config) if config.carries_state else None

    def forward(self, first_frame_tokens: Tensor, action_binned: Tensor, *history_tensors: Tensor) -> Any:
        """Map `first_frame_tokens` [B, P, C] and A [B, f, K] to a `LatentState`.

        If the fields of a `History` follow, the result is G_seq_low, G_seq and the history's states [B, N, f, M, C_s].
        Inputs and outputs are flat tuples of tensors, so that one CUDA graph can hold the whole pass.
        """
        if not history_tensors:
            return self.roll_states(self.initializer(first_frame_tokens), action_binned)
        history = History(*history_tensors)
        history_states = self.replay_history(history)
        carried_state = history_states[:, -1, -1]
        observed_state = self.initializer(first_frame_tokens)
        initial_state = self.correct_state(carried_state, observed_state, history.clip_mask[:, -1])
        latent_state = self.roll_states(initial_state, action_binned)
        return latent_state.G_seq_low, latent_state.G_seq, history_states

    def roll_states(self, initial_state: Tensor, action_binned: Tensor) -> LatentState:
        """Advance G_0 [B, M, C_s] by each of A [B, f, K] but the last."""
        latent_frames = action_binned.shape[1]
        validate_latent_frame_count(latent_frames, len(self.frame_positions))
        states = [initial_state]
        for action in action_binned.transpose(0, 1).contiguous()[:-1]:
            states.append(self.transition(states[-1], action))
        state_sequence = torch.stack(states, 1)
        projected = self.up(state_sequence + self.frame_positions[:latent_frames, None])
        return LatentState(G_seq_low=state_sequence, G_seq=projected.flatten(1, 2))

    def replay_history(self, history: History) -> Tensor:
        """Return the states [B, N, f, M, C_s] of the history's clips. A masked step leaves the state unchanged."""
        batch_size, clip_count, step_count = history.step_mask.shape
        observed_states = self.initializer(history.first_frame_tokens.flatten(0, 1))
        observed_states = observed_states.unflatten(0, (batch_size, clip_count))
        states: list[Tensor] = []
        for clip_index, initial_state in enumerate(observed_states.unbind(1)):
            if clip_index > 0:
                has_previous_clip = history.clip_mask[:, clip_index - 1]
                initial_state = self.correct_state(states[-1], initial_state, has_previous_clip)
            states.append(initial_state)
            for step in range(step_count):
                next_state = self.transition(states[-1], history.action_binned[:, clip_index, step])
                is_unmasked = history.step_mask[:, clip_index, step, None, None] > 0
                states.append(torch.where(is_unmasked, next_state, states[-1]))
        return torch.stack(states, 1).unflatten(1, (clip_count, -1))

    def correct_state(
        self, carried_state: Tensor, observed_state: Tensor, has_carried_state: Tensor | None = None
    ) -> Tensor:
        """Return a clip's G_0. It is `observed_state` without a corrector, or where `has_carried_state` [B] is 0."""
        if self.corrector is None:
            return observed_state
        corrected_state = self.corrector(carried_state, observed_state)
        if has_carried_state is None:
            return corrected_state
        return torch.where(has_carried_state[:, None, None] > 0, corrected_state, observed_state)


class LatentStateToVisualAttention(nn.Module):
    """Cross-attention from the video tokens to the states. Its output projection starts at zero."""

    def __init__(self, config: LatentStateConfig = DEFAULT_CONFIG) -> None:
        super().__init__()
        self.config = config
        self.q = nn.Linear(config.visual_dim, config.dim, bias=False)
        self.frame_positions = create_learned_tokens(config.max_frames, config.dim)
        self.kv = nn.Linear(config.visual_dim, 2 * config.dim, bias=False)
        self.o = nn.Linear(config.dim, config.visual_dim, bias=False)
        nn.init.zeros_(self.o.weight)

    def forward(self, video: Tensor, states: Tensor) -> Tensor:
        """Return `video` plus what it reads from G_seq `states` [B, f*M, C].

        `video` is the tokens of all latent frames, [B, f*P, C], or of the last n, [B, n, P, C].
        """
        batch_size = len(video)
        state_frames = states.shape[1] // self.config.num_tokens
        video_frames = video.shape[1] if video.dim() == 4 else state_frames
        first_frame = state_frames - video_frames
        tokens = video.reshape(batch_size, video_frames, -1, video.shape[-1])
        queries = self.q(F.layer_norm(tokens, tokens.shape[-1:]))
        queries = queries + self.frame_positions[first_frame:state_frames, None].to(tokens.dtype)

        # Each latent frame is its own batch entry. With so few keys, one long sequence would leave most of a GPU idle.
        keys_and_values = self.kv(states)[:, None].expand(-1, video_frames, -1, -1).flatten(0, 1)
        keys, values = keys_and_values.chunk(2, -1)
        bias = self._compute_distance_bias(state_frames, queries.device).to(queries.dtype)
        bias = bias[first_frame:].repeat(batch_size, 1, 1, 1)
        attended = compute_multihead_attention(queries.flatten(0, 1), keys, values, self.config.num_heads, bias)
        return video + self.o(attended).view_as(video)

    def _compute_distance_bias(self, latent_frames: int, device: torch.device) -> Tensor:
        """Return the logit bias [f, heads, 1, f*M], which falls linearly with the distance between frame and state.

        The first heads favour a frame's own state, and the last are almost uniform.
        """
        frame_indices = torch.arange(latent_frames, device=device)
        state_age = frame_indices[:, None] - frame_indices
        state_age = state_age.repeat_interleave(self.config.num_tokens, 1)[:, None, None]
        slopes = torch.logspace(2, -5, self.config.num_heads, base=2, device=device)[:, None, None]
        bias = -slopes * state_age.abs()
        if self.config.bidirectional:
            return bias
        return bias.masked_fill(state_age < 0, -torch.inf)


def validate_latent_frame_count(latent_frames: int, max_frames: int) -> None:
    """Raise UserError if a clip has more latent frames than there are position embeddings."""
    if latent_frames > max_frames:
        raise UserError(
            f"Clips have {latent_frames} latent frames, more than --latent_state_max_frames {max_frames}. "
            f"Raise it to at least {latent_frames}."
        )
