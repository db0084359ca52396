"""Measures whether the latent state remembers what no frame shows, against four other models."""

import json
import math
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

from demo import SMALL_STATE, SMALL_TOKENIZER, TOOLS_DIRECTORY, record_gameplay, run_python
lazy from memory_trials import Results, run_trials

from cache.io.atomic import write_text
from cache.io.output_files import require_replaceable
from cache.runtime import flags
from cache.runtime.flags import flag

CACHE_FLAGS = "--backbone tiny --num_frames 17 --height 64 --width 64 --fit stretch --val_fraction 0.1"
HISTORY_FLAGS = "--state_history_clips 4"
MODEL_COMMANDS = {  # the slowest first
    "history": f"stage2 {SMALL_STATE} {HISTORY_FLAGS}",
    "no transition loss": f"stage2 {SMALL_STATE} {HISTORY_FLAGS} --use_transition_loss false",
    "labelled baseline": "baseline",
    "no history": f"stage2 {SMALL_STATE}",
    "buttons alone": "stage2 --use_latent_state false",
}
PARALLEL_RUNS = 2
COLUMN_WIDTH = 20


@dataclass(frozen=True, kw_only=True)
class Settings:
    """Record TurretMemory-v0, train five models on it, and test what each remembers in the video that it generates."""

    output: str = flag(flags.parse_location, "The directory to write. A rerun resumes.", "outputs/memory")
    episodes: int = flag(flags.parse_positive_int, "The number of episodes to record.", 100)
    steps: int = flag(
        flags.parse_positive_int, "Training steps of each world model. Stage 1 takes a third as many.", 3000
    )
    trials: int = flag(flags.parse_positive_int, "The number of new episodes that each model generates.", 48)
    seed: int = flag(flags.parse_non_negative_int, "Seeds the training.", 0)


def main(settings: Settings) -> None:
    output_directory = Path(settings.output)
    recordings = output_directory / "recordings"
    cache = output_directory / "cache"
    runs_directory = output_directory / f"seed-{settings.seed}"
    results_path = runs_directory / "memory.json"
    require_replaceable(results_path, is_results_file)

    record_gameplay(recordings, f"--env TurretMemory-v0 --episodes {settings.episodes} --max_frames 641")
    run_python(TOOLS_DIRECTORY / "build_cache.py", "--videos", recordings, "--cache", cache, *CACHE_FLAGS.split())
    checkpoints = train_models(settings, cache, runs_directory)
    results = {name: run_trials(checkpoint, settings.trials) for name, checkpoint in checkpoints.items()}
    write_text(results_path, json.dumps(results, indent=2) + "\n")
    print_results(results)
    print(f"\nWrote {results_path}. For the other metrics:")
    print("python -m trainer evaluate --checkpoint", *checkpoints.values())


def train_models(settings: Settings, cache: Path, runs_directory: Path) -> dict[str, Path]:
    """Train a tokenizer and then each of MODEL_COMMANDS, and return their checkpoints by name."""
    steps = settings.steps
    common_flags = ["--cache", str(cache), "--seed", str(settings.seed)]
    stage1_command = f"stage1 {SMALL_TOKENIZER} --max_train_steps {math.ceil(steps / 3)}".split()
    run_python("-m", "trainer", *stage1_command, *common_flags, "--output_path", runs_directory / "stage1")

    def train_model(name: str) -> Path:
        run_directory = runs_directory / name.replace(" ", "-")
        command = MODEL_COMMANDS[name].split()
        if command[0] == "stage2":
            command += ["--tokenizer", str(runs_directory / "stage1/transition_tokenizer.pt")]
        command += common_flags
        command += f"--max_train_steps {steps} --save_steps {steps} --log_steps 500 --preview_steps 0".split()
        log_path = run_directory.with_suffix(".log")
        run_python("-m", "trainer", *command, "--output_path", run_directory, log_path=log_path)
        return run_directory / f"step-{steps}.safetensors"

    with ThreadPoolExecutor(PARALLEL_RUNS) as pool:
        return dict(zip(MODEL_COMMANDS, pool.map(train_model, MODEL_COMMANDS), strict=True))


def print_results(results: dict[str, Results]) -> None:
    print("\nFraction of correct answers in generated video, with the number of cases. Chance is 0.5.")
    print(" " * COLUMN_WIDTH, *(test_name.rjust(COLUMN_WIDTH) for test_name in results["history"]))
    for model_name, tests in results.items():
        cells = [f"{test['right']:.2f} ({test['cases']})" for test in tests.values()]
        print(model_name.ljust(COLUMN_WIDTH), *(cell.rjust(COLUMN_WIDTH) for cell in cells))


def is_results_file(path: Path) -> bool:
    try:
        results = json.loads(path.read_bytes())
    except ValueError:
        return False
    return isinstance(results, dict) and results.keys() == MODEL_COMMANDS.keys()


if __name__ == "__main__":
    flags.run_command(Settings, main, None)
