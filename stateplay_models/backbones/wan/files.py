"""Locating Wan2.2-TI2V-5B's files: in a directory, under $STATEPLAY_BASE_MODEL, or on the Hugging Face Hub."""

import os
from collections.abc import Iterator
from pathlib import Path

lazy from huggingface_hub import get_hf_file_metadata, hf_hub_download, hf_hub_url, try_to_load_from_cache

from stateplay_models.errors import UserError

REPOSITORY = "Wan-AI/Wan2.2-TI2V-5B"
# DiffSynth downloads the text tokenizer, the VAE and T5 from these repositories, into sibling directories.
TOKENIZER_REPOSITORY = "Wan-AI/Wan2.1-T2V-1.3B"
CONVERTED_REPOSITORY = "DiffSynth-Studio/Wan-Series-Converted-Safetensors"
BASE_VARIABLE = "STATEPLAY_BASE_MODEL"

DIT_SHARDS = [f"diffusion_pytorch_model-{number:05}-of-00003.safetensors" for number in (1, 2, 3)]
DIT_CONFIG = "config.json"
VAE = "Wan2.2_VAE.pth"
TEXT_ENCODER = "models_t5_umt5-xxl-enc-bf16.pth"
TEXT_TOKENIZER = "google/umt5-xxl"
VOCABULARY = f"{TEXT_TOKENIZER}/tokenizer.json"
UNSUPPORTED_LAYOUT_PATTERNS = {
    "diffusers": ("model_index.json", "transformer/config.json", "transformer/*.safetensors"),
    "ComfyUI": ("split_files", "diffusion_models", "models/diffusion_models", "wan2.2_ti2v_5B_*.safetensors"),
}

DOWNLOAD_HINT = (
    f"Download it with `hf download {REPOSITORY} --local-dir DIR`, then pass --backbone DIR or set {BASE_VARIABLE}=DIR."
)


class WanFiles:
    """Locates each file on demand, so a command needs only the files that it reads."""

    def __init__(self, directory: Path | None) -> None:
        self.directory: Path | None = None  # with None, files come from the Hub
        location = directory or os.environ.get(BASE_VARIABLE)
        if location:
            self.directory = Path(location).expanduser().resolve()
            if (self.directory / REPOSITORY).is_dir():  # the root of DiffSynth's downloads
                self.directory = self.directory / REPOSITORY

    def find(self, name: str) -> Path:
        """Return the local path of the repository's file `name`."""
        if self.directory is None:
            return _download_file(name)
        for path in _list_candidate_paths(self.directory, name):
            if path.is_file():
                return path
        _reject_unsupported_layout(self.directory)
        raise UserError(f"The backbone file {self.directory / name} is missing. {DOWNLOAD_HINT}")

    def iter_dit_shards(self) -> Iterator[Path]:
        """Yield the DiT's files lazily, so that a caller that stops early downloads no more."""
        if self.directory is not None:
            local_shards = sorted(self.directory.glob("diffusion_pytorch_model*.safetensors"))
            if local_shards:
                return iter(local_shards)
        return map(self.find, DIT_SHARDS)


def _list_candidate_paths(directory: Path, name: str) -> list[Path]:
    """Return the file's path in the original layout, then its paths in DiffSynth's."""
    download_root = directory.parent.parent
    converted_name = Path(name).with_suffix(".safetensors")
    paths = [directory / name, directory / converted_name, download_root / CONVERTED_REPOSITORY / converted_name]
    if name == VOCABULARY:
        paths.append(directory.parent / Path(TOKENIZER_REPOSITORY).name / name)
    return paths


def _reject_unsupported_layout(directory: Path) -> None:
    for layout, patterns in UNSUPPORTED_LAYOUT_PATTERNS.items():
        for pattern in patterns:
            if any(directory.glob(pattern)):
                raise UserError(
                    f"{directory} contains Wan in {layout}'s layout, which is not supported. "
                    f"The original files are required. {DOWNLOAD_HINT}"
                )


def _download_file(name: str) -> Path:
    """Return a file of the Hub's repository. A file that is already cached needs no request."""
    cached_path = try_to_load_from_cache(REPOSITORY, name)
    if isinstance(cached_path, str):
        return Path(cached_path)
    revision = _find_cached_revision()
    try:
        # This request fails after one timeout. The download alone would retry it for over six minutes, silently.
        get_hf_file_metadata(hf_hub_url(REPOSITORY, name, revision=revision))
        return Path(hf_hub_download(REPOSITORY, name, revision=revision))
    except Exception as error:  # the Hub client's network errors share no base class
        cause = str(error).strip().partition("\n")[0]
        raise UserError(f"Could not download {name} from {REPOSITORY}: {cause}\n{DOWNLOAD_HINT}") from error


def _find_cached_revision() -> str | None:
    """Return the revision of the weights that are already cached, so that all files come from one revision."""
    for name in (*DIT_SHARDS, VAE, TEXT_ENCODER):
        cached_path = try_to_load_from_cache(REPOSITORY, name)
        if isinstance(cached_path, str):
            return Path(cached_path).parent.name
    return None
