import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from small_models import ACTIONS

from stateplay_models.action_space import ActionSpace
from stateplay_models.configs import Axis
from stateplay_models.world.explicit_state_model import sample_state

PROPERTY = settings(derandomize=True, deadline=None, max_examples=50)


@PROPERTY
@given(st.integers(1, 26), st.data())
def test_a_tap_reaches_the_step_that_it_causes(steps, data):
    row = data.draw(st.integers(0, 4 * steps))
    buttons = torch.zeros(1, 4 * steps + 1, 2)
    buttons[0, row, 1] = 1
    # Row r leads to frame r+1, which latent frame ceil((r+1)/4) covers. The last row leads out of the clip.
    latent_frame = math.ceil((row + 1) / 4)
    is_inside = latent_frame <= steps
    assert ACTIONS.pool_per_latent_frame(buttons)[0].nonzero().tolist() == (
        [[latent_frame - 1, 1]] if is_inside else []
    )
    assert ACTIONS.stack_per_latent_frame(buttons)[0].nonzero().tolist() == (
        [[latent_frame, row % 4 * 2 + 1]] if is_inside else []
    )


@PROPERTY
@given(st.integers(2, 26), st.booleans())
def test_state_is_taken_at_the_end_of_each_bin(latent_frame_count, last_row_missing):
    rows = 4 * latent_frame_count - 3 - last_row_missing
    sampled = sample_state(torch.arange(rows)[:, None], latent_frame_count, "end")[:, 0]
    assert sampled.tolist() == [math.ceil((i + 1) * rows / latent_frame_count) - 1 for i in range(latent_frame_count)]


@pytest.mark.parametrize(("sampling", "expected"), [("avg", [0.5, 2.5, 4.5]), ("interpolation", [0, 2.5, 5])])
def test_other_state_samplings(sampling, expected):
    assert sample_state(torch.arange(6.0)[:, None], 3, sampling)[:, 0].tolist() == expected


MIXED = ActionSpace(("FIRE",), (Axis("dx", "delta", scale=40.0), Axis("pedal", "level", 0.0, 255.0)))


@PROPERTY
@given(st.lists(st.integers(-40, 40), min_size=4, max_size=4), st.lists(st.integers(0, 255), min_size=4, max_size=4))
def test_a_latent_frame_has_its_deltas_sum_and_its_levels_mean(deltas, levels):
    rows = torch.tensor([[0, 1, 0, 0, 0], [*deltas, 99], [*levels, 0]]).T.float()
    held = MIXED.from_signed(MIXED.to_signed(MIXED.pool_per_latent_frame(rows[None])))[0, 0]
    assert (held * torch.tensor([1, 4, 1])).tolist() == pytest.approx([1, sum(deltas), sum(levels) / 4], abs=1e-3)


def test_deltas_are_companded_and_no_motion_looks_like_the_null_action():
    space = ActionSpace((), MIXED.axes)
    encoded = space.encode(torch.tensor([[dx, 0.0] for dx in (0, 4, 40, 400, -40, -1e9)]))
    assert encoded[:, 0].tolist() == pytest.approx([0, math.log(2, 11), 1, math.log(101, 11), -1, -3])
    assert not space.is_null(encoded).any() and not space.encode(space.rest).any()
    dropped = space.null.expand(1, 9, -1)
    assert space.is_null(space.stack_per_latent_frame(dropped)).flatten().tolist() == [False, True, True]
    assert (
        space.is_null(space.adaptive_pool(dropped[0], 3)).all()
        and space.pool_per_latent_frame(dropped).isfinite().all()
    )
