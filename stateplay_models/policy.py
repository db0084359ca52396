"""A policy: an action head that reads a world model's frozen latent state. It does not need the DiT."""

from typing import Protocol

import torch
from torch import Tensor, nn

from stateplay_models.action_heads import ActionHead
from stateplay_models.action_space import ActionSpace
from stateplay_models.configs import FRAMES_PER_LATENT_FRAME
from stateplay_models.patch_embedding import PatchEmbedding
from stateplay_models.world.latent_state import History, LatentStateRollout


class HistorySource(Protocol):
    """The clips before each clip of a batch, as latents."""

    def to_model_input(self, embed: PatchEmbedding) -> History: ...


class PolicyNetwork(nn.Module):
    """Only `head` is trained."""

    def __init__(
        self, embed: PatchEmbedding, rollout: LatentStateRollout, head: ActionHead, actions: ActionSpace
    ) -> None:
        super().__init__()
        self.embed = embed
        self.rollout = rollout.requires_grad_(False).eval()
        self.head = head
        self.actions = actions

    @torch.no_grad()
    def compute_conditions(
        self, latents: Tensor, action_binned: Tensor, history: HistorySource | None = None
    ) -> Tensor:
        """Return the head's condition for every step, [B, f-1, M*C_s].

        That of step i is the latent state G_i. It depends on the first frame and the actions before A_i, never on A_i.
        """
        history_inputs = history.to_model_input(self.embed) if history else ()
        first_frame_tokens = self.embed(latents[:, :, :1])
        self.rollout.eval()  # `train()` on this module would have enabled its dropout
        states, *_ = self.rollout(first_frame_tokens, action_binned, *history_inputs)
        return states[:, :-1].flatten(2)

    @torch.no_grad()
    def choose_actions(self, state: Tensor, step_count: int, steps_left: int, generator: torch.Generator) -> Tensor:
        """Choose the actions of `step_count` latent frames from the state G [M, C_s], as rows [4 * step_count, N].

        Each step samples a chunk of actions and takes the first. The clip ends in `steps_left` steps, and any later
        part of a chunk is masked, as in training.
        """
        state = state[None].cpu()
        actions = []
        for step in range(step_count):
            is_inside_clip = torch.arange(self.head.horizon) < steps_left - step
            chunk = self.head.sample(state.flatten(1), generator, is_inside_clip[None, :, None])
            action = self.actions.from_signed(chunk[:, 0])
            actions.append(action)
            state = self.rollout.transition(state, self.actions.encode(action))
        return torch.cat(actions).repeat_interleave(FRAMES_PER_LATENT_FRAME, 0)
