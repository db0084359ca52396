"""Reading, writing and verifying tensors in `.safetensors`, `.pt` and `.pth` files.

A file's description is the JSON object that the trainer saves about it: in the header of a safetensors file, or
in a `.json` file beside a `.pt` file.
"""

import json
import pickle
import zipfile
from collections import OrderedDict
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import torch
import xxhash
from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file, save_file
from torch import Tensor

from stateplay_models.errors import UserError

FORMAT_VERSION = 2  # of tokenizers, checkpoints and run directories
VERSION_KEY = "format_version"
METADATA_KEY = "stateplay_trainer"
DIGEST_KEY = "tensors_digest"

DIGEST_CHUNK_SIZE = (
    2**18
)  # values per chunk of `compute_tensor_digest`: few enough to convert and hash within the CPU's cache
MAX_LISTED_DIFFERENCES = 3


class NewerFormatError(UserError):
    """A later release wrote the file."""


def read_weights(path: Path) -> dict[str, Tensor]:
    """Return the file's tensors, memory-mapped on the CPU. No code in a pickle is run."""
    with _report_unreadable_file(path):
        if path.suffix == ".safetensors":
            return load_file(path)
        tensors = torch.load(path, map_location="cpu", weights_only=True, mmap=True)
    if not isinstance(tensors, dict) or not all(isinstance(value, Tensor) for value in tensors.values()):
        raise UserError(f"{path} is not a state dict: it must map names to tensors.")
    return tensors


def read_trained_weights(path: Path) -> dict[str, Tensor]:
    """Read a tokenizer, a checkpoint or a shard of a state, and raise UserError if it is corrupt."""
    tensors = read_weights(path)
    corruption = _find_corruption(path, tensors)
    if corruption:
        raise UserError(f"{path} is corrupt: {corruption}. Copy it again, or use an earlier one.")
    return tensors


def write_tensors(tensors: dict[str, Tensor], path: Path, description: str | None = None) -> None:
    """Write a safetensors file, with the tensors' digest and `description` in its header."""
    header = {"format": "pt", DIGEST_KEY: compute_bytes_digest(tensors)}
    if description:
        header[METADATA_KEY] = description

    # safetensors renames a private temporary file to `path`, so the permissions of the umask must be restored.
    path.touch()
    default_mode = path.stat().st_mode
    try:
        save_file(tensors, path, header)
    except SafetensorError as error:  # such as a full disk
        raise OSError(f"Could not write {path}: {error}") from error
    if path.stat().st_mode != default_mode:
        with suppress(PermissionError):  # a file system without permission bits
            path.chmod(default_mode)


def write_state_dict(tensors: dict[str, Tensor], path: Path, embedded: dict[str, Any]) -> None:
    """Write a state dict that `load_state_dict` accepts. `embedded` goes in its `_metadata`, and survives a copy."""
    state_dict: Any = OrderedDict(tensors)
    state_dict._metadata = {METADATA_KEY: embedded}
    with path.open("wb") as file:
        torch.save(state_dict, file)


def read_embedded(path: Path) -> dict[str, Any]:
    """Return the metadata in a safetensors file's header, or what `write_state_dict` embedded."""
    if path.suffix != ".safetensors":
        torch_metadata = getattr(read_weights(path), "_metadata", {})
        return torch_metadata.get(METADATA_KEY, {})
    with _report_unreadable_file(path), safe_open(path, "pt") as file:
        return file.metadata() or {}


def read_description(path: Path) -> dict[str, Any]:
    """Return the description of the weights file at `path`, or an empty dict if it has none."""
    json_path = path.with_suffix(".json")
    text: str | bytes | None = json_path.read_bytes() if json_path.is_file() else None
    if path.suffix == ".safetensors" or not path.is_file():  # `read_embedded` reports a missing file
        text = read_embedded(path).get(METADATA_KEY, text)
    if not text:
        return {}
    return parse_description(text, json_path)


def parse_description(text: str | bytes, source: Path) -> dict[str, Any]:
    """Parse a JSON object and validate its format version. Errors name `source`."""
    try:
        description = json.loads(text)
    except ValueError as error:
        raise UserError(f"{source} is not valid JSON ({error}).") from error
    version = description.get(VERSION_KEY) if isinstance(description, dict) else None
    if not isinstance(version, int):
        raise UserError(f"{source} was not written by stateplay-trainer: it has no {VERSION_KEY}.")
    if version > FORMAT_VERSION:
        raise NewerFormatError(f"{source} has format version {version}. Upgrade stateplay-trainer.")
    return description


@contextmanager
def report_invalid_description(path: Path) -> Iterator[None]:
    """Convert the error of a missing, unknown or malformed key in the description of `path` to a UserError."""
    try:
        yield
    except (AttributeError, KeyError, TypeError) as error:
        cause = f"missing key {error}" if isinstance(error, KeyError) else str(error)
        raise UserError(
            f"The settings saved with {path} are invalid: {cause}. "
            "If a later release wrote them, upgrade stateplay-trainer. If they were edited, restore the original."
        ) from error


def describe_shape_differences(actual: dict[str, Tensor], expected: dict[str, Tensor]) -> str:
    """Describe why `actual` would not load strictly into `expected`. Return an empty string if it would."""
    differences = [f"{name} is missing" for name in expected if name not in actual]
    differences += [f"{name} is unexpected" for name in actual if name not in expected]
    for name, tensor in expected.items():
        if name in actual and actual[name].shape != tensor.shape:
            differences.append(f"{name} is {list(actual[name].shape)}, not {list(tensor.shape)}")

    listed = differences[:MAX_LISTED_DIFFERENCES]
    omitted_count = len(differences) - len(listed)
    if omitted_count > 0:
        listed.append(f"and {omitted_count} more")
    return "; ".join(listed)


def compute_tensor_digest(tensors: Iterable[tuple[str, Tensor]]) -> str:
    """Hash names, shapes and values. The order of the tensors and a lossless change of dtype have no effect."""
    entries = [f"{name}{tuple(tensor.shape)}{_hash_float32_values(tensor)}" for name, tensor in tensors]
    return xxhash.xxh3_128_hexdigest("".join(sorted(entries)).encode())


def compute_bytes_digest(tensors: Mapping[str, Tensor]) -> str:
    """Hash the stored bytes of CPU tensors, so that any flipped bit changes the result. Hashing releases the GIL."""
    digest = xxhash.xxh3_128()
    for name, tensor in sorted(tensors.items()):
        digest.update(f"{name}{tuple(tensor.shape)}{tensor.dtype}".encode())
        if tensor.numel() > 0:
            raw_bytes = tensor.detach().contiguous().view(-1).view(torch.uint8)
            digest.update(raw_bytes.numpy().data)
    return digest.hexdigest()


def _hash_float32_values(tensor: Tensor) -> str:
    digest = xxhash.xxh3_128()
    values = tensor.detach().cpu().contiguous().view(-1)
    for chunk in values.split(DIGEST_CHUNK_SIZE):
        digest.update(chunk.float().numpy().data)
    return digest.hexdigest()


def _find_corruption(path: Path, tensors: dict[str, Tensor]) -> str | None:
    """Describe the first sign that `tensors`, read from `path`, are corrupt. Return None if there is none."""
    expected_digest = read_embedded(path).get(DIGEST_KEY) or read_description(path).get(DIGEST_KEY)
    if expected_digest:
        if compute_bytes_digest(tensors) != expected_digest:
            return "its tensors do not match their digest"
        return None

    # Files of other programs, and of format version 1, have no digest.
    for name, tensor in tensors.items():
        if not _is_finite(tensor):
            return f"{name} is not finite"
    is_version_1_tokenizer = path.suffix == ".pt" and bool(read_description(path))
    if is_version_1_tokenizer:
        with zipfile.ZipFile(path) as archive:
            if archive.testzip() is not None:
                return "it does not match its checksums"
    return None


def _is_finite(tensor: Tensor) -> bool:
    is_float8 = tensor.itemsize == 1  # which has no aminmax
    if not tensor.is_floating_point() or is_float8 or tensor.numel() == 0:
        return True
    extremes = torch.stack(tensor.aminmax())
    return bool(extremes.isfinite().all())


@contextmanager
def _report_unreadable_file(path: Path) -> Iterator[None]:
    if not path.is_file():
        raise UserError(f"There is no weights file at {path}.")
    try:
        yield
    except (SafetensorError, pickle.UnpicklingError, RuntimeError, OSError, EOFError, ValueError, LookupError) as error:
        cause = str(error).partition("\n")[0]
        raise UserError(f"{path} is corrupt or is not a file of weights ({cause}).") from error
