"""Where clips start in a recording's scenes.

Clips lie on a grid that starts at each cut. A gap in a log or an action offset removes clips from that grid, but does
not move it, so the other clips keep their frames and are never encoded again.
"""

from bisect import bisect_left
from collections import Counter
from collections.abc import Sequence


def choose_clip_starts(
    scene: range, grid_starts: Sequence[int], cached_starts: Sequence[int], num_frames: int, stride: int
) -> list[int]:
    """Return the start frames of the clips in `scene`.

    `grid_starts` are the recording's starts without any gap or offset. `cached_starts` are those of an earlier build
    whose grid may differ. Both ascend.
    """
    valid_starts = range(scene.start, scene.stop - num_frames + 1)
    if not valid_starts:
        return []
    grid_phases = _count_phases(grid_starts, valid_starts, stride)
    cached_phases = _count_phases(cached_starts, valid_starts, stride)
    phases = grid_phases
    if cached_phases and not cached_phases.keys() & grid_phases.keys():
        phases = cached_phases
    phase = phases.most_common(1)[0][0] if phases else 0
    starts = list(valid_starts[phase::stride])

    # Where the grid costs the scene a clip, one is added at the end that has more unused frames.
    if len(starts) < len(valid_starts[::stride]):
        unused_tail_frames = valid_starts[-1] - starts[-1]
        starts.append(valid_starts[0] if phase >= unused_tail_frames else valid_starts[-1])
    return sorted(starts)


def _count_phases(starts: Sequence[int], valid_starts: range, stride: int) -> Counter[int]:
    """Count the `starts` among `valid_starts` by their distance from the first valid one, modulo `stride`."""
    first_index = bisect_left(starts, valid_starts.start)
    end_index = bisect_left(starts, valid_starts.stop)
    return Counter((start - valid_starts.start) % stride for start in starts[first_index:end_index])
