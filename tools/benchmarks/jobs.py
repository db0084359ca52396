"""The benchmark's jobs: what each measures of this trainer, and the references that it is compared with."""

from dataclasses import KW_ONLY, dataclass

ENCODE = "stateplay_models.backbones.wan.vae:WanEncoder.encode"
FORWARD = "stateplay_models.world.latent_state_model:LatentStateWorldModel.forward"  # generation calls it once a pass


@dataclass(frozen=True)
class Job:
    function: str  # in `benchmarks.ours`
    references: tuple[str, ...] = ()  # each is the NAME of a `DiffSynthReference.measure_NAME`
    _: KW_ONLY
    flops_reference: str | None = None  # the reference that has the same FLOP count as this job
    arguments: tuple[str | int, ...] = ()  # of `function`, after the `BenchmarkConfig`
    setup_function: str | None = "build_cache"  # in `benchmarks.setup`
    profiled_method: str = "trainer.training.loop:Loop._run_step"  # a profile covers whole calls of it
    needs_gpu: bool = False


JOBS = {
    "build_cache": Job(
        "measure_cache_build",
        ("build_cache", "vae"),
        flops_reference="vae",
        setup_function=None,
        profiled_method=ENCODE,
    ),
    "stage1_stored": Job("measure_stage1", ("vae",), setup_function="build_cache_with_stored_tokens"),
    "stage1_derived": Job("measure_stage1", ("vae",), setup_function="build_cache_with_derived_tokens"),
    "stage2": Job("measure_stage2", ("step", "step_compiled", "step_from_video"), flops_reference="step"),
    "stage2_chunks": Job("measure_causal_stage2", ("step",)),
    "stage2_history": Job("measure_stage2_with_history", ("step",), flops_reference="step"),
    "stage2_fp8": Job(
        "measure_stage2", ("step",), flops_reference="step", arguments=("--precision", "fp8"), needs_gpu=True
    ),
    "stage2_lora": Job("measure_stage2_with_lora", ("step",), arguments=(24,)),
    "stage2_lora_16": Job("measure_stage2_with_lora", ("step",), arguments=(16,), needs_gpu=True),
    "stage2_ddp": Job("measure_stage2_with_ddp", ("step",), flops_reference="step"),
    "joint": Job("measure_joint", ("step",), flops_reference="step"),
    "baseline": Job("measure_baseline", ("step", "step_from_video"), flops_reference="step"),
    "action_head": Job("measure_action_head", setup_function="write_checkpoint"),
    "sample": Job(
        "measure_sampling",
        ("sample",),
        flops_reference="sample",
        setup_function="write_checkpoint",
        profiled_method=FORWARD,
    ),
    "interactive": Job("measure_interactive", setup_function="write_causal_checkpoint", profiled_method=FORWARD),
    "checkpoint": Job("measure_save_stall", ("save",)),
}
AGREEMENT = "agreement"
# The jobs that run once, whatever the clip shapes: a function in `benchmarks`, and the unit of its results.
SHAPE_INDEPENDENT_JOBS = {
    "operations": ("operations:count_operations", "TFLOP at 101x480x832"),
    "block": ("operations:time_block", "CPU seconds for one full-width block at 9x480x832"),
    "interactive_tiny": (
        "interactive:measure_on_tiny",
        "frames a second, decoded, at the demo's sizes; the game has 24",
    ),
    "steps": ("convergence:measure_convergence", "held-out video loss"),
}
