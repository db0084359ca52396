"""Long videos, causal models and the Python API."""

import re
from collections import deque
from dataclasses import replace
from itertools import product
from pathlib import Path

import av
import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image
from recordings import BUTTONS, draw_random_buttons, make_numbered_frame, write_recordings, write_table
from runs import World, build_cache, create_test_task, expect_failure, read_log_lines, run_sample
from small_models import CONFIG, CPU, build_world_model, create_model_inputs, randomize_zero_parameters

from stateplay_models import open_backbone
from stateplay_models.dit import block, norms
from stateplay_models.dit.chunks import KeyValueCache
from stateplay_models.errors import UserError
from stateplay_models.layers import compute_multihead_attention
from trainer import Episode, WorldModel
from trainer.data.order import Draw
from trainer.inference.rollout import Rollout, Start
from trainer.inference.settings import SamplerSettings
from trainer.speed.compile import CompiledBlocks
from trainer.weights.metadata import require_metadata

FRAME = make_numbered_frame(5, size=(32, 64))


def iterate_leaves(value):
    """Yield the tensors and modules that `value` refers to, through containers and attributes."""
    if isinstance(value, torch.Tensor | torch.nn.Module):
        yield value
    elif isinstance(value, dict):
        yield from iterate_leaves(list(value.items()))
    elif isinstance(value, list | tuple | deque):
        for item in value:
            yield from iterate_leaves(item)
    elif hasattr(value, "__dict__"):
        yield from iterate_leaves(vars(value))


def list_tensors(value):
    return [leaf for leaf in iterate_leaves(value) if isinstance(leaf, torch.Tensor)]


def list_modules(value):
    return [leaf for leaf in iterate_leaves(value) if isinstance(leaf, torch.nn.Module)]


def use_masked_attention(monkeypatch, chunk_frames, tokens):
    """Install the reference: one attention over all tokens, in which later chunks are masked."""

    def attend_with_mask(q, k, v, heads, sizes):
        chunk = (torch.arange(k.shape[1]) // tokens + chunk_frames - 1) // chunk_frames
        return compute_multihead_attention(q, k, v, heads, chunk[:, None] >= chunk)

    monkeypatch.setattr(block, "attend_by_chunk", attend_with_mask)


@pytest.mark.parametrize("chunk_frames", [1, 2, 3])
def test_chunks_equal_masked_attention_with_its_gradients(wan_directory, monkeypatch, chunk_frames):
    model, (latents, _, context, buttons) = (
        randomize_zero_parameters(build_world_model(wan_directory)),
        create_model_inputs(2, 6),
    )
    model.chunk_frames, timestep = chunk_frames, torch.rand(2, 6) * 1000

    def compute_flow_and_gradients():
        flow = model(latents, timestep, context, buttons)["pred_video"]
        return flow, *torch.autograd.grad(flow.square().mean(), list(model.blocks.parameters()))

    actual = compute_flow_and_gradients()
    use_masked_attention(monkeypatch, chunk_frames, 6)
    torch.testing.assert_close(actual, compute_flow_and_gradients(), atol=1e-5, rtol=1e-4)
    model.chunk_frames = 0
    assert (compute_flow_and_gradients()[0] - actual[0]).abs().max() > 1e-3


@pytest.mark.parametrize("chunk_frames", [1, 2])
def test_cached_generation_equals_the_full_masked_pass_over_several_windows(wan_directory, monkeypatch, chunk_frames):
    model = randomize_zero_parameters(build_world_model(wan_directory, replace(CONFIG, carries_state=True)))
    encoder = open_backbone("tiny").load_encoder(CPU)
    decoder = open_backbone("tiny").load_decoder(CPU)
    model.chunk_frames, actions = chunk_frames, torch.randint(2, (2, 56, 3)).float()
    starts = [Start(torch.randn(48, 1, 4, 6), torch.randn(5, 32), torch.randn(1, 32), seed) for seed in range(2)]

    def generate():
        rollout = Rollout(
            model, starts, 7, SamplerSettings(num_inference_steps=2, action_cfg_scale=2), encoder, decoder
        )
        return rollout.generate_video(actions).latents[:, :, 1:]

    actual = generate()
    forward = type(model).forward
    previous_inputs = {}

    def forward_without_cache(self, latents, timestep, text, rows, state, history, cache):
        """Run the whole window again, with the inputs that its earlier latent frames last had."""
        first_index = len(rows[0]) // 4 + 1 - latents.shape[2]
        if first_index:
            previous_latents, previous_timestep = previous_inputs[cache]
            latents = torch.cat([previous_latents[:, :, :first_index], latents], 2)
            timestep = torch.cat([previous_timestep[:, :first_index], timestep], 1)
        previous_inputs[cache] = latents, timestep
        assert not timestep[:, 0].any()
        assert timestep[:, 1:-chunk_frames].eq(100).all()
        flow = forward(self, latents, timestep, text.context, rows, state)["pred_video"]
        return {"pred_video": flow[:, :, first_index:]}

    use_masked_attention(monkeypatch, chunk_frames, 6)
    monkeypatch.setattr(type(model), "forward", forward_without_cache)
    torch.testing.assert_close(actual, generate(), atol=2e-4, rtol=0)
    assert actual.shape[2] == 14


@pytest.mark.parametrize("name", ["tiny", "wan", "wan in tiles"])
def test_streamed_decoding_equals_decoding_at_once(wan_directory, monkeypatch, name):
    decoder = open_backbone("tiny" if name == "tiny" else str(wan_directory)).load_decoder(CPU)
    latents = torch.randn(48, 5, 2, 2)
    if name == "wan in tiles":
        monkeypatch.setattr(decoder, "_needs_tiles", lambda *_: True)
    first, second = decoder.open_stream(), decoder.open_stream()
    pieces = [(first(piece), second(-piece))[0] for piece in latents.split([1, 2, 1, 1], 1)]
    assert [len(piece) for piece in pieces] == [1, 8, 4, 4]
    assert (torch.cat(pieces).int() - decoder.decode(latents)).abs().max() <= 1


@pytest.fixture(scope="module")
def long_world(wan_directory, tmp_path_factory):
    """Recordings of several clips, and a checkpoint of each kind."""
    directory = tmp_path_factory.mktemp("long")
    recordings = write_recordings(directory / "x", 4, 65, (32, 64))
    world = World(build_cache(recordings, directory / "cache", wan_directory, num_frames=17, stride=12))
    world.recordings, world.tokenizer = (
        recordings,
        world.train("stage1", directory / "stage1") / "transition_tokenizer.pt",
    )
    world.models = {"whole clip": world.train("stage2", directory / "whole clip") / "step-3.safetensors"}
    for name, mode, flags in [
        ("causal", "stage2", {"chunk_frames": 1, "lora_rank": 2, "resume_from_ckpt": world.models["whole clip"]}),
        ("uneven chunks", "joint", {"chunk_frames": 3, "state_history_clips": 2, "preview_steps": 3}),
        ("baseline", "baseline", {}),
    ]:
        world.models[name] = world.train(mode, directory / name, **flags) / "step-3.safetensors"
    return world


@pytest.mark.parametrize(("kind", "step"), [("whole clip", 16), ("causal", 4), ("uneven chunks", 12), ("baseline", 16)])
def test_stepping_equals_generate_and_no_later_action_changes_an_earlier_chunk(long_world, kind, step):
    world = WorldModel.load(str(long_world.models[kind]), num_inference_steps=2)
    state = {"clock": 3, "health": 90} if kind == "baseline" else None
    actions = draw_random_buttons(48 // step, 0).repeat(step, 0)
    video = world.generate(FRAME, actions, seed=3, state=state)
    assert video.shape == (49, 32, 64, 3) and video.dtype == np.uint8 and world.frames_per_step == step
    episode = world.start(FRAME, seed=3, state=state)
    stepped = [episode.step(dict(zip(BUTTONS, row, strict=True))) for row in actions[::step]]
    assert np.array_equal(np.concatenate([episode.first_frame[None], *stepped]), video)
    actions[-step:] ^= 1
    changed = world.generate(FRAME, actions[:-1], seed=3, state=state)
    assert np.array_equal(changed[: 49 - step], video[: 49 - step]) and not np.array_equal(changed, video[:-1])


def test_a_long_episode_holds_no_more_than_a_short_one(long_world, monkeypatch):
    episode = WorldModel.load(long_world.models["causal"], num_inference_steps=1).start(FRAME)
    cached_token_counts = []
    extend_cache = KeyValueCache.extend

    def record_cached_tokens(cache, owner, first_token, *tensors):
        cached_token_counts.append(first_token)
        return extend_cache(cache, owner, first_token, *tensors)

    monkeypatch.setattr(KeyValueCache, "extend", record_cached_tokens)
    element_counts = []
    for _ in range(30):
        episode.step([0, 1, 0])
        element_counts.append(sum(tensor.numel() for tensor in list_tensors(episode._rollout.state)))
    assert max(element_counts[10:]) == max(element_counts[:10]) > 0
    assert max(cached_token_counts) == 3 * 2  # the tokens before the last latent frame of context


@pytest.mark.parametrize("kind", ["whole clip", "causal", "uneven chunks", "baseline"])
def test_a_copy_continues_exactly_as_the_original_and_shares_the_weights(long_world, kind):
    world = WorldModel.load(long_world.models[kind], num_inference_steps=2, cfg_scale=2, prompt="A duel.")
    state = {"clock": 3, "health": 90} if kind == "baseline" else None
    actions = draw_random_buttons(7, 0)
    expected = world.generate(FRAME, actions.repeat(world.frames_per_step, 0), seed=3, state=state)
    episode = world.start(FRAME, seed=3, state=state)
    for action in actions[:3]:  # a causal model is then in the middle of a window
        episode.step(action)

    duplicate = Episode(episode._rollout.copy())
    diverging = Episode(episode._rollout.copy())
    assert duplicate._rollout.config is episode._rollout.config
    assert list_modules(duplicate._rollout.state) == list_modules(episode._rollout.state)
    for step, action in enumerate(actions[3:], 3):
        expected_frames = expected[1 + step * world.frames_per_step :][: world.frames_per_step]
        assert not np.array_equal(diverging.step(1 - action), expected_frames)
        assert np.array_equal(duplicate.step(action), expected_frames)
        assert np.array_equal(episode.step(action), expected_frames)


def test_any_of_the_api_calls_may_be_made_in_inference_mode(long_world, monkeypatch, capsys):
    compiled_blocks = []
    model_modes = set()

    def compile_on_cpu(blocks, device):
        compiled_blocks.append(CompiledBlocks(blocks, "eager"))
        blocks[0].register_forward_pre_hook(
            lambda *_: model_modes.add((torch.is_inference_mode_enabled(), torch.is_grad_enabled()))
        )

    monkeypatch.setattr("trainer.inference.world_model.compile_blocks", compile_on_cpu)
    monkeypatch.setattr("trainer.speed.compile.fused_norms", norms)  # the interpreted kernels take too long
    monkeypatch.setattr(torch, "compile", lambda function, **_: function)
    videos = []
    for in_load in (False, True):
        with torch.inference_mode(in_load):
            world = WorldModel.load(long_world.models["causal"], num_inference_steps=1)
        assert not any(parameter.is_inference() for parameter in world.network.parameters())
        for in_generate in (False, True):
            with torch.inference_mode(in_generate):
                videos.append(world.generate(FRAME, torch.ones(8, 3)))
        for in_start, *in_steps in product((False, True), repeat=3):
            with torch.inference_mode(in_start):
                episode = world.start(torch.from_numpy(FRAME).clone())
            frames = [episode.first_frame[None]]
            for in_step in in_steps:
                with torch.inference_mode(in_step):
                    frames.append(episode.step(torch.ones(3)))
            assert not any(tensor.is_inference() for tensor in list_tensors(episode._rollout.state))
            videos.append(np.concatenate(frames))
    assert all(np.array_equal(video, videos[0]) for video in videos)
    assert model_modes == {(False, False)}
    assert len(compiled_blocks) == 2
    assert "uncompiled" not in capsys.readouterr().err


def test_a_dataframe_is_read_by_its_names_and_drawing_on_frames_changes_no_later_one(long_world):
    world, actions = (
        WorldModel.load(long_world.models["causal"], num_inference_steps=1),
        draw_random_buttons(8, 0).repeat(4, 0),
    )
    table, video = pd.DataFrame(actions, columns=BUTTONS).iloc[:, ::-1], world.generate(FRAME, actions)
    assert np.array_equal(world.generate(FRAME, table), video)
    episode = world.start(FRAME)
    for row in range(0, 32, 4):
        frames = episode.step(table.iloc[row])
        assert np.array_equal(frames, video[1 + row : 5 + row])
        frames[:] = 255


def test_the_decoder_leaves_room_for_the_key_value_caches(long_world):
    episode = WorldModel.load(long_world.models["causal"], num_inference_steps=1).start(FRAME)
    cache_bytes = []
    for _ in range(8):
        episode.step([0, 1, 0])
        caches = episode._rollout.state.window.key_value_caches
        cache_bytes.append(sum(tensor.nbytes for tensor in list_tensors(caches)))
    assert max(cache_bytes) == episode._rollout.estimate_key_value_cache_bytes()


def test_the_api_names_what_is_wrong(long_world):
    world = WorldModel.load(long_world.models["causal"], num_inference_steps=1)
    for call, cause in [
        (lambda: world.start(FRAME / 255), "uint8 RGB"),
        (lambda: world.start(FRAME).step({"FLY": 1}), "no action 'FLY'"),
        (lambda: world.start(FRAME).step({"JUMP": 0.5}), "JUMP is 0.5"),
        (lambda: world.start(FRAME).step({"JUMP": [1, 1]}), "JUMP must be one number"),
        (lambda: world.generate(FRAME, pd.DataFrame(np.zeros((8, 3)))), "lack LEFT"),
        (lambda: world.start(FRAME).step(np.zeros((3, 3))), "or 4, not 3"),
        (lambda: world.generate(FRAME, np.zeros((8, 2))), "LEFT, RIGHT, JUMP"),
        (lambda: world.generate(FRAME, np.zeros((8, 3)), state={"clock": 1}), "Only a baseline"),
        (lambda: WorldModel.load(long_world.models["baseline"]).start(FRAME), "clock, health"),
        (lambda: WorldModel.load(long_world.models["whole clip"], steps=3), "no option steps"),
        (lambda: WorldModel.load(long_world.models["whole clip"], solver="ddim"), "not one of"),
    ]:
        with pytest.raises(UserError, match=re.escape(cause)):
            call()
    assert len(world.generate(FRAME, np.zeros((0, 3)))) == 1


def test_the_api_raises_user_error_for_every_invalid_argument(long_world, tmp_path):
    world = WorldModel.load(long_world.models["baseline"], num_inference_steps=1)
    table = long_world.recordings / "recording-000.csv"
    valid_arguments = {"first_frame": FRAME, "actions": np.zeros((4, 3)), "state": {"clock": 1, "health": 9}}
    for overrides, expected in [
        ({"actions": tmp_path / "missing.csv"}, "missing.csv cannot be read"),
        ({"actions": tmp_path / "missing.parquet"}, "missing.parquet cannot be read"),
        ({"actions": tmp_path}, "cannot be read"),
        ({"actions": {"LEFT": [0, 1], "RIGHT": [0], "JUMP": [1, 1]}}, "LEFT [2], RIGHT [1], JUMP [2]"),
        ({"actions": {"LEFT": [0, [1]], "RIGHT": [0, 0], "JUMP": [1, 1]}}, "LEFT must be numbers"),
        ({"actions": None}, "Actions must be [T, 3]"),
        ({"actions_fps": 60}, "only to a table's path"),
        *(({"actions": table, "actions_fps": rate}, "actions_fps") for rate in (-20, 0, np.nan, np.inf, "fast")),
        *(({"seed": seed}, "seed must be an integer") for seed in (None, 1.5, "1", -1, 2**64)),
        *(({"first_frame": frame}, "uint8 RGB") for frame in (None, [[1], [1, 2]], torch.zeros(8, 8, 3).bfloat16())),
        ({"first_frame": tmp_path / "missing.png"}, "missing.png"),
        *(({"state": state}, "clock, health") for state in (5, ["clock", "health"], {"clock": "x", "health": 1})),
        ({"state": {"clock": [1, 2], "health": [1, 2]}}, "one finite number"),
    ]:
        with pytest.raises(UserError, match=re.escape(expected)):
            world.generate(**valid_arguments | overrides)
    for checkpoint in (None, tmp_path / "missing.safetensors", tmp_path):
        with pytest.raises(UserError):
            WorldModel.load(checkpoint)
    with pytest.raises(OSError, match="missing"):
        world.generate(FRAME, tmp_path / "missing.csv")
    assert len(world.generate(**valid_arguments, seed=np.int64(3))) == 5


def count_frames(path):
    with av.open(path) as video:
        return sum(1 for _ in video.decode())


@pytest.mark.parametrize("kind", ["whole clip", "causal", "baseline"])
def test_sample_renders_a_whole_table_or_a_clips_recording(long_world, kind, tmp_path, capsys):
    flags = {"checkpoint": long_world.models[kind], "num_inference_steps": 1, "clip": 0}
    run_sample(**flags, actions=long_world.recordings / "recording-000.csv", output=tmp_path / "table.mp4")
    run_sample(**flags, frames=65, output=tmp_path / "recording.mp4")
    assert count_frames(tmp_path / "table.mp4") == 65
    assert (tmp_path / "table.mp4").read_bytes() == (tmp_path / "recording.mp4").read_bytes()
    if kind == "baseline":
        assert pd.read_csv(tmp_path / "table.state.csv").frame.tolist() == list(range(0, 65, 4))
    for rows, frames in ((3, 4), (16, 17), (22, 23)):
        run_sample(
            **flags, actions=write_table(tmp_path / "x.csv", draw_random_buttons(rows, 0)), output=tmp_path / "x.mp4"
        )
        assert count_frames(tmp_path / "x.mp4") == frames
    assert "has 65 consecutive frames" in expect_failure(
        capsys, run_sample, **flags, frames=66, output=tmp_path / "x.mp4"
    )
    assert "for 23 frames" in expect_failure(
        capsys, run_sample, **flags, actions=tmp_path / "x.csv", frames=24, output=tmp_path / "x.mp4"
    )


def test_a_policy_plays_for_any_length_and_its_table_replays(long_world, tmp_path):
    head = (
        long_world.train("action_head", tmp_path / "head", checkpoint=long_world.models["uneven chunks"])
        / "step-3.safetensors"
    )
    flags = {"checkpoint": long_world.models["uneven chunks"], "num_inference_steps": 1, "clip": 3}
    run_sample(**flags, policy=head, frames=41, output=tmp_path / "played.mp4")
    run_sample(**flags, actions=tmp_path / "played.actions.csv", output=tmp_path / "replayed.mp4")
    assert count_frames(tmp_path / "played.mp4") == 41
    assert (tmp_path / "played.mp4").read_bytes() == (tmp_path / "replayed.mp4").read_bytes()


def test_each_chunk_has_its_own_noise_level_and_weight(long_world, tmp_path):
    read = create_test_task(long_world.command("stage2", tmp_path, chunk_frames=2)).read
    batch = read([Draw(0, seed, 0.3, False) for seed in range(8)])
    first, second = batch.sigma[:, 1], batch.sigma[:, 3]
    assert batch.sigma.tolist() == [[0, a, a, b, b] for a, b in zip(first.tolist(), second.tolist(), strict=True)]
    assert len(set(second.tolist())) == len(set(batch.loss_weight[:, 3].tolist())) == 8


def test_a_warm_start_stays_causal_and_invalid_chunk_sizes_are_rejected(long_world, tmp_path, capsys):
    run = long_world.train("stage2", tmp_path / "on", resume_from_ckpt=long_world.models["causal"])
    assert require_metadata(run / "step-3.safetensors").chunk_frames == 1 and np.isfinite(
        read_log_lines(run)[-1]["val_video_loss"]
    )
    assert "only 4 after the first" in expect_failure(
        capsys, long_world.train, "stage2", tmp_path / "a", chunk_frames=5
    )
    assert "later actions" in expect_failure(
        capsys, long_world.train, "stage2", tmp_path / "b", chunk_frames=1, latent_state_bidirectional=True
    )
    assert "would do nothing" in expect_failure(capsys, long_world.train, "baseline", tmp_path / "c", chunk_frames=1)


def test_the_documented_example_runs(tmp_path, monkeypatch):
    page = (Path(__file__).parents[3] / "docs/python-api.md").read_text(encoding="utf-8")
    monkeypatch.chdir(tmp_path)
    recordings = write_recordings(tmp_path / "x", 1, 17)
    for path in (recordings / "game.json", recordings / "recording-000.csv"):
        path.write_text(path.read_text().replace("JUMP", "FIRE"))
    world = World(build_cache(recordings, tmp_path / "cache", "tiny", num_frames=17, height=96, width=128))
    run = world.train(
        "stage2", tmp_path / "outputs/demo/stage2", cache=world.cache, use_transition_loss="false", chunk_frames=1
    )
    (run / "step-3.safetensors").rename(run / "step-1500.safetensors")
    world.cache.rename(tmp_path / "gone")
    Image.fromarray(FRAME).save("first.png")
    names = {}
    exec(re.search(r"```python\n(.*?)```", page, re.DOTALL)[1], names)
    assert names["video"].shape == (49, 96, 128, 3) and names["frames"].shape == (4, 96, 128, 3)
