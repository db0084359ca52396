"""The Stage 2 world model: Wan's DiT, conditioned on the actions and on a latent state. It needs no state labels."""

from typing import NamedTuple, TypedDict

from diffsynth.models.wan_video_dit import DiTBlock, WanModel
from torch import Tensor, nn

from stateplay_models.action_space import ActionSpace
from stateplay_models.configs import FRAMES_PER_LATENT_FRAME, LatentStateConfig
from stateplay_models.dit.block import Conditioning, WanBlock
from stateplay_models.dit.chunks import KeyValueCache
from stateplay_models.dit.model import Context, VideoDiT
from stateplay_models.patch_embedding import PatchEmbedding
from stateplay_models.tokenizer.model import GameTransitionTokenizer
from stateplay_models.world.denoiser import Denoiser, DenoiserInput, DenoiserOutput
from stateplay_models.world.latent_state import (
    History,
    LatentState,
    LatentStateRollout,
    LatentStateToVisualAttention,
    LatentTransitionPredictor,
)


class WorldModelOutput(TypedDict):
    pred_video: Tensor  # [B, 48, f, H, W], the flow
    transition_logits: Tensor | None  # [B, f-1, M, V]
    history_logits: Tensor | None  # [B*N, f-1, M, V], the same for the history's clips
    latent_state: LatentState | None


class _RolledStates(NamedTuple):
    latent_state: LatentState | None = None
    history_states: Tensor | None = None  # [B, N, f, M, C_s]


class LatentStateBlock(WanBlock):
    """A Wan block that adds the actions before its attention, and attends to the latent state after it."""

    def __init__(self, block: DiTBlock, config: LatentStateConfig | None) -> None:
        super().__init__(block)
        self.latent_state_attn = LatentStateToVisualAttention(config).to(block.modulation.dtype) if config else None

    def compute(
        self, video: Tensor, conditioning: Conditioning, action_embedding: Tensor, states: Tensor | None
    ) -> Tensor:
        """Update the `video` tokens [B, f, P, C] by `action_embedding` [B, f, C] and G_seq `states` [B, f*M, C]."""
        attention_modulation, ffn_modulation = self.compute_modulations(conditioning)
        video = self.apply_attention_layers(video + action_embedding[:, :, None], attention_modulation, conditioning)
        if self.latent_state_attn is not None:
            video = self.latent_state_attn(video, states)
        return self.apply_feed_forward(self.ffn, video, ffn_modulation)


class LatentStateWorldModel(VideoDiT):
    """Untrained, it computes exactly what Wan does. The small modules outside the blocks stay in float32."""

    def __init__(
        self,
        wan: WanModel,
        frozen_patch_embedding: PatchEmbedding,
        actions: ActionSpace,
        config: LatentStateConfig | None,
        predicts_transitions: bool = True,
    ) -> None:
        """Without a `config` there is no latent state, and the DiT is conditioned on the actions alone."""
        super().__init__(wan, actions, lambda block: LatentStateBlock(block, config))
        self.frozen_patch_embedding = frozen_patch_embedding
        self.button_embedders = nn.ModuleList()
        for _ in self.blocks:
            embedder = nn.Linear(FRAMES_PER_LATENT_FRAME * actions.size, self.dim, bias=False, dtype=self.dtype)
            nn.init.zeros_(embedder.weight)
            self.button_embedders.append(embedder)
        self.latent_state_rollout = LatentStateRollout(config) if config else None
        self.latent_transition_predictor = (
            LatentTransitionPredictor(config) if config and predicts_transitions else None
        )
        self.transition_tokenizer: GameTransitionTokenizer | None = None

    def forward(
        self,
        latents: Tensor,
        timestep: Tensor,
        context: Context,
        keyboard_action: Tensor,
        latent_state: LatentState | None = None,
        history: History | None = None,
        past: KeyValueCache | None = None,
    ) -> WorldModelOutput:
        """Predict the flow of noisy `latents` [B, 48, f, H, W], whose first latent frame is clean.

        `keyboard_action` [B, num_frames, N] is in the table's units. `latent_state` replaces the model's own rollout.
        `past` is for generation: `latents` may then be only the window's last latent frames, and there are no logits.
        `context` is the prompt's embedding, under Wan's name for it.
        """
        history_states = None
        if latent_state is None:
            latent_state, history_states = self._roll_states(latents, keyboard_action, history)

        transition_logits = None
        history_logits = None
        predictor = self.latent_transition_predictor
        if predictor is not None and latent_state is not None and past is None:
            transition_logits = predictor(latent_state.G_seq_low, self.actions.pool_per_latent_frame(keyboard_action))
            if history is not None and history_states is not None:
                history_logits = predictor(history_states.flatten(0, 1), history.action_binned.flatten(0, 1))

        return {
            "pred_video": self._run_dit(latents, timestep, context, keyboard_action, latent_state, past),
            "transition_logits": transition_logits,
            "history_logits": history_logits,
            "latent_state": latent_state,
        }

    def create_denoiser(
        self, actions: Tensor, latent_state: LatentState | None, key_value_cache: KeyValueCache
    ) -> Denoiser:
        """Bind a window's `actions` [B, num_frames, N] and states. Each call updates `key_value_cache`."""

        def denoise(inputs: DenoiserInput) -> DenoiserOutput:
            history = None  # `latent_state` already includes it
            output = self(inputs.latents, inputs.timestep, inputs.text, actions, latent_state, history, key_value_cache)
            return DenoiserOutput(flow=output["pred_video"])

        return denoise

    def extract_clean_visual_tokens(self, input_latents: Tensor) -> tuple[Tensor, int, int, int]:
        """Return the tokens [B, f*h*w, C] of `input_latents` [B, 48, f, H, W], followed by f, h and w.

        They come from the cache's frozen embedding. The DiT's own is trained, so codes computed from it would drift.
        """
        _, _, latent_frames, height, width = input_latents.shape
        return self.frozen_patch_embedding(input_latents), latent_frames, height // 2, width // 2

    def compute_latent_state(
        self, latents: Tensor, actions: Tensor, history: History | None = None
    ) -> LatentState | None:
        """Return the states that follow from `history`, the first latent frame and `actions` [B, num_frames, N]."""
        return self._roll_states(latents, actions, history).latent_state

    def _roll_states(self, latents: Tensor, actions: Tensor, history: History | None) -> _RolledStates:
        if self.latent_state_rollout is None:
            return _RolledStates()
        first_frame_tokens = self.frozen_patch_embedding(latents[:, :, :1])
        action_binned = self.actions.pool_per_latent_frame(actions)
        if history is None:
            return _RolledStates(LatentState(*self.latent_state_rollout(first_frame_tokens, action_binned)))
        states, projected_states, history_states = self.latent_state_rollout(
            first_frame_tokens, action_binned, *history
        )
        return _RolledStates(LatentState(states, projected_states), history_states)

    def _run_dit(
        self,
        latents: Tensor,
        timestep: Tensor,
        context: Context,
        actions: Tensor,
        latent_state: LatentState | None,
        past: KeyValueCache | None,
    ) -> Tensor:
        states = None if latent_state is None else latent_state.G_seq.to(self.dtype)
        # [B, f, 4N], the four rows that lead to each latent frame
        frame_actions = self.actions.stack_per_latent_frame(actions)
        first_latent_frame = 0 if past is None else frame_actions.shape[1] - latents.shape[2]
        video, time_embedding, conditioning = self.embed_inputs(latents, timestep, context, first_latent_frame, past)
        action_embeddings = self.embed_actions(self.button_embedders, frame_actions[:, first_latent_frame:])
        for block, action_embedding in zip(self.blocks, action_embeddings, strict=True):
            video = block(video, conditioning, action_embedding, states)
        return self.predict_flow(video, time_embedding, latents.shape[3])
