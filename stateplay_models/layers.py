"""The small transformer layers that the tokenizer and the latent-state modules share."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

LEARNED_TOKEN_STD = 0.5


def compute_multihead_attention(q: Tensor, k: Tensor, v: Tensor, heads: int, bias: Tensor | None = None) -> Tensor:
    """Compute multi-head attention of q [B, L, D] over k and v [B, N, D], and return [B, L, D]."""
    q = _split_heads(q, heads)
    k = _split_heads(k, heads)
    v = _split_heads(v, heads)
    output = F.scaled_dot_product_attention(q, k, v, bias)
    return output.transpose(1, 2).flatten(2)


def _split_heads(x: Tensor, heads: int) -> Tensor:
    """Reshape [B, L, D] to [B, heads, L, D / heads]."""
    return x.unflatten(-1, (heads, -1)).transpose(1, 2)


def build_mlp(dim: int, ratio: float) -> nn.Sequential:
    """Return a pre-norm MLP whose hidden width is `ratio` times `dim`."""
    hidden_dim = max(1, round(dim * ratio))
    return nn.Sequential(nn.LayerNorm(dim), nn.Linear(dim, hidden_dim), nn.GELU(), nn.Linear(hidden_dim, dim))


def create_learned_tokens(count: int, dim: int) -> nn.Parameter:
    """Return a randomly initialized parameter [count, dim], for queries or position embeddings."""
    return nn.Parameter(torch.randn(count, dim) * LEARNED_TOKEN_STD)


class TransformerLayer(nn.Module):
    """A pre-norm layer. One attention covers both its own tokens and, optionally, a memory."""

    def __init__(self, dim: int, heads: int, mlp_ratio: float, dropout: float) -> None:
        super().__init__()
        self.heads = heads
        self.norm = nn.LayerNorm(dim)
        self.q = nn.Linear(dim, dim)
        self.kv = nn.Linear(dim, 2 * dim, bias=False)
        self.o = nn.Linear(dim, dim)
        self.mlp = build_mlp(dim, mlp_ratio)
        self.dropout = nn.Dropout(dropout)

    def forward(self, x: Tensor, memory: Tensor | None = None) -> Tensor:
        """Update x [B, L, D]. `memory` [B, N, D] must already be normalized."""
        normalized = self.norm(x)
        context = normalized if memory is None else torch.cat([normalized, memory], 1)
        keys, values = self.kv(context).chunk(2, -1)
        attended = compute_multihead_attention(self.q(normalized), keys, values, self.heads)
        x = x + self.dropout(self.o(attended))
        return x + self.dropout(self.mlp(x))


class Transformer(nn.Module):
    """A stack of `TransformerLayer`s with a final LayerNorm."""

    def __init__(self, layers: int, dim: int, heads: int, mlp_ratio: float, dropout: float) -> None:
        super().__init__()
        self.layers = nn.ModuleList(TransformerLayer(dim, heads, mlp_ratio, dropout) for _ in range(layers))
        self.norm = nn.LayerNorm(dim)

    def forward(self, x: Tensor, memory: Tensor | None = None) -> Tensor:
        for layer in self.layers:
            x = layer(x, memory)
        return self.norm(x)


class GridPositions(nn.Module):
    """Position embeddings: a learned linear map of Fourier features of each token's row and column.

    The features' wavelengths run from 2 to 128 tokens. Without a `grid` (h, w), all tokens are in one row.
    """

    FREQUENCY_COUNT = 16
    OCTAVE_COUNT = 6
    WEIGHT_STD = LEARNED_TOKEN_STD / (2 * FREQUENCY_COUNT) ** 0.5

    def __init__(self, dim: int, grid: tuple[int, int] | None) -> None:
        super().__init__()
        self.column_count = grid[1] if grid else None
        feature_count = 4 * self.FREQUENCY_COUNT  # sine and cosine, of row and of column
        self.weight = nn.Parameter(torch.randn(feature_count, dim) * self.WEIGHT_STD)

    def forward(self, token_count: int) -> Tensor:
        """Return the embeddings [token_count, D] in row-major order."""
        device = self.weight.device
        column_count = self.column_count or token_count
        indices = torch.arange(token_count, device=device)
        coordinates = torch.stack([indices // column_count, indices % column_count], 1)
        frequencies = math.pi / torch.logspace(0, self.OCTAVE_COUNT, self.FREQUENCY_COUNT, base=2, device=device)
        angles = (coordinates[:, :, None] * frequencies).flatten(1)
        features = torch.cat([angles.sin(), angles.cos()], 1)
        return features.to(self.weight.dtype) @ self.weight
