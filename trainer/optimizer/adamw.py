"""AdamW with gradient clipping, skipping of non-finite steps and stochastic rounding. It never waits for the GPU.

At a learning rate of 5e-5 most updates are below half the spacing of bfloat16 values, and rounding to nearest would
drop them. Weights and second moments are rounded stochastically instead, which is unbiased. The random bits are a hash
of the step, the tensor's name and the element's index, so all replicas use the same ones and a state needs no
generator.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor
from torch.optim.adamw import adamw

from cache.runtime.ranks import Ranks
from stateplay_models.devices import can_compile
from trainer.data.order import derive_seed
from trainer.optimizer.shards import get_local_shard, is_sharded
lazy from trainer.optimizer.adamw_kernel import update_bfloat16_fused

BETA1 = 0.9
BETA2 = 0.999
EPS = 1e-8
CLIP_EPS = 1e-6  # as in torch.nn.utils.clip_grad_norm_
HASH_MULTIPLIER1 = 0x7FEB352D
HASH_MULTIPLIER2 = 0x046CA68B
KERNEL_CONSTANTS = (BETA1, BETA2, EPS, HASH_MULTIPLIER1, HASH_MULTIPLIER2)
HASH_KEY_LIMIT = 2**30  # so that the key plus an element's index fits in int32

# Serialized in a state: the prefixes of its files, and one tensor's name.
EXP_AVG_GROUP = "means"
EXP_AVG_SQ_GROUP = "squares"
UPDATE_COUNT_KEY = "updates"


class OptimizerResult(NamedTuple):
    grad_norm: Tensor  # before clipping
    applied: Tensor  # false if the step was skipped


class _LocalState(NamedTuple):
    """This rank's shards of one parameter's tensors."""

    weight: Tensor
    exp_avg: Tensor
    exp_avg_sq: Tensor


class AdamW:
    def __init__(
        self, parameters: dict[str, Tensor], weight_decay: float, max_grad_norm: float, seed: int, ranks: Ranks
    ) -> None:
        """A `max_grad_norm` of 0 disables clipping. The moments have the dtype and sharding of their parameter."""
        self.parameters = parameters
        self.weight_decay = weight_decay
        self.max_grad_norm = max_grad_norm
        self.seed = seed
        self.ranks = ranks
        self.exp_avg = {name: torch.zeros_like(parameter) for name, parameter in parameters.items()}
        self.exp_avg_sq = {name: torch.zeros_like(parameter) for name, parameter in parameters.items()}
        self.update_count = torch.zeros((), dtype=torch.float64, device=ranks.device)  # without skipped steps
        self._local_states = {
            name: _LocalState(
                get_local_shard(parameter), get_local_shard(self.exp_avg[name]), get_local_shard(self.exp_avg_sq[name])
            )
            for name, parameter in parameters.items()
        }
        self._update_bfloat16: Callable[..., None] = update_bfloat16_reference
        if can_compile(ranks.device):
            self._update_bfloat16 = partial(update_bfloat16_fused, constants=KERNEL_CONSTANTS)

    def get_state_tensors(self) -> dict[str, dict[str, Tensor]]:
        """Return the tensors to save, by group and name."""
        return {EXP_AVG_GROUP: self.exp_avg | {UPDATE_COUNT_KEY: self.update_count}, EXP_AVG_SQ_GROUP: self.exp_avg_sq}

    @torch.no_grad()
    def step(self, step: int, lr: float, loss: Tensor) -> OptimizerResult:
        """Update the parameters, unless `loss` or the gradient norm is not finite. Both must agree on all ranks."""
        gradients = {
            name: get_local_shard(parameter.grad)
            for name, parameter in self.parameters.items()
            if parameter.grad is not None
        }
        grad_norm = self._compute_grad_norm(gradients)
        is_finite = grad_norm.isfinite() & loss.isfinite()
        if self.max_grad_norm:
            clip_scale = (self.max_grad_norm / (grad_norm + CLIP_EPS)).clamp(max=1)
        else:
            clip_scale = torch.ones_like(grad_norm)

        # torch's kernel takes the count from before the step, and ours the count that includes it.
        self._update_float32_parameters(_select_dtype(gradients, torch.float32), lr, clip_scale, is_finite)
        self.update_count += is_finite
        self._update_bfloat16_parameters(_select_dtype(gradients, torch.bfloat16), lr, clip_scale, is_finite, step)
        return OptimizerResult(grad_norm, is_finite)

    def _update_float32_parameters(
        self, gradients: dict[str, Tensor], lr: float, clip_scale: Tensor, is_finite: Tensor
    ) -> None:
        """torch's fused AdamW clips and skips through its arguments for a gradient scaler."""
        if not gradients:
            return
        states = [self._local_states[name] for name in gradients]
        adamw(
            params=[state.weight for state in states],
            grads=list(gradients.values()),
            exp_avgs=[state.exp_avg for state in states],
            exp_avg_sqs=[state.exp_avg_sq for state in states],
            max_exp_avg_sqs=[],
            state_steps=list(self.update_count.float().repeat(len(states)).unbind()),
            fused=True,
            grad_scale=1 / clip_scale,
            found_inf=(~is_finite).float(),
            amsgrad=False,
            maximize=False,
            beta1=BETA1,
            beta2=BETA2,
            lr=lr,
            weight_decay=self.weight_decay,
            eps=EPS,
        )

    def _update_bfloat16_parameters(
        self, gradients: dict[str, Tensor], lr: float, clip_scale: Tensor, is_finite: Tensor, step: int
    ) -> None:
        if not gradients:
            return
        bias_correction1 = 1 - BETA1**self.update_count
        bias_correction2 = 1 - BETA2**self.update_count
        scalars = torch.stack([value.float() for value in (clip_scale, bias_correction1, bias_correction2, is_finite)])
        for name, gradient in gradients.items():
            if not gradient.numel():  # an empty shard
                continue
            weight, exp_avg, exp_avg_sq = self._local_states[name]
            hash_key = derive_seed(self.seed, step, name) % HASH_KEY_LIMIT
            self._update_bfloat16(
                weight, gradient.contiguous(), exp_avg, exp_avg_sq, scalars, lr, self.weight_decay, hash_key
            )

    def _compute_grad_norm(self, gradients: dict[str, Tensor]) -> Tensor:
        """Return the L2 norm of all gradients, including the shards on other ranks."""
        sharded = [gradient for name, gradient in gradients.items() if is_sharded(self.parameters[name])]
        replicated = [gradient for name, gradient in gradients.items() if not is_sharded(self.parameters[name])]
        squared_norm = self._compute_squared_norm(replicated)
        if sharded:
            squared_norm = squared_norm + self.ranks.all_reduce_sum(self._compute_squared_norm(sharded))
        return squared_norm.sqrt()

    def _compute_squared_norm(self, tensors: list[Tensor]) -> Tensor:
        squared_norm = torch.zeros((), device=self.ranks.device)
        for dtype in (torch.float32, torch.bfloat16):  # a list of one dtype takes one fused pass
            same_dtype_tensors = [tensor for tensor in tensors if tensor.dtype == dtype]
            if same_dtype_tensors:
                norms = torch._foreach_norm(same_dtype_tensors, 2, dtype=torch.float32)
                squared_norm += torch.stack(norms).square().sum()
        return squared_norm


def update_bfloat16_reference(
    weight: Tensor,
    gradient: Tensor,
    exp_avg: Tensor,
    exp_avg_sq: Tensor,
    scalars: Tensor,
    lr: float,
    weight_decay: float,
    hash_key: int,
) -> None:
    """Update one bfloat16 tensor and its moments in place. The Triton kernel has the same operations.

    `scalars` holds the gradient's clipping scale, both bias corrections, and 1 to apply the update or 0 to skip it.
    """
    clip_scale, bias_correction1, bias_correction2, is_finite = scalars
    clipped = gradient.float() * clip_scale
    new_exp_avg = BETA1 * exp_avg.float() + (1 - BETA1) * clipped
    new_exp_avg_sq = BETA2 * exp_avg_sq.float() + (1 - BETA2) * clipped * clipped
    update = lr * (new_exp_avg / bias_correction1) / ((new_exp_avg_sq / bias_correction2).sqrt() + EPS)
    new_weight = weight.float() * (1 - lr * weight_decay) - update

    element_indices = torch.arange(weight.numel(), device=weight.device).view_as(weight)
    random_bits = _hash_to_32_bits(element_indices + hash_key)
    rounded_weight = _round_stochastically(new_weight, random_bits & 0xFFFF)
    rounded_exp_avg_sq = _round_stochastically(new_exp_avg_sq, random_bits >> 16)

    is_applied = is_finite > 0
    weight.copy_(torch.where(is_applied, rounded_weight, weight))
    exp_avg.copy_(torch.where(is_applied, new_exp_avg.bfloat16(), exp_avg))
    exp_avg_sq.copy_(torch.where(is_applied, rounded_exp_avg_sq, exp_avg_sq))


def _hash_to_32_bits(values: Tensor) -> Tensor:
    """An xorshift-multiply hash of each element. The int64 elements emulate the kernel's uint32."""
    bits = ((values ^ (values >> 16)) * HASH_MULTIPLIER1) & 0xFFFFFFFF
    bits = ((bits ^ (bits >> 15)) * HASH_MULTIPLIER2) & 0xFFFFFFFF
    return bits ^ (bits >> 16)


def _round_stochastically(values: Tensor, random_bits: Tensor) -> Tensor:
    """Round float32 to bfloat16 by adding 16 random bits to the 16 bits that are then truncated."""
    perturbed_bits = values.view(torch.int32) + random_bits.int()
    truncated_bits = perturbed_bits & ~0xFFFF
    return truncated_bits.view(torch.float32).bfloat16()


def _select_dtype(tensors: dict[str, Tensor], dtype: torch.dtype) -> dict[str, Tensor]:
    return {name: tensor for name, tensor in tensors.items() if tensor.dtype == dtype}
