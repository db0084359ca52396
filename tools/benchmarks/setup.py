"""Creating a job's cache or checkpoint. This runs in its own process, so its time and memory are not measured."""

from benchmarks.measurement import BenchmarkConfig
from cache.builder import cli as build_cli
from cache.runtime.ranks import Ranks
from trainer import cli
from trainer.config.inputs import open_run_inputs
from trainer.setup.job import create_job
from trainer.weights.export import WeightsExporter
from trainer.weights.parameters import get_named_tensors
lazy from trainer.setup.prepare import build_task


def build_cache(bench: BenchmarkConfig, *flags: str) -> None:
    """Build the cache. A new one stores its visual tokens, and an existing one changes only as `flags` require."""
    shape_flags = ["--height", bench.height, "--width", bench.width, "--num_frames", bench.frames]
    path_flags = ["--videos", bench.recordings, "--cache", bench.cache, "--backbone", bench.backbone]
    build_cli.main([str(argument) for argument in (*path_flags, *shape_flags, *flags)])


def build_cache_with_stored_tokens(bench: BenchmarkConfig) -> None:
    build_cache(bench, "--visual_tokens", "stored")


def build_cache_with_derived_tokens(bench: BenchmarkConfig) -> None:
    build_cache(bench, "--visual_tokens", "derived")


def write_checkpoint(bench: BenchmarkConfig, *flags: str) -> None:
    """Write an untrained Stage 2 model with all its tensors, as a full fine-tuning run does."""
    build_cache(bench)
    request = cli.parse_request(["stage2", "--cache", str(bench.cache), "--allow_random_tokenizer", *flags])
    job = create_job(request, open_run_inputs(request), Ranks())
    task = build_task(job)
    tensors = {name: tensor.detach().cpu() for name, tensor in get_named_tensors(task.objective.model).items()}
    WeightsExporter(bench.directory, task.metadata).write(tensors, 0, {})


def write_causal_checkpoint(bench: BenchmarkConfig) -> None:
    write_checkpoint(bench, "--chunk_frames", bench.chunk_frames)
