"""Reading a user's input file, which is either on disk or a member of a tar shard."""

import gzip
import io
import json
import tarfile
import threading
import unicodedata
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path, PurePosixPath
from typing import IO, Any, NamedTuple

from stateplay_models.errors import UserError

MEBIBYTE = 2**20
MAX_PROMPT_BYTES = MEBIBYTE
MAX_TABLE_BYTES = 512 * MEBIBYTE
ARCHIVE_SUFFIXES = (".tar", ".tar.gz", ".tgz")
_ARCHIVE_ERRORS = (tarfile.TarError, EOFError, zlib.error, gzip.BadGzipFile)
_thread_state = threading.local()


class InputFile(NamedTuple):
    path: str  # absolute
    member: str = ""  # the name inside the tar archive at `path`; empty for a file on disk
    offset: int = 0  # of the member's data in the archive, in bytes
    size: int = 0  # of the member, in bytes

    @classmethod
    def from_path(cls, path: str | Path) -> InputFile:
        """Return the file on disk at a relative or absolute path."""
        return cls(make_absolute(path))

    @classmethod
    def from_name(cls, name: str) -> InputFile:
        """Return the file or archive member whose `name` property equals `name`."""
        for parent in Path(name).parents:
            if parent.name.lower().endswith(ARCHIVE_SUFFIXES) and parent.is_file():
                member_by_name = {member.name: member for member in list_archive(str(parent))}
                return member_by_name.get(name, cls(name))
        return cls(name)

    @property
    def name(self) -> str:
        return f"{self.path}/{self.member}" if self.member else self.path

    @property
    def suffix(self) -> str:
        return PurePosixPath(self.name).suffix.lower()

    def get_stat_signature(self) -> str:
        """Return "size:mtime:ctime". The ctime changes on any write, even by a copy that preserves the mtime."""
        stat = Path(self.path).stat()
        return f"{stat.st_size}:{stat.st_mtime_ns}:{stat.st_ctime_ns}"

    def is_unmodified_since(self, stat_signature: str) -> bool:
        """Compare only the size and mtime, since machines that share a mount may disagree on the ctime."""
        actual_size_and_mtime = self.get_stat_signature().rpartition(":")[0]
        return actual_size_and_mtime == stat_signature.rpartition(":")[0]

    @contextmanager
    def open(self) -> Iterator[IO[bytes]]:
        if not self.member:
            with Path(self.path).open("rb") as file:
                yield file
            return
        info = tarfile.TarInfo(self.member)
        info.offset_data = self.offset
        info.size = self.size
        if self.path.lower().endswith(".tar"):
            with tarfile.open(self.path) as archive:
                yield archive.fileobject(archive, info)
        else:
            yield io.BytesIO(self._decompress_member(info))

    def _decompress_member(self, info: tarfile.TarInfo) -> bytes:
        # Reopening a compressed tar decompresses it from the start, so each thread keeps its last archive open.
        archive_key = (self.path, self.get_stat_signature())
        if getattr(_thread_state, "archive_key", None) != archive_key:
            _thread_state.archive = tarfile.open(self.path)  # noqa: SIM115
            _thread_state.archive_key = archive_key
        return _thread_state.archive.extractfile(info).read()

    def read_bytes(self, max_bytes: int) -> bytes:
        size = self.size if self.member else Path(self.path).stat().st_size
        if size > max_bytes:
            raise UserError(
                f"{self.name} is larger than {max_bytes // MEBIBYTE} MiB, the limit for a file of its kind."
            )
        with self.open() as file:
            return file.read()

    def read_text(self, max_bytes: int, errors: str = "strict") -> str:
        """Decode the file as UTF-8, with or without a byte-order mark. `errors` is passed to `bytes.decode`."""
        try:
            text = self.read_bytes(max_bytes).decode("utf-8-sig", errors)
        except UnicodeDecodeError as error:
            raise UserError(f"{self.name} is not UTF-8 text (byte {error.start}). Save it as UTF-8.") from error
        if "\0" in text:  # valid UTF-8, but it would end up in a prompt or a path
            raise UserError(f"{self.name} contains NUL bytes. Save it as UTF-8 text, or restore it if it is corrupt.")
        return text

    def parse_json(self, text: str) -> Any:
        """Parse `text`, and name this file in the error."""
        try:
            return json.loads(text)
        except (ValueError, RecursionError) as error:
            raise UserError(f"{self.name} is not valid JSON: {error}.") from error


def make_absolute(path: str | Path) -> str:
    """Return the absolute path, without `..`, of the file that the operating system opens for `path`.

    A symlink is resolved only where `..` follows it: in a Hub download, symlinks point to files named by their hash.
    """
    resolved = Path()
    for part in Path(path).absolute().parts:
        if part != "..":
            resolved /= part
        elif resolved.is_symlink():
            resolved = resolved.resolve().parent
        else:
            resolved = resolved.parent
    return str(resolved)


def normalize_name(name: str) -> str:
    """Return a file name in Unicode NFC. macOS may store it decomposed (NFD)."""
    return unicodedata.normalize("NFC", name)


def list_archive(path: str) -> list[InputFile]:
    """List the files in a tar archive. Truncation is an error, since the missing part may hold its videos' tables."""
    members: dict[str, InputFile] = {}
    try:
        with tarfile.open(path) as archive:
            for info in archive:
                name = str(PurePosixPath(info.name))
                if info.isfile():
                    members[name] = InputFile(path, name, info.offset_data, info.size)
                elif not info.isdir():
                    target = members.get(str(PurePosixPath(info.linkname)))
                    if not info.islnk() or target is None:  # only a hard link to an earlier member is supported
                        raise UserError(f"{path}: {name} is a link. Pack the files themselves (tar --dereference).")
                    members[name] = target._replace(member=name)
            _validate_archive_end(archive)
    except _ARCHIVE_ERRORS as error:
        raise UserError(f"{path} is truncated, corrupt or not a tar file: {str(error).splitlines()[0]}") from error
    return list(members.values())


def _validate_archive_end(archive: tarfile.TarFile) -> None:
    """Require the end-of-archive block, since tarfile treats a missing or corrupt header as the end."""
    assert archive.fileobj
    archive.fileobj.seek(archive.offset)
    if archive.fileobj.read(tarfile.BLOCKSIZE) != bytes(tarfile.BLOCKSIZE):
        raise tarfile.ReadError("the end-of-archive block is missing")
    while archive.fileobj.read(MEBIBYTE):  # gzip verifies its checksum at the end of the stream
        pass
