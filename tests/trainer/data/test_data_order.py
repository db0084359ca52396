from collections import Counter
from itertools import islice

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from runs import create_test_task

from trainer.data.batches import TokenizerBatch
from trainer.data.order import DataOrder, Draw, create_validation_draws
from trainer.data.prefetch import prefetch_batches
from trainer.data.split import Split

few_examples = settings(derandomize=True, deadline=None, max_examples=60)


@few_examples
@given(st.lists(st.floats(0.01, 100), min_size=2, max_size=20), st.integers(0, 5))
def test_each_epoch_draws_a_clip_in_proportion_to_its_weight(weights, epoch):
    clip_count = len(weights)
    order = DataOrder(list(range(clip_count)), 0, weights)
    draw_counts = Counter(order.get_draw(epoch * clip_count + offset).clip_index for offset in range(clip_count))
    for clip_index, weight in enumerate(weights):
        expected_count = clip_count * weight / sum(weights)
        assert abs(draw_counts[clip_index] - expected_count) <= 1


def test_a_clip_with_a_small_weight_is_still_drawn_at_its_rate():
    order = DataOrder([0, 1, 2], 0, [1, 10, 19])
    assert 80 < sum(order.get_draw(position).clip_index == 0 for position in range(3000)) < 120


@few_examples
@given(st.integers(1, 11), st.integers(1, 4), st.integers(1, 4), st.integers(0, 5))
def test_the_order_depends_on_the_global_position_alone(clip_count, rank_count, batch_size, seed):
    clip_indices = list(range(100, 100 + clip_count))
    streams = [
        DataOrder(clip_indices, seed).iterate_micro_batches(0, batch_size, rank, rank_count)
        for rank in range(rank_count)
    ]
    steps = islice(zip(*streams, strict=True), 3 * clip_count)
    draws = [draw for rank_batches in steps for batch in rank_batches for draw in batch]

    assert draws == [DataOrder(clip_indices, seed).get_draw(position) for position in range(len(draws))]
    for epoch in range(3):
        epoch_draws = draws[epoch * clip_count : (epoch + 1) * clip_count]
        assert sorted(draw.clip_index for draw in epoch_draws) == clip_indices
    assert len({draw.seed for draw in draws}) == len(draws)


@few_examples
@given(st.integers(1, 30), st.integers(1, 30))
def test_each_validation_clip_has_another_clip_as_its_control(clip_count, max_clips):
    pairs = create_validation_draws(Split([99], list(range(clip_count))), max_clips)
    assert len({pair.scored.clip_index for pair in pairs}) == len(pairs) == min(clip_count, max_clips)
    for pair in pairs:
        assert pair.scored.clip_index != pair.control.clip_index
        assert 0 <= pair.scored.level < 1


@pytest.mark.parametrize("mode", ["stage1", "stage2", "baseline", "action_head"])
def test_a_reader_reads_the_cache_that_the_draw_names(world, tmp_path, mode):
    read_batch = create_test_task(world.command(mode, tmp_path)).read
    with pytest.raises(IndexError, match="cache_index is 1"):
        read_batch([Draw(0, 0, 0.5, True, cache_index=1)])


def test_workers_keep_the_order():
    def read_batch(numbers):
        return TokenizerBatch(torch.tensor(numbers))

    batches = prefetch_batches(read_batch, ([number] for number in range(20)), torch.device("cpu"), worker_count=4)
    assert [batch.clips.item() for batch in batches] == list(range(20))
