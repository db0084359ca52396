"""The benchmark's jobs run and report correctly. No test asserts that anything is fast."""

import json
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest
import torch

from benchmarks import convergence, inputs, operations, runner
from benchmarks.measurement import BenchmarkConfig, Measurement, compute_mean_interval, compute_median_interval
from benchmarks.reference import DiffSynthReference
from stateplay_models.backbones.wan.modules import DiTSize

TOOLS_DIRECTORY = Path(__file__).parents[2] / "tools"


@pytest.fixture
def bench(tmp_path, wan_directory, monkeypatch):
    """A small benchmark that starts no process."""
    monkeypatch.setattr(runner, "run_in_subprocess", runner.call_by_name)
    monkeypatch.setattr("benchmarks.reference._iterate_dataset", iterate_first_sample)
    bench = BenchmarkConfig(
        tmp_path, wan_directory, 13, 32, 32, batch_size=1, clip_count=6, steps=6, steps_per_interval=1
    )
    inputs.write_inputs([bench])
    return bench


def iterate_first_sample(dataset):
    return (dataset[0] for _ in range(len(dataset)))


def run_jobs(bench, *job_names, profile=False):
    return dict(runner.run_jobs(bench, list(job_names), matmul_flops=1e9, profile=profile))


def test_the_command_times_a_job_and_its_references(tmp_path, wan_directory):
    report_path = tmp_path / "report.json"
    flags = ["--jobs", "baseline", "--shapes", "13x32x64:2", "--backbone", wan_directory, "--output", report_path]
    subprocess.run([sys.executable, TOOLS_DIRECTORY / "benchmark.py", *flags], check=True, capture_output=True)
    report = json.loads(report_path.read_text())
    results = report["shapes"]["13x32x64"]
    assert list(results) == ["diffsynth_step", "diffsynth_step_from_video", "baseline"]

    baseline = results["baseline"]
    reference = results["diffsynth_step"]
    assert baseline["ratios"]["step"] == pytest.approx(reference["seconds"] / baseline["seconds"])
    for result in (baseline, reference):
        assert 0 < result["seconds"] < report["elapsed_seconds"]
    assert 0 < baseline["first_step_seconds"] < report["elapsed_seconds"]


def test_our_outputs_agree_with_the_reference_on_the_default_backbone(bench, tmp_path):
    bench = replace(bench, backbone=tmp_path / "random-wan", width=64, clip_count=1)
    inputs.write_inputs([bench])
    results = run_jobs(bench, "agreement")
    assert max(errors["ours"] for errors in results["agreement"].values()) < 1e-3


def test_known_times_give_known_speedups_and_mfu(bench, monkeypatch, capsys):
    references = {"step": Measurement(6.0, flops=1.5e9), "step_from_video": Measurement(10.0, flops=9e9)}
    monkeypatch.setattr("benchmarks.reference.measure_references", lambda bench, names: references)
    monkeypatch.setattr("benchmarks.setup.build_cache", lambda bench: None)
    monkeypatch.setattr("benchmarks.ours.measure_baseline", lambda bench: Measurement(2.0))

    results = run_jobs(bench, "baseline")
    assert results["baseline"]["ratios"] == {"step": 3.0, "step_from_video": 5.0}
    assert results["baseline"]["mfu"] == 0.75
    assert results["diffsynth_step"]["mfu"] == 0.25
    assert "step 3.00x, step_from_video 5.00x" in capsys.readouterr().out


def test_intervals_exclude_the_warm_up():
    assert compute_median_interval([0, 100, 200, 300, 302, 304, 354]) == 2
    assert compute_mean_interval([0, 0, 0, 0, 10, 10, 10, 19]) == 3


def test_jobs_that_start_from_a_checkpoint_are_timed_and_profiled(bench):
    results = run_jobs(bench, "sample", "action_head", "interactive", profile=True)
    for name in ("sample", "action_head"):
        assert results[name]["first_step_seconds"] > 0
        assert "aten::addmm" in results[name]["profile"]
        assert 0 < sum(results[name]["profile"].values()) < 1.1
    assert results["interactive"]["details"]["frames_per_second"] > 0
    assert not bench.checkpoint.exists()


def test_a_failed_reference_is_reported_and_its_gradients_are_freed(bench, monkeypatch):
    original_measure = DiffSynthReference.measure_step_from_video
    had_gradients = []

    def fail_after_backward(reference):
        sum(parameter.sum() for parameter in reference.pipeline.dit.parameters()).backward()
        raise torch.OutOfMemoryError

    def record_gradients_and_measure(reference):
        had_gradients.append(any(parameter.grad is not None for parameter in reference.pipeline.dit.parameters()))
        return original_measure(reference)

    monkeypatch.setattr(DiffSynthReference, "measure_step", fail_after_backward)
    monkeypatch.setattr(DiffSynthReference, "measure_step_from_video", record_gradients_and_measure)
    results = run_jobs(bench, "baseline")
    assert "OutOfMemoryError" in results["diffsynth_step"]["error"]
    assert list(results["baseline"]["ratios"]) == ["step_from_video"]
    assert had_gradients == [False]


def test_the_reference_keeps_no_graph_of_its_frozen_models(bench, monkeypatch):
    samples = []
    reference = DiffSynthReference(bench)
    monkeypatch.setattr(reference, "_time_training", lambda iterator: samples.append(next(iterator)))
    reference.measure_step_from_video()
    assert {"input_latents", "context"} <= samples[0].keys()
    assert not any(value.requires_grad for value in samples[0].values() if torch.is_tensor(value))


def test_our_job_runs_even_if_the_reference_models_do_not_load(bench, monkeypatch):
    def raise_out_of_memory(bench):
        raise torch.OutOfMemoryError

    monkeypatch.setattr("benchmarks.reference.DiffSynthReference", raise_out_of_memory)
    results = run_jobs(bench, "stage1_derived")
    assert "OutOfMemoryError" in results["diffsynth_vae"]["error"]
    assert results["stage1_derived"]["ratios"] == {}


def test_operations_are_counted_at_full_size(monkeypatch):
    monkeypatch.setattr(operations, "DiTSize", lambda: DiTSize(num_layers=1))
    counts = operations.count_operations()
    token_count = 10_140
    dim = 3072
    linear_flops = 2 * dim * (token_count * (6 * dim + 2 * 14_336) + 512 * 2 * dim)
    attention_flops = 4 * dim * token_count * (token_count + 512)
    recomputed = counts["DiffSynth step"] - counts["DiffSynth step, not checkpointed"]
    assert recomputed == pytest.approx((linear_flops + attention_flops) / 1e12, rel=0.01)

    typical = counts["stage2 step, 100-token prompt"]
    assert counts["stage2 step, 14-token prompt"] < typical < counts["stage2 step, 512-token prompt"]
    # Chunks of 5 skip the pairs of latent frames in which the key's chunk comes after the query's.
    skipped_pair_count = 26**2 - 1 - 5 * (6 + 11 + 16 + 21 + 26)
    skipped = 3 * 4 * dim * 390**2 * skipped_pair_count / 1e12
    assert typical - counts["the 100-token step, --chunk_frames 5"] == pytest.approx(skipped, rel=0.01)
    assert 0 < counts["the 100-token step, --state_history_clips 4"] - typical < 0.01 * 30 * typical


def test_the_steps_job_trains_both_recipes(world, monkeypatch):
    monkeypatch.setattr(convergence, "SEEDS", (0,))
    losses = convergence.measure_convergence(str(world.tokenizer), 3)
    labels = ["seed 0, reference recipe, 3 steps", "seed 0, defaults, 2 steps", "seed 0, defaults, 1 steps"]
    assert list(losses) == labels
    assert len(set(losses.values())) == 3
