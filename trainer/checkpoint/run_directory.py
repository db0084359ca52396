"""A run's output directory: whether the run starts or resumes, from which state, and the files that describe it."""

import json
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from cache.clip_names import format_clip_name
from cache.io.atomic import write_text
from cache.io.lock import hold_lock
from cache.recordings.tabular import write_csv
from cache.runtime import run_config
from cache.runtime.ranks import Ranks
from cache.runtime.run_config import CONFIG_FILE, ORIGIN_KEY
from stateplay_models.errors import UserError
from stateplay_models.weight_files import FORMAT_VERSION, parse_description
from trainer.checkpoint.sharded_state import find_corruption
from trainer.checkpoint.state_record import STATE_PREFIX, SavedState, list_states, read_state
from trainer.data.dataset import RunData
from trainer.weights.export import STEP_FILE_PATTERNS, TOKENIZER_FILE_NAME

VALIDATION_CLIPS_FILE = "held_out.csv"
VALIDATION_CLIPS_COLUMNS = ["clip", "source", "start_frame"]
WANDB_ID_FILE = "wandb-id.txt"


@dataclass(frozen=True)
class RunDirectory:
    path: Path
    state_paths: list[Path]  # the states that the run may resume from, newest first
    origin: str | None  # the --resume_state that this directory was continued from

    @contextmanager
    def hold_lock(self) -> Iterator[None]:
        """Create the directory, lock other runs out, and delete what a killed save left. For rank 0 only."""
        self.path.mkdir(parents=True, exist_ok=True)
        with hold_lock(self.path / ".lock", f"Another run is writing to {self.path}. Choose another --output_path."):
            for partial_path in self.path.glob(".partial-*"):
                if partial_path.is_dir():
                    shutil.rmtree(partial_path)
                else:
                    partial_path.unlink()
            yield

    def find_valid_state(self, ranks: Ranks) -> SavedState:
        """Return the newest state that is not corrupt. Every rank must call this."""
        corruption = None
        for state_path in self.state_paths:
            if corruption:
                ranks.print_main(f"{corruption} The run falls back to {state_path}.")
            corruption = find_corruption(state_path, ranks)
            if not corruption:
                return read_state(state_path)
        raise UserError(f"{corruption} There is no earlier state to resume from.")

    def rename_corrupt_states(self, valid_state: SavedState) -> None:
        """Rename the states that `find_valid_state` skipped to damaged-state-N."""
        for state_path in self.state_paths[: self.state_paths.index(valid_state.path)]:
            new_path = state_path.with_name(f"damaged-{state_path.name}")
            shutil.rmtree(new_path, ignore_errors=True)
            state_path.rename(new_path)

    def write_description(
        self, settings: dict[str, Any], data: RunData, fingerprints: dict[str, str], cache_difference: str
    ) -> None:
        """Write config.json and held_out.csv."""
        if self._is_copy():  # it must not log to the original's wandb run
            (self.path / WANDB_ID_FILE).unlink(missing_ok=True)
        config = {
            run_config.FORMAT_VERSION_KEY: FORMAT_VERSION,
            **settings,
            "output_path": str(self.path),
            run_config.CACHE_DIFFERENCE_KEY: cache_difference,
            run_config.GLOBAL_BATCH_SIZE_KEY: data.global_batch_size,
            ORIGIN_KEY: self.origin,
            run_config.FINGERPRINTS_KEY: fingerprints,
        }
        write_text(self.path / CONFIG_FILE, json.dumps(config, indent=2, ensure_ascii=False))

        validation_clips = [data.clips.records[index] for index in data.split.validation]
        rows = [[format_clip_name(clip), clip.source, clip.start_frame] for clip in validation_clips]
        write_csv(self.path / VALIDATION_CLIPS_FILE, VALIDATION_CLIPS_COLUMNS, rows)

    def check_shared(self, ranks: Ranks) -> None:
        """Check that this rank sees the config.json that rank 0 wrote. Every rank must call this."""
        ranks.barrier()
        # Listing the directory refreshes NFS's cache of missing files.
        if not self.path.is_dir() or self.path / CONFIG_FILE not in self.path.iterdir():
            raise UserError(f"Rank {ranks.index} cannot see {self.path}. All machines must share --output_path.")

    def _is_copy(self) -> bool:
        saved_directory = run_config.read_saved_directory(self.path)
        if saved_directory is None or not (saved_directory / CONFIG_FILE).exists():
            return False
        return not saved_directory.samefile(self.path)


def find_run_directory(output_path: Path, is_explicit_path: bool, resume_state: Path | None) -> RunDirectory:
    """Decide where the run writes and which states it may resume from. Nothing is written."""
    try:
        str(output_path).encode()
    except UnicodeEncodeError:  # safetensors would fail at the first save
        raise UserError(f"The name of {output_path} is not UTF-8. Choose another --output_path.") from None
    if resume_state is None:
        state_paths = _list_resumable_states(output_path)
        return RunDirectory(output_path, state_paths, read_run_config(output_path).get(ORIGIN_KEY))

    if not is_explicit_path or output_path == resume_state.parent:
        output_path = _choose_continuation_directory(resume_state)
    if _has_results(output_path):
        if is_saved_path(output_path, ORIGIN_KEY, resume_state):  # a repeated command, whose state may be deleted
            return RunDirectory(output_path, _list_resumable_states(output_path), str(resume_state))
        if output_path != resume_state.parent:
            raise UserError(
                f"{output_path} holds another run. Choose a new --output_path to continue from {resume_state}."
            )
    read_state(resume_state)  # reject an invalid path before the directory is created
    return RunDirectory(output_path, [resume_state], str(resume_state))


def read_run_config(directory: Path) -> dict[str, Any]:
    """Return the run's config.json with the paths that are valid in `directory`. Empty if there is none."""
    return run_config.relocate_run_config(_read_saved_config(directory), directory)


def is_saved_path(directory: Path, key: str, path: Path) -> bool:
    """Whether `path` is the value of `key` in the run's config.json, as saved or moved along with the run."""
    config = _read_saved_config(directory)
    if not config.get(key):
        return False
    saved_path = Path(config[key])
    saved_directory = Path(config.get("output_path", directory))
    return path in (saved_path, run_config.rebase_path(saved_path, saved_directory, directory))


def _choose_continuation_directory(resume_state: Path) -> Path:
    """Return the state's run directory, or a new one beside it if that run has later states to preserve."""
    directory = resume_state.parent
    is_newest_state = list_states(directory)[-1:] == [resume_state]
    if is_newest_state or is_saved_path(directory, ORIGIN_KEY, resume_state):
        return directory
    step = resume_state.name.removeprefix(STATE_PREFIX)
    return directory.with_name(f"{directory.name}-from-{step}")


def _list_resumable_states(directory: Path) -> list[Path]:
    """Newest first."""
    state_paths = list_states(directory)
    if not state_paths and _has_results(directory):
        raise UserError(
            f"{directory} holds weights but no state to resume from. Choose another --output_path, "
            "with --resume_from_ckpt to start from them."
        )
    return state_paths[::-1]


def _has_results(directory: Path) -> bool:
    return any(
        any(directory.glob(pattern)) for pattern in (*STEP_FILE_PATTERNS, TOKENIZER_FILE_NAME, f"{STATE_PREFIX}*")
    )


def _read_saved_config(directory: Path) -> dict[str, Any]:
    """Raise UserError if another program wrote the directory's config.json."""
    path = directory / CONFIG_FILE
    if not path.exists():
        return {}
    return parse_description(path.read_bytes(), path)
