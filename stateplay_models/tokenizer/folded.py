"""A fast path for Stage 1: the tokenizer's training pass on latents, without computing the C-wide tokens.

A token is an affine map of one patch's 192 values, so the tokens span a subspace of R = 192 dimensions. Folding an
orthonormal basis of it into the layers that read or write tokens gives them R inputs or outputs instead of C.
`GameTransitionTokenizer.forward` is the reference implementation.
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from stateplay_models.patch_embedding import PatchEmbedding, patchify
from stateplay_models.tokenizer.model import GameTransitionTokenizer, TokenizerOutput

MIN_WIDTH_RATIO = 2  # of token width to patch size


def is_folding_faster(embed: PatchEmbedding) -> bool:
    """Return whether the tokens are wide enough for the folded pass to be the faster one."""
    patch_size = embed.weight[0].numel()
    return embed.width >= MIN_WIDTH_RATIO * patch_size


class _Affine(NamedTuple):
    weight: Tensor
    bias: Tensor

    def __call__(self, x: Tensor) -> Tensor:
        return F.linear(x, self.weight, self.bias)


class _FoldedOutputLayer(NamedTuple):
    """The reconstruction head's output layer, split at the subspace.

    The target has no component outside the subspace, so the whole prediction there is error. Its squared norm is
    a quadratic form of the layer's input x: `x · outside_form(x) + |outside_bias|²`.
    """

    inside: _Affine  # D → R
    outside_form: _Affine  # D → D
    outside_bias: Tensor  # [C]

    def sum_squared_errors(self, features: Tensor, change: Tensor) -> Tensor:
        """Return the squared error over all C channels [N, P], for features [N, P, D] and the target [N, P, R]."""
        inside_error = (self.inside(features).float() - change).square().sum(-1)
        outside_error = (self.outside_form(features).float() * features).sum(-1)
        return inside_error + outside_error + self.outside_bias.square().sum()


class FoldedTokenizer:
    """Computes `tokenizer(embed(latents), f)` and its gradients, except that the tokens are not rounded to float16."""

    def __init__(self, tokenizer: GameTransitionTokenizer, embed: PatchEmbedding) -> None:
        self.tokenizer = tokenizer
        self.token_bias = embed.bias
        basis, patch_to_coordinates = torch.linalg.qr(embed.weight.flatten(1).cpu().double())
        self.basis = basis.to(embed.weight).contiguous()  # [C, R]
        self.patch_to_coordinates = patch_to_coordinates.to(embed.weight).contiguous()  # [R, 192]

    def __call__(self, latents: Tensor) -> TokenizerOutput:
        """Run the training pass on float16 latents [B, 48, f, H, W]."""
        tokenizer = self.tokenizer
        encoder = tokenizer.encoder
        head = tokenizer.reconstruction_head
        batch_size = len(latents)
        token_width = len(self.basis)

        # In float32, because a change is a small difference of large values.
        with torch.autocast(latents.device.type, enabled=False):
            inside_offset, outside_offset = self._split_at_subspace(self.token_bias - tokenizer.token_mean)
            frames = F.linear(patchify(latents).float(), self.patch_to_coordinates, inside_offset)  # [B, f, P, R]
            previous = (frames[:, :-1] / tokenizer.token_scale).flatten(0, 1)
            change = (frames.diff(dim=1) / tokenizer.change_scale).flatten(0, 1)

            encoder_previous = self._fold_input_layer(encoder.previous, outside_offset)
            head_previous = self._fold_input_layer(head.previous, outside_offset)
            encoder_change_weight = encoder.change.weight @ self.basis
            output_layer = self._fold_output_layer(head.out)

        unquantized = encoder.pool_tokens(encoder_previous(previous) + F.linear(change, encoder_change_weight))
        indices, embeddings = tokenizer.quantizer(unquantized.unflatten(0, (batch_size, -1)))
        features = head.compute_features(head_previous(previous), embeddings.flatten(0, 1))
        summed_errors = output_layer.sum_squared_errors(features, change)
        clip_losses = summed_errors.view(batch_size, -1).mean(1) / token_width
        errors = summed_errors.unflatten(0, (batch_size, -1)) / token_width
        return tokenizer.build_output(unquantized, indices, embeddings, clip_losses, errors)

    def _fold_input_layer(self, layer: nn.Linear, outside_offset: Tensor) -> _Affine:
        """Return `layer` as a map of subspace coordinates. The tokens' constant `outside_offset` joins its bias."""
        weight = layer.weight @ self.basis
        bias = layer(outside_offset / self.tokenizer.token_scale)
        return _Affine(weight, bias)

    def _fold_output_layer(self, layer: nn.Linear) -> _FoldedOutputLayer:
        inside_weight, outside_weight = self._split_at_subspace(layer.weight)
        inside_bias, outside_bias = self._split_at_subspace(layer.bias)
        outside_form = _Affine(outside_weight.T @ outside_weight, 2 * outside_bias @ outside_weight)
        return _FoldedOutputLayer(_Affine(inside_weight, inside_bias), outside_form, outside_bias)

    def _split_at_subspace(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """Split [C, ...] into its coordinates in the subspace [R, ...] and the orthogonal remainder [C, ...]."""
        coordinates = self.basis.T @ x
        remainder = x - self.basis @ coordinates
        return coordinates, remainder
