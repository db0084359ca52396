"""Loading a policy: its latent-state modules from a world model's checkpoint, and its head from its own file."""

from pathlib import Path

from stateplay_models.action_heads import HEAD_TYPES
from stateplay_models.errors import UserError
from stateplay_models.patch_embedding import PatchEmbedding
from stateplay_models.policy import PolicyNetwork
from stateplay_models.weight_files import compute_tensor_digest, read_trained_weights
from stateplay_models.world.latent_state import LatentStateRollout
from trainer.data.batches import ACTION_HORIZON
from trainer.weights.metadata import require_metadata
from trainer.weights.parameters import HEAD_PREFIX, PATCH_EMBEDDING_PREFIX, ROLLOUT_PREFIX, extract_module_tensors

HEAD_WIDTH = 256


class Policy(PolicyNetwork):
    """A policy with the latent-state modules of `checkpoint`, and an untrained head of the type `head`."""

    def __init__(self, checkpoint: Path, head: str) -> None:
        metadata = require_metadata(checkpoint)
        config = metadata.latent_state
        saved = read_trained_weights(checkpoint)
        rollout_tensors = extract_module_tensors(saved, ROLLOUT_PREFIX)
        if config is None or not rollout_tensors:
            raise UserError(
                f"{checkpoint} has no latent state for a policy to read. Use a checkpoint of stage2 or joint."
            )

        embedding_tensors = extract_module_tensors(saved, PATCH_EMBEDDING_PREFIX)
        embed = PatchEmbedding(embedding_tensors["weight"], embedding_tensors["bias"])
        rollout = LatentStateRollout(config)
        enabled = {name: tensor for name, tensor in saved.items() if not name.startswith(metadata.disabled_prefixes)}
        rollout.load_state_dict(extract_module_tensors(enabled, ROLLOUT_PREFIX))
        condition_dim = config.num_tokens * config.dim
        action_head = HEAD_TYPES[head](condition_dim, ACTION_HORIZON, config.num_buttons, HEAD_WIDTH)

        super().__init__(embed, rollout, action_head, metadata.spec.game.actions)
        # Saved heads record this digest, so it covers a disabled corrector too.
        self.rollout_digest = compute_tensor_digest(rollout_tensors.items())


def load_policy(path: Path, checkpoint: Path) -> Policy:
    """Return the policy with the trained head at `path`, in eval mode. It must have been trained on `checkpoint`."""
    metadata = require_metadata(path)
    if metadata.head is None:
        raise UserError(f"{path} is not a policy. Use a step-N.safetensors that action_head wrote.")
    policy = Policy(checkpoint, metadata.head)
    if policy.rollout_digest != metadata.rollout_digest:
        raise UserError(f"{path} was trained on another checkpoint's latent state. Run action_head on {checkpoint}.")
    policy.head.load_state_dict(extract_module_tensors(read_trained_weights(path), HEAD_PREFIX))
    return policy.eval()
