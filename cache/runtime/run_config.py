"""A run's config.json: its serialized keys, and its absolute paths after the run was copied or moved."""

import os
from pathlib import Path
from typing import Any

from cache.io.input_file import InputFile

CONFIG_FILE = "config.json"

# Each setting is stored under the name of its flag. These are the other keys.
FORMAT_VERSION_KEY = "format_version"
GLOBAL_BATCH_SIZE_KEY = "global_batch"
ORIGIN_KEY = "origin"  # the --resume_state that the directory was continued from
FINGERPRINTS_KEY = "fingerprints"
CACHE_DIFFERENCE_KEY = "tokenizer_cache_difference"  # the accepted difference from the tokenizer's cache

_RUN_FILE_PATTERNS = ("metrics.jsonl", "held_out.csv", "state-*", "*step-*.safetensors", "*step-*.pt")
_INPUT_PATH_KEYS = (
    "cache",
    "backbone",
    "transition_tokenizer_ckpt",
    "checkpoint",
    "resume_from_ckpt",
    "resume_state",
    ORIGIN_KEY,
)


def relocate_run_config(config: dict[str, Any], directory: Path) -> dict[str, Any]:
    """Return `config`, read from a file in `directory`, with the paths that are valid there.

    A path inside the run follows the run. Another input does so only if it has moved along with the run.
    A file outside a run's directory is a user's template, and keeps its paths.
    """
    is_run_directory = any(any(directory.glob(pattern)) for pattern in _RUN_FILE_PATTERNS)
    saved_directory = read_saved_directory(directory) if is_run_directory else None
    if saved_directory is None:
        return config

    relocated = dict(config)
    if config.get("output_path") == str(saved_directory):
        relocated["output_path"] = str(directory)
    for key in _INPUT_PATH_KEYS:
        if isinstance(config.get(key), str):
            relocated[key] = _relocate_input(config[key], saved_directory, directory)
    if isinstance(config.get("extra_loss"), list):
        relocated["extra_loss"] = []
        for value in config["extra_loss"]:
            location, separator, function_and_weight = str(value).rpartition(":")
            location = _relocate_input(location, saved_directory, directory)
            relocated["extra_loss"].append(location + separator + function_and_weight)
    return relocated


def _relocate_input(location: str, saved_directory: Path, directory: Path) -> str:
    saved_path = Path(location)
    if not saved_path.is_absolute():  # a URL, a backbone's name or a module
        return location
    new_path = rebase_path(saved_path, saved_directory, directory)
    has_moved = not saved_path.exists() and new_path.exists()
    if saved_path.is_relative_to(saved_directory) or has_moved:
        return str(new_path)
    return location


def read_saved_directory(directory: Path) -> Path | None:
    """Return where the run in `directory` was when it last wrote its config.json."""
    path = directory / CONFIG_FILE
    if not path.is_file():
        return None
    config = InputFile.from_path(path).parse_json(path.read_text("utf-8-sig", "replace"))
    output_path = config.get("output_path") if isinstance(config, dict) else None
    return Path(output_path) if output_path and isinstance(output_path, str) else None


def rebase_path(path: Path, old_directory: Path, new_directory: Path) -> Path:
    """Return the path that is to `new_directory` as `path` is to `old_directory`."""
    if path.anchor != old_directory.anchor:
        return path
    return Path(os.path.normpath(new_directory / path.relative_to(old_directory, walk_up=True)))
