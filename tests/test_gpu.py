"""The paths that only a GPU runs, each against a plain reference. `make gpu-test` runs them."""

import copy
import re

import pytest
import torch
from recordings import write_recordings
from runs import World, assert_identical, build_cache, create_test_job, load_weights, read_log_lines
from small_models import CONFIG

from cache import open_cache
from cache.inspection.source_frames import read_source_frames
from stateplay_models import LatentStateRollout, open_backbone
from stateplay_models.devices import can_use_float8
from trainer import WorldModel
from trainer.checkpoint.host_memory import allocate_host_buffers
from trainer.inference.agreement import compute_relative_error
from trainer.setup.prepare import build_task, create_train_step
from trainer.speed.cuda_graph import capture_training_pass
from trainer.training import activation_checkpointing as recomputation

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")]
GPU = torch.device("cuda", 0)


def test_the_cuda_graph_equals_the_plain_rollout_through_accumulation_and_updates():
    def inputs():
        return torch.randn(2, 6, 96, device=GPU), torch.randint(2, (2, 5, 3), device=GPU).float()

    graphed = LatentStateRollout(CONFIG).to(GPU)
    plain = copy.deepcopy(graphed)
    assert capture_training_pass(graphed, *inputs())
    for _ in range(2):
        for given in (inputs(), inputs()):
            for module in (graphed, plain):
                sum(output.square().mean() for output in module(*given)).backward()
        torch.testing.assert_close(
            *([p.grad for p in each.parameters()] for each in (graphed, plain)), atol=1e-4, rtol=1e-3
        )
        for module in (graphed, plain):
            torch.optim.SGD(module.parameters(), 0.1).step()
            module.zero_grad()


def test_float8_training_follows_bfloat16(world, tmp_path, capsys):
    if not can_use_float8(GPU):
        pytest.skip("needs float8 units")
    fp8, bf16 = (
        [
            line["video_loss"]
            for line in read_log_lines(world.train("stage2", tmp_path / each, precision=each, max_train_steps=8))
        ]
        for each in ("fp8", "bf16")
    )
    assert fp8 != bf16 and fp8 == pytest.approx(bf16, rel=0.05)
    assert "uncompiled" not in capsys.readouterr().err


def test_chunks_and_history_train_and_generate_as_they_do_on_the_cpu(world, wan_directory, tmp_path, capsys):
    recordings = write_recordings(tmp_path / "recordings", 4, 33, (32, 64))
    long_cache = build_cache(recordings, tmp_path / "cache", wan_directory)
    flags = {"cache": long_cache, "chunk_frames": 1, "state_history_clips": 2, "max_train_steps": 8}
    runs = [world.train("stage2", tmp_path / device, device=device, **flags) for device in ("cuda", "cpu")]
    found, wanted = ([line["total_loss"] for line in read_log_lines(run)] for run in runs)
    assert found == pytest.approx(wanted, rel=0.05)
    assert not re.search("uncompiled|without a CUDA graph", capsys.readouterr().err)

    picture, actions = torch.randint(256, (32, 64, 3), dtype=torch.uint8), torch.randint(2, (24, 3))
    found, wanted = (
        WorldModel.load(runs[1] / "step-8.safetensors", device=device).generate(picture, actions).astype(float)
        for device in ("cuda", "cpu")
    )
    assert abs(found - wanted).mean() < 0.1 * wanted.std()


def test_inference_mode_keeps_the_fast_path_and_its_frames(world, capsys):
    first_frame = torch.randint(256, (32, 64, 3), dtype=torch.uint8)
    actions = torch.randint(2, (16, 3))
    expected = WorldModel.load(world.checkpoint).generate(first_frame, actions)
    with torch.inference_mode():
        actual = WorldModel.load(world.checkpoint).generate(first_frame, actions)
    assert_identical(actual, expected)
    assert "slower" not in capsys.readouterr().err


def test_the_memory_probe_bounds_the_real_peak_and_recomputes_when_memory_is_short(world, tmp_path, monkeypatch):
    job = create_test_job(world.command("stage2", tmp_path, batch_size=64))
    step = create_train_step(job, task := build_task(job))
    batch = task.read(next(job.data.iterate_micro_batches())).to(GPU)
    use, blocks = recomputation._measure_memory_use(step, batch), len(task.objective.model.blocks)
    assert use.per_kept_block > 0 and recomputation.choose_checkpointing(step) == 0
    torch.cuda.reset_peak_memory_stats()
    step.accumulate_gradients(1, iter([batch]))
    foreseen = use.after_forward + (blocks - 1) * use.per_kept_block + use.backward_scratch
    assert torch.cuda.max_memory_allocated() <= foreseen / (1 - recomputation.HEADROOM)
    monkeypatch.setattr(recomputation, "get_usable_memory", lambda _: use.after_forward // 2)
    assert recomputation.choose_checkpointing(step) == blocks


def test_saves_go_through_pinned_memory_and_hold_their_own_step(world, tmp_path):
    assert allocate_host_buffers({"x": torch.empty(2**20, device=GPU)}, GPU, 0)["x"].is_pinned()
    flags = {"transition_tokenizer_dim": 512, "save_steps": 1, "max_train_steps": 4}
    run = world.train("stage1", tmp_path / "run", **flags)
    again = world.train("stage1", tmp_path / "again", **flags | {"max_train_steps": 3}, resume_state=run / "state-3")
    assert_identical(load_weights(again, 3), load_weights(run, 3))
    assert not load_weights(run, 3)["encoder.previous.weight"].equal(load_weights(run, 4)["encoder.previous.weight"])


def test_a_cache_built_on_the_gpu_holds_what_the_encoder_gives(world, wan_directory, tmp_path):
    clips = open_cache(World(build_cache(world.recordings, tmp_path / "cache", wan_directory, device="cuda")).cache)
    encoder, embed = open_backbone(str(wan_directory)).load_encoder(GPU), clips.load_patch_embedding()
    for index, clip in enumerate(clips):
        assert compute_relative_error(clip["input_latents"], encoder.encode(read_source_frames(clips, index)[1])) < 1e-3
        assert compute_relative_error(clip["clean_visual_tokens"], embed(clip["input_latents"])) < 1e-3
    assert encoder.fast_encoder is not None
