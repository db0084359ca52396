"""Runs the whole pipeline on a CPU in minutes, and prints each command before it runs."""

import math
import os
import shlex
import shutil
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

from cache.runtime import flags
from cache.runtime.flags import flag

TOOLS_DIRECTORY = Path(__file__).parent
CACHE_FLAGS = "--backbone tiny --num_frames 17 --stride 8 --height 96 --width 128 --val_fraction 0.1"
SMALL_TOKENIZER = (
    "--transition_tokenizer_dim 64 --transition_tokenizer_heads 4 --batch_size 16 --learning_rate 2e-3 --log_steps 250"
)
SMALL_STATE = (
    "--latent_state_dim 64 --latent_state_num_heads 4 --latent_state_initializer_layers 1 "
    "--latent_state_transition_layers 1"
)
STAGE2_FLAGS = f"{SMALL_STATE} --log_steps 100 --save_steps 500"


@dataclass(frozen=True, kw_only=True)
class Settings:
    """Record a game, build a cache, train both stages and a policy, and evaluate the result."""

    output: str = flag(flags.parse_location, "The directory to write. A rerun resumes.", "outputs/demo")
    env: str = flag(str, "The game, as record_gameplay.py takes it.", "Turret-v0")
    episodes: int = flag(flags.parse_positive_int, "The number of episodes to record.", 40)
    steps: int = flag(
        flags.parse_positive_int, "Training steps of Stage 2. Stage 1 and the policy take a third as many.", 1500
    )


def main(settings: Settings) -> None:
    output_directory = Path(settings.output)
    recordings = output_directory / "recordings"
    cache = output_directory / "cache"
    stage1_directory = output_directory / "stage1"
    stage2_directory = output_directory / "stage2"
    policy_directory = output_directory / "policy"
    report_directory = output_directory / "evaluate"
    small_model_steps = math.ceil(settings.steps / 3)
    tokenizer = stage1_directory / "transition_tokenizer.pt"
    checkpoint = stage2_directory / f"step-{settings.steps}.safetensors"
    policy = policy_directory / f"step-{small_model_steps}.safetensors"

    record_gameplay(recordings, f"--env {settings.env} --episodes {settings.episodes} --max_frames 721")
    run_python(TOOLS_DIRECTORY / "build_cache.py", "--videos", recordings, "--cache", cache, *CACHE_FLAGS.split())
    run_training(f"stage1 {SMALL_TOKENIZER}", small_model_steps, stage1_directory, "--cache", cache)
    run_training(f"stage2 {STAGE2_FLAGS} --chunk_frames 1", settings.steps, stage2_directory, "--tokenizer", tokenizer)
    run_training("action_head --log_steps 250", small_model_steps, policy_directory, "--checkpoint", checkpoint)
    report_flags = ["--max_clips", "64", "--output", str(report_directory)]
    run_python("-m", "trainer", "evaluate", "--checkpoint", checkpoint, tokenizer, *report_flags)

    play_command = [sys.executable, "-m", "trainer", "play", "--checkpoint", str(checkpoint), "--policy", str(policy)]
    print(f"\nCurves:  {stage1_directory / 'curves.png'} and {stage2_directory / 'curves.png'}")
    print(f"Report:  {report_directory}, with the real and the generated video in rollouts.mp4")
    print(f"Play it: {shlex.join(play_command)} --num_inference_steps 7")


def record_gameplay(recordings: Path, options: str) -> None:
    """Record into the directory `recordings`, unless it exists. It appears only when the recording is complete."""
    if recordings.exists():
        return
    staging_directory = recordings.with_name(".partial-recordings")
    shutil.rmtree(staging_directory, ignore_errors=True)
    run_python(TOOLS_DIRECTORY / "record_gameplay.py", "--output", staging_directory, *options.split())
    staging_directory.rename(recordings)


def run_training(command: str, steps: int, run_directory: Path, *input_flags: str | Path) -> None:
    run_flags = ["--max_train_steps", str(steps), "--output_path", str(run_directory)]
    run_python("-m", "trainer", *command.split(), *input_flags, *run_flags)


def run_python(*arguments: str | Path, log_path: Path | None = None) -> None:
    """Print and run a command, and exit if it fails.

    With `log_path`, its output goes there and it uses one core, so that another command can run beside it.
    """
    command = [sys.executable, *map(str, arguments)]
    redirection = f" > {shlex.quote(str(log_path))}" if log_path else ""
    print(f"\n$ python {shlex.join(command[1:])}{redirection}", flush=True)
    if log_path:
        environment = os.environ | {"OMP_NUM_THREADS": "1"}
        with log_path.open("ab") as log_file:
            exit_code = subprocess.call(command, stdout=log_file, stderr=log_file, env=environment)
    else:
        exit_code = subprocess.call(command)
    if exit_code != 0:
        raise SystemExit(f"The command failed with exit code {exit_code}. See {log_path}" if log_path else exit_code)


if __name__ == "__main__":
    flags.run_command(Settings, main, None)
