"""Benchmark this trainer against DiffSynth. `benchmarks/jobs.py` lists the jobs."""

import json
import re
import tempfile
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

lazy import torch

from benchmarks.jobs import AGREEMENT, JOBS, SHAPE_INDEPENDENT_JOBS
from benchmarks.measurement import BenchmarkConfig
from benchmarks.runner import run_in_subprocess, run_jobs
from cache.runtime import flags
from cache.runtime.flags import flag
from stateplay_models.errors import UserError

GPU_SHAPES = ["101x480x832", "49x704x1280", "33x256x448:4"]
CPU_SHAPES = ["17x96x128", "9x64x192:4"]
SHAPE_PATTERN = re.compile(r"(?P<frames>\d+)x(?P<height>\d+)x(?P<width>\d+)(:(?P<batch_size>\d+))?")

Report = dict[str, Any]


@dataclass(frozen=True, kw_only=True)
class Settings:
    """Time every job against the installed DiffSynth, on the same inputs: at full size on a GPU, small on a CPU."""

    jobs: Sequence[str] = flag(
        flags.create_choice_parser(*JOBS, AGREEMENT, *SHAPE_INDEPENDENT_JOBS),
        "The jobs to run. block, interactive_tiny and steps run only on request.",
        (*JOBS, AGREEMENT, "operations"),
        is_repeatable=True,
    )
    tokenizer: str | None = flag(
        flags.parse_path, "For the steps job: a tokenizer of a tiny cache, such as the demo's.", None
    )
    steps: int = flag(flags.parse_positive_int, "For the steps job: the training steps of the reference recipe.", 2000)
    shapes: list[str] | None = flag(
        str, f"FRAMESxHxW[:BATCH]. On a GPU: {' '.join(GPU_SHAPES)}", None, is_repeatable=True
    )
    backbone: str | None = flag(flags.parse_path, "A directory of Wan's weights. Default: random weights.", None)
    work_dir: str | None = flag(
        flags.parse_path, "Keeps the inputs for the next run. Default: a temporary directory.", None
    )
    profile: bool = flag(flags.parse_boolean, "Run each job again, and show which kernels take its time.", False)
    output: str = flag(flags.parse_path, "The JSON file to write.", "outputs/benchmark.json")


def main(settings: Settings) -> None:
    if settings.backbone and not Path(settings.backbone).is_dir():
        raise UserError(f"--backbone {settings.backbone} is not a directory.")
    if ("steps" in settings.jobs) != bool(settings.tokenizer):
        raise UserError("--jobs steps and --tokenizer FILE require each other.")
    output_path = Path(settings.output)
    output_path.parent.mkdir(parents=True, exist_ok=True)

    report: Report = {}
    for name in settings.jobs:
        if name in SHAPE_INDEPENDENT_JOBS:
            report[name] = _run_shapeless_job(name, settings)
            output_path.write_text(json.dumps(report, indent=2))

    job_names = [name for name in settings.jobs if name not in SHAPE_INDEPENDENT_JOBS]
    if job_names:
        with tempfile.TemporaryDirectory() as temporary_directory:
            _run_jobs_at_each_shape(job_names, settings, Path(settings.work_dir or temporary_directory), report)


def _run_shapeless_job(name: str, settings: Settings) -> dict[str, float]:
    """Run a job that does not depend on --shapes, and print and return its results."""
    function_name, unit = SHAPE_INDEPENDENT_JOBS[name]
    arguments = (settings.tokenizer, settings.steps) if name == "steps" else ()
    results = run_in_subprocess(f"benchmarks.{function_name}", *arguments)
    print(f"{name}: {unit}")
    for label, value in results.items():
        print(f"  {label:44}{value:10.4g}")
    return results


def _run_jobs_at_each_shape(job_names: list[str], settings: Settings, work_directory: Path, report: Report) -> None:
    """Add each result to `report`, and rewrite the output file after each job."""
    start_time = time.time()
    has_gpu = torch.cuda.is_available()
    backbone_directory = Path(settings.backbone or work_directory / "random-wan").resolve()
    default_shapes = GPU_SHAPES if has_gpu else CPU_SHAPES
    shapes = settings.shapes or default_shapes
    benches = [_create_bench(shape, work_directory, backbone_directory, has_gpu) for shape in shapes]
    if not has_gpu:
        job_names = [name for name in job_names if name == AGREEMENT or not JOBS[name].needs_gpu]

    report |= run_in_subprocess("benchmarks.inputs:prepare_benchmark", benches)
    report["weights"] = "real" if settings.backbone else "random"
    report["shapes"] = {}
    matmul_flops = report["matrix_flops"]
    print(f"{report['device']}, torch {report['torch']}, matmul throughput {matmul_flops / 1e12:.2f} TFLOP/s")
    print("The inputs are few, so reads come from the page cache.")

    failed_jobs = []
    for bench in benches:
        report["shapes"][bench.label] = {}
        for name, result in run_jobs(bench, job_names, matmul_flops, settings.profile):
            if "error" in result:
                failed_jobs.append(f"{name} at {bench.label}")
            report["shapes"][bench.label][name] = result
            report["elapsed_seconds"] = time.time() - start_time
            Path(settings.output).write_text(json.dumps(report, indent=2))
    print(f"Wrote {settings.output} after {time.time() - start_time:.0f} s")
    if failed_jobs:
        raise UserError(f"These jobs failed: {', '.join(failed_jobs)}.")


def _create_bench(shape: str, work_directory: Path, backbone_directory: Path, has_gpu: bool) -> BenchmarkConfig:
    match = SHAPE_PATTERN.fullmatch(shape)
    if not match:
        raise UserError(f"--shapes takes FRAMESxHEIGHTxWIDTH or FRAMESxHEIGHTxWIDTH:BATCH, not {shape}.")
    return BenchmarkConfig(
        work_directory=work_directory,
        backbone=backbone_directory,
        frames=int(match["frames"]),
        height=int(match["height"]),
        width=int(match["width"]),
        batch_size=int(match["batch_size"] or 1),
        clip_count=32 if has_gpu else 12,
        steps=10,
        steps_per_interval=10 if has_gpu else 3,
    )


if __name__ == "__main__":
    flags.run_command(Settings, main, None)
