"""Converting a baseline's state between video frames and the positions at which `--state_sampling` labels a clip.

A label is not at its latent frame's own frame. With `end`, the five labels of a 17-frame clip are rows 3, 6, 10, 13
and 16, so the next window, which starts at frame 16, needs the state of frame 19.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from cache.recordings.alignment import ClipTable
from cache.spec import ClipSpec
from stateplay_models.configs import StateSampling
from stateplay_models.world.explicit_state_model import sample_state
from trainer.weights.metadata import CheckpointMetadata

_RATE_INTERVALS = 3


def compute_label_positions(row_count: int, latent_frames: int, sampling: StateSampling) -> Tensor:
    """Return the frame [f] that each latent frame's label describes. It is fractional where rows are averaged."""
    frames = torch.arange(row_count, dtype=torch.float32)
    return sample_state(frames[:, None], latent_frames, sampling)[:, 0]


def resample_state(state: Tensor, positions: Tensor, frames: Tensor) -> Tensor:
    """Estimate the state [n, S] at `frames` [n] from `state` [f, S] at `positions` [f].

    It is interpolated linearly. Past the last position, it is extrapolated within [-1, 1].
    """
    positions = positions.to(state)
    frames = frames.to(state)
    rates = state.diff(dim=0) / positions.diff()[:, None]
    rates = torch.cat([rates, _estimate_final_rate(rates)[None]])
    previous = (torch.searchsorted(positions, frames, right=True) - 1).clamp(min=0)
    elapsed_frames = frames - positions[previous]
    return (state[previous] + elapsed_frames[:, None] * rates[previous]).clamp(-1, 1)


def _estimate_final_rate(rates: Tensor) -> Tensor:
    """Return the median [S] of the last `rates` [n, S], which continues a timer and ignores a single jump."""
    recent_rates = rates[-_RATE_INTERVALS:]
    if len(recent_rates) == 2:  # a rate of zero breaks the tie, in favour of the smaller change
        recent_rates = F.pad(recent_rates, (0, 0, 0, 1))
    return recent_rates.sort(dim=0).values[len(recent_rates) // 2]


def get_first_state_label(table: ClipTable, metadata: CheckpointMetadata) -> Tensor | None:
    """Return a baseline's first label [S], as training takes it from a clip. A short table repeats its last row."""
    if not metadata.state_sampling or table.state is None:
        return None
    row_count = get_baseline_row_count(table, metadata.spec) or metadata.spec.num_frames
    row_indices = torch.arange(row_count).clamp(max=table.table_rows - 1)
    rows = torch.from_numpy(table.state)[row_indices]
    return sample_state(rows, metadata.spec.latent_frames, metadata.state_sampling)[0]


def get_baseline_row_count(table: ClipTable, spec: ClipSpec) -> int | None:
    """Return the row count of a one-clip table without its last row, which is binned as in training, or else None."""
    return table.table_rows if table.table_rows == spec.num_frames - 1 else None
