"""The `steps` job: shorter runs of the default recipe, against a constant learning rate and uniform timesteps."""

import math
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import cast

from demo import STAGE2_FLAGS

from trainer import cli
from trainer.training.metrics import read_metrics

REFERENCE_RECIPE = ("--lr_schedule", "constant", "--timestep_sampling", "uniform")
SEEDS = (0, 1)
STEP_DIVISORS = (2, 3)


def measure_convergence(tokenizer: str, reference_steps: int) -> dict[str, float]:
    """Return the validation video losses of the demo's Stage 2, all on the same clips, noise and timesteps."""
    losses = {}
    for seed in SEEDS:
        label = f"seed {seed}, reference recipe, {reference_steps} steps"
        losses[label] = _train_and_validate(tokenizer, reference_steps, seed, *REFERENCE_RECIPE)
        for divisor in STEP_DIVISORS:
            steps = math.ceil(reference_steps / divisor)
            losses[f"seed {seed}, defaults, {steps} steps"] = _train_and_validate(tokenizer, steps, seed)
    return losses


def _train_and_validate(tokenizer: str, steps: int, seed: int, *recipe_flags: str) -> float:
    validation_flags = f"--val_steps {steps} --val_max_clips 256 --preview_steps 0"
    flags = f"{STAGE2_FLAGS} --max_train_steps {steps} --seed {seed} {validation_flags}"
    with TemporaryDirectory() as output_directory:
        cli.main(["stage2", "--tokenizer", tokenizer, "--output_path", output_directory, *flags.split(), *recipe_flags])
        last_metrics = read_metrics(Path(output_directory))[-1]
    return cast(float, last_metrics["val_video_loss"])
