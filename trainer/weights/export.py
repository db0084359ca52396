"""Exporting the weights files that users load: checkpoints and tokenizers."""

from dataclasses import dataclass, replace
from pathlib import Path

from torch import Tensor

from cache.io.atomic import write_atomically, write_text
from cache.io.progress import print_line
from stateplay_models.tokenizer.loading import TOKENIZER_PREFIX
from stateplay_models.weight_files import (
    DIGEST_KEY,
    compute_bytes_digest,
    read_description,
    write_state_dict,
    write_tensors,
)
from trainer.weights.metadata import CheckpointMetadata
from trainer.weights.parameters import extract_module_tensors

TOKENIZER_FILE_NAME = "transition_tokenizer.pt"  # the file name of the latest tokenizer
STEP_FILE_PATTERNS = ("step-*.safetensors", "transition_tokenizer-step-*.pt")  # glob patterns of the files of one step
NEEDED_BY_DIRECTORY = "needed-by"  # has a text file for each weights file that another run depends on


@dataclass(frozen=True)
class WeightsExporter:
    """Writes a run's weights files. A tokenizer that the run trains goes in its own files and in the checkpoint."""

    directory: Path
    metadata: CheckpointMetadata
    last_step: int | None = None  # the step at which the run ends

    def list_paths(self, step: int) -> list[Path]:
        """Return the paths of the weights files for `step`."""
        paths = []
        if self.metadata.tokenizer:
            paths.append(self.directory / TOKENIZER_FILE_NAME)
            paths.append(_get_tokenizer_path(self.directory, step))
        if self.metadata.has_checkpoint:
            paths.append(self.directory / f"step-{step}.safetensors")
        return paths

    def write(
        self, tensors: dict[str, Tensor], step: int, validation_metrics: dict[str, float], is_diverging: bool = False
    ) -> None:
        """Write the files of `step`. Only the latest tokenizer is ever overwritten, and not if `is_diverging`."""
        is_final = step == self.last_step
        metadata = replace(self.metadata, step=step, validation_metrics=validation_metrics, is_final=is_final)
        for path in self.list_paths(step):
            is_replaceable = path.name == TOKENIZER_FILE_NAME and not is_diverging
            if path.exists() and not is_replaceable:
                continue
            write_file = _write_tokenizer if path.suffix == ".pt" else _write_checkpoint
            write_file(self._select_tensors(tensors, path), metadata, path)

    def _select_tensors(self, tensors: dict[str, Tensor], path: Path) -> dict[str, Tensor]:
        """Return the tensors that belong in the file at `path`. A checkpoint omits a frozen tokenizer."""
        if path.suffix == ".pt":
            return extract_module_tensors(tensors, TOKENIZER_PREFIX)
        if self.metadata.tokenizer:
            return tensors
        return {name: tensor for name, tensor in tensors.items() if not name.startswith(TOKENIZER_PREFIX)}


def get_needed_by_path(path: Path) -> Path:
    """Return the path of the text file that lists the runs which depend on the weights at `path`."""
    return (path.parent / NEEDED_BY_DIRECTORY / path.name).with_suffix(".txt")


def mark_needed(path: Path, run_directory: Path) -> None:
    """Record that the run in `run_directory` depends on the weights at `path`, so --keep_checkpoints keeps them."""
    is_in_a_run = path.is_file() and (path.parent / "config.json").exists()
    if not is_in_a_run:
        return
    description = read_description(path)
    if not description:
        return
    if path.name == TOKENIZER_FILE_NAME:  # later saves overwrite it, so its numbered copy is the one to keep
        path = _get_tokenizer_path(path.parent, description.get("step", 0))

    needed_by_path = get_needed_by_path(path)
    try:
        needed_by_path.parent.mkdir(exist_ok=True)
        with needed_by_path.open("a", encoding="utf-8", errors="backslashreplace") as file:
            file.write(f"{run_directory}\n")
    except OSError as error:
        print_line(
            f"{path} cannot be marked as needed ({error.strerror}). If its run uses --keep_checkpoints, copy it."
        )


def _get_tokenizer_path(directory: Path, step: int) -> Path:
    return directory / f"transition_tokenizer-step-{step}.pt"


def _write_checkpoint(tensors: dict[str, Tensor], metadata: CheckpointMetadata, path: Path) -> None:
    with write_atomically(path) as temporary_path:
        write_tensors(tensors, temporary_path, metadata.to_text())


def _write_tokenizer(tensors: dict[str, Tensor], metadata: CheckpointMetadata, path: Path) -> None:
    """Write the state dict and its JSON file. The JSON file is in place first."""
    digest = compute_bytes_digest(tensors)
    copies = {name: tensor.clone() for name, tensor in tensors.items()}  # torch would save a view's entire storage
    with write_atomically(path) as temporary_path:
        write_state_dict(copies, temporary_path, {DIGEST_KEY: digest, "training_clips": metadata.training_clips})
        write_text(path.with_suffix(".json"), metadata.to_text(tensors_digest=digest))
