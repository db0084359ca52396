"""Replacing a command's earlier output, and never a file that it did not write.

An image or a video is recognized by a tag in its metadata. Other files are recognized by their digest in a manifest.
"""

import hashlib
import tempfile
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from cache.io.atomic import write_text
from stateplay_models.errors import UserError


def is_replaceable(path: Path, is_generated: Callable[[Path], bool]) -> bool:
    """Return whether `path` is absent, an empty file, or a file that `is_generated` accepts."""
    if not path.exists(follow_symlinks=False):
        return True
    return path.is_file() and (path.stat().st_size == 0 or is_generated(path))


def require_replaceable(path: Path, is_generated: Callable[[Path], bool], flag: str = "--output") -> None:
    if not is_replaceable(path, is_generated):
        raise UserError(
            f"{path} exists, and is not recognized as an unmodified output of this command. "
            f"Choose another {flag}, or move or delete that file."
        )


@contextmanager
def create_staging_directory(output_directory: Path) -> Iterator[Path]:
    """Yield a temporary directory whose files can be renamed into `output_directory`."""
    output_directory.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".partial-", dir=output_directory) as staging_directory:
        yield Path(staging_directory)


@dataclass(frozen=True)
class Manifest:
    """A hidden file with the SHA-256 digests of a group of output files in its directory."""

    path: Path

    @classmethod
    def locate(cls, main_file: Path) -> Manifest:
        """Return the manifest of the group whose main file is `main_file`. It need not exist."""
        return cls(main_file.with_name(f".{main_file.name}.manifest"))

    def contains(self, file: Path) -> bool:
        return file.is_file() and _compute_digest(file) in self._read_digests()

    def publish(self, staged_files: Sequence[Path], replaced_files: Collection[Path]) -> None:
        """Move `staged_files` into the manifest's directory, and delete the `replaced_files` that none replaces."""
        new_digests = {_compute_digest(file) for file in staged_files}
        # Both generations are listed until the end, so that the files of an interrupted call stay recognizable.
        self._write_digests(self._read_digests() | new_digests)
        old_digests = {_compute_digest(file) for file in replaced_files if file.is_file()}
        staged_names = {file.name for file in staged_files}
        for file in replaced_files:
            if file.name not in staged_names:
                file.unlink(missing_ok=True)
        for file in staged_files:
            file.replace(self.path.with_name(file.name))
        self._write_digests((self._read_digests() - old_digests) | new_digests)

    def _read_digests(self) -> set[str]:
        if not self.path.is_file():
            return set()
        return set(self.path.read_text(encoding="ascii", errors="replace").split())

    def _write_digests(self, digests: set[str]) -> None:
        if digests:
            write_text(self.path, "".join(f"{digest}\n" for digest in sorted(digests)))
        else:
            self.path.unlink(missing_ok=True)


def _compute_digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
