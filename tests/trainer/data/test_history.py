"""--state_history_clips: which clips the state is rolled through, and that training and generation roll it alike."""

from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from recordings import write_recordings
from runs import (
    CONSTANT,
    World,
    assert_identical,
    build_cache,
    create_test_job,
    create_test_task,
    expect_failure,
    load_weights,
)
from small_models import CONFIG, CPU, build_world_model, randomize_zero_parameters

from cache import open_cache
from stateplay_models import open_backbone
from stateplay_models.world.latent_state import History, LatentStateRollout
from trainer.data.neighbours import Neighbours
from trainer.data.order import Draw
from trainer.inference.rollout import Rollout, Start
from trainer.inference.settings import SamplerSettings
from trainer.inference.starts import CachedStarts
from trainer.speed.cuda_graph import capture_training_pass
from trainer.weights.metadata import require_metadata

HISTORY_CONFIG = replace(CONFIG, carries_state=True)


@settings(derandomize=True, deadline=None, max_examples=200)
@given(st.lists(st.integers(17, 120), min_size=1, max_size=3), st.integers(1, 40), st.integers(1, 5), st.data())
def test_history_stays_in_its_scene_and_split_and_loses_no_cached_row(scene_lengths, stride, max_clips, data):
    rows_per_clip = 16
    scene_starts = np.cumsum([0, *scene_lengths])
    records = [
        SimpleNamespace(scene=scene, start_frame=start_frame)
        for scene in range(len(scene_lengths))
        for start_frame in range(scene_starts[scene], scene_starts[scene + 1] - rows_per_clip, stride)
    ]
    split_indices = range(data.draw(st.integers(0, len(records) - 1)), len(records))
    neighbours = Neighbours(records, split_indices, rows_per_clip + 1, stride)
    for clip_index in split_indices:
        record = records[clip_index]
        scene_indices = [index for index in split_indices if records[index].scene == record.scene]
        history = neighbours.find_earlier_clips(clip_index, max_clips)
        assert all(earlier.clip_index in scene_indices for earlier in history)

        start_frames = [records[earlier.clip_index].start_frame for earlier in history] + [record.start_frame]
        offsets = np.diff(start_frames)
        row_counts = [earlier.row_count for earlier in history]
        assert all(offsets > 0)
        assert row_counts == offsets.clip(max=rows_per_clip).tolist()
        if stride <= rows_per_clip:
            assert sum(row_counts) == record.start_frame - start_frames[0]
        if len(history) != max_clips:
            assert start_frames[0] == min(records[index].start_frame for index in scene_indices)

        later_frames = [
            records[later.clip_index].start_frame + row
            for later in neighbours.iterate_later_clips(clip_index)
            for row in range(later.first_new_row, rows_per_clip)
        ]
        assert later_frames == list(range(record.start_frame, record.start_frame + len(later_frames)))
        assert later_frames[-1] < scene_starts[record.scene + 1]


def test_the_batched_history_equals_a_reference_loop():
    rollout = LatentStateRollout(HISTORY_CONFIG)
    tokens = torch.randn(3, 4, 6, 96)
    actions = torch.rand(3, 4, 5, 3)
    step_counts = torch.tensor([[4, 4, 2], [0, 1, 4], [0, 0, 0]])
    step_mask = (torch.arange(4) < step_counts[..., None]).float()
    history = History(tokens[:, :3], actions[:, :3], step_mask)
    for batch_index, actual_states in enumerate(rollout(tokens[:, 3], actions[:, 3], *history)[0]):
        state = None
        for clip_index, step_count in enumerate([*step_counts[batch_index].tolist(), 4]):
            if step_count == 0:
                continue
            initial_state = rollout.initializer(tokens[batch_index, clip_index][None])
            state = initial_state if state is None else rollout.corrector(state, initial_state)
            for step in range(step_count):
                state = rollout.transition(state, actions[batch_index, clip_index, step][None])
        torch.testing.assert_close(actual_states[-1], state[0], atol=1e-5, rtol=0)
    assert capture_training_pass(rollout, tokens[:, 3], actions[:, 3], *history, capture=lambda run, _: run)


@pytest.mark.parametrize("chunk_frames", [0, 1])
def test_generation_carries_the_state_as_training_rolls_it_through_the_generated_frames(wan_directory, chunk_frames):
    model = randomize_zero_parameters(build_world_model(wan_directory, HISTORY_CONFIG))
    model.chunk_frames = chunk_frames
    actions = torch.randint(2, (1, 49, 3)).float()
    first_latent = torch.randn(48, 1, 4, 6).clamp(-2, 2)
    generation_states = []
    model.register_forward_pre_hook(lambda _, inputs: generation_states.append(inputs[4].G_seq_low))
    encoder = open_backbone("tiny").load_encoder(CPU)
    decoder = open_backbone("tiny").load_decoder(CPU)
    rollout = Rollout(model, [Start(first_latent)], 5, SamplerSettings(num_inference_steps=1), encoder, decoder)
    latents = torch.cat(
        [first_latent[None], *(chunk.latents for chunk in rollout.generate_chunks(actions[:, :48]))], 2
    ).clamp(-2, 2)
    window_stride = 2 if chunk_frames else 4
    starts = range(0, 8, window_stride)
    history = History(
        torch.stack([model.frozen_patch_embedding(latents[:, :, frame : frame + 1]) for frame in starts], 1),
        torch.stack(
            [model.actions.pool_per_latent_frame(actions[:, 4 * frame : 4 * frame + 17]) for frame in starts], 1
        ),
        (torch.arange(4) < window_stride).float().expand(1, len(starts), -1),
    )
    expected = model.compute_latent_state(latents[:, :, 8:], actions[:, 32:], history).G_seq_low
    without_history = model.compute_latent_state(latents[:, :, 8:], actions[:, 32:], None).G_seq_low
    torch.testing.assert_close(generation_states[-1], expected, atol=1e-5, rtol=0)
    assert (expected - without_history).abs().max() > 0.1


@pytest.fixture(scope="module")
def two_scenes(tmp_path_factory):
    """One recording with an axis, whose second episode starts at frame 45, and whose end is the validation split."""
    directory = tmp_path_factory.mktemp("two_scenes")
    table = write_recordings(directory / "x", 1, 130, (32, 64)) / "recording-000.csv"
    pd.read_csv(table).assign(episode_index=np.arange(130) // 45 > 0, dx=np.arange(130)).to_csv(table, index=False)
    world = World(
        build_cache(directory / "x", directory / "cache", "tiny", stride=6, val_fraction=0.2, axes="dx:delta")
    )
    world.tokenizer = world.train("stage1", directory / "stage1") / "transition_tokenizer.pt"
    return world


def test_a_runs_history_stops_at_scene_boundaries_and_at_the_split(two_scenes, tmp_path):
    command = two_scenes.command("stage2", tmp_path, state_history_clips=3)
    data = create_test_job(command).data
    start_frames = [record.start_frame for record in open_cache(two_scenes.cache).records]

    def get_history_start_frames(start_frame):
        draw = Draw(start_frames.index(start_frame), 0, 0.5, True)
        return [start_frames[earlier.clip_index] for earlier in data.find_earlier_clips(draw)]

    validation_start = start_frames[data.split.validation[0]]
    expected = {
        0: [],
        6: [0],
        24: [6, 12, 18],
        45: [],
        51: [45],
        validation_start: [],
        validation_start + 6: [validation_start],
    }
    assert {start_frame: get_history_start_frames(start_frame) for start_frame in expected} == expected

    checkpoint = two_scenes.train("stage2", tmp_path, state_history_clips=3) / "step-3.safetensors"
    sampled = CachedStarts(data.clips, require_metadata(checkpoint)).read_start(
        start_frames.index(validation_start + 6)
    )
    assert sampled.history.step_mask[0, :, 0].tolist() == [0, 0, 1]
    history = create_test_task(command).read([Draw(start_frames.index(51), 0, 0.5, True)]).history
    assert history.step_mask.tolist() == [[[0, 0], [0, 0], [1, 1]]]
    assert history.loss_mask[0, 2].tolist() == [1, 0]
    motion = 4 * data.spec.game.actions.from_signed(history.action_binned[0, 2, :2])[:, 3]
    assert motion.tolist() == pytest.approx([45 + 46 + 47 + 48, 49 + 50], rel=1e-4)


def test_the_transition_loss_covers_the_history_and_its_gradients_reach_back(two_scenes, tmp_path):
    task = create_test_task(two_scenes.command("stage2", tmp_path, state_history_clips=2))
    batch = task.read([Draw(3, 0, 0.5, True)])
    batch.history.action_binned.requires_grad_()
    loss = task.objective(batch)["transition_loss"]
    masked_losses = task.objective(
        replace(batch, history=replace(batch.history, loss_mask=0 * batch.history.loss_mask))
    )
    assert loss != masked_losses["transition_loss"]
    assert masked_losses["transition_loss"].item() == pytest.approx(
        task.objective.evaluate(batch, batch)["transition_loss"].item()
    )
    assert torch.autograd.grad(masked_losses["transition_loss"], batch.history.action_binned)[0][0, 0].any()


def test_a_run_with_history_and_chunks_resumes_exactly(two_scenes, tmp_path, capsys):
    flags = {"state_history_clips": 2, "chunk_frames": 1, "action_dropout_prob": 0.3, **CONSTANT}
    uninterrupted = two_scenes.train("stage2", tmp_path / "uninterrupted", max_train_steps=4, **flags)
    for steps in (2, 4):
        resumed = two_scenes.train("stage2", tmp_path / "resumed", max_train_steps=steps, **flags)
    assert_identical(load_weights(resumed, 4), load_weights(uninterrupted, 4))
    assert "--state_history_clips was 2" in expect_failure(
        capsys, two_scenes.train, "stage2", resumed, **flags | {"state_history_clips": 1}
    )
    assert "would do nothing" in expect_failure(
        capsys, two_scenes.train, "stage2", resumed, use_latent_state="false", **flags
    )
