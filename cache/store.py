"""Reading and verifying a cache's bytes, from a directory or an fsspec URL."""

import io
import sys
from collections.abc import Iterator, Sequence
from http import HTTPStatus
from pathlib import Path

import numpy as np
lazy import fsspec
lazy import tenacity

from cache.format import BUILD_DIRECTORY, METADATA_FILE, Extent, Index, compute_digest
from cache.io.input_file import make_absolute
from cache.migrations import migrate_index
from cache.serialization import deserialize_index
from stateplay_models.errors import UserError

RETRY_SECONDS = 600


class NoCacheError(UserError):
    """There is no cache at the location."""


class CorruptionError(UserError):
    """Stored values are missing, or differ from those that were written."""


class Store:
    """The files of one cache. It holds no handle or connection, so it can be pickled and used after a fork."""

    def __init__(self, location: str | Path) -> None:
        self.is_local = "://" not in str(location)
        self.location = make_absolute(location) if self.is_local else str(location).rstrip("/")
        self.retries_enabled = True
        self._has_server_responded = False

    def read_index(self) -> Index:
        """Return the index of a complete cache, or raise."""
        index = self.find_index()
        if index and index.is_complete:
            return index
        has_build_directory = self.is_local and Path(self.location, BUILD_DIRECTORY).exists()
        if index or has_build_directory:
            raise UserError(f"The build of {self.location} has not finished. Wait for it, or run build_cache again.")
        raise NoCacheError(f"There is no cache at {self.location}. Create one with build_cache.")

    def find_index(self) -> Index | None:
        """Return the index, complete or not, or None if there is none."""
        try:
            with self._open_file(METADATA_FILE) as file:
                document = file.read()
        except FileNotFoundError, NotADirectoryError:
            return None
        return migrate_index(deserialize_index(document, self.location))

    def read(self, extent: Extent) -> np.ndarray:
        values = np.empty(extent.shape, extent.dtype)
        self.read_into(extent, values)
        return values

    def read_into(self, extent: Extent, out: np.ndarray) -> None:
        """Fill the contiguous array `out`. Reading and hashing both release the GIL, so threads run in parallel."""
        with self._open_chunk(extent.path) as file:
            _read_extent(file, extent, out)

    def read_from_one_file(self, extents: Sequence[Extent]) -> Iterator[np.ndarray]:
        """Yield the values of extents that have the same path, opening or downloading it once."""
        with self._open_chunk(extents[0].path) as file:
            for extent in extents:
                values = np.empty(extent.shape, extent.dtype)
                _read_extent(file, extent, values)
                yield values

    def _open_chunk(self, path: str) -> io.BufferedIOBase:
        try:
            return self._open_file(path)
        except FileNotFoundError:
            raise CorruptionError(f"{path} is missing") from None

    def _open_file(self, path: str) -> io.BufferedIOBase:
        if self.is_local:
            return open(f"{self.location}/{path}", "rb")  # noqa: PTH123
        return io.BytesIO(self._download_file(path))

    def _download_file(self, path: str) -> bytes:
        def print_first_retry(attempt: tenacity.RetryCallState) -> None:
            if attempt.attempt_number == 1 and attempt.outcome:
                print(f"Retrying {self.location}/{path}: {attempt.outcome.exception()}", file=sys.stderr)

        # The protocol's own retries end within a second. botocore's can be raised, but they share a quota that a few
        # reading threads exhaust.
        call_with_retries = tenacity.Retrying(
            retry=tenacity.retry_if_exception(self._should_retry),
            wait=tenacity.wait_random_exponential(0.5, max=10),
            stop=tenacity.stop_after_delay(RETRY_SECONDS),
            before_sleep=print_first_retry,
            reraise=True,
        )
        try:
            # fsspec keeps one file system per process, which makes this cheap, and safe in forked workers.
            file_system, root = fsspec.core.url_to_fs(self.location)
            content = call_with_retries(file_system.cat_file, f"{root}/{path}")
        except FileNotFoundError:
            raise
        except Exception as error:  # each protocol's library has its own exception types
            raise UserError(f"Cannot read {self.location}/{path}: {error}") from error
        self._has_server_responded = True
        return content

    def _should_retry(self, error: BaseException) -> bool:
        """Until a read has succeeded, only server errors are retried, so that a wrong address fails at once."""
        if not self.retries_enabled or not isinstance(error, Exception):
            return False
        if isinstance(error, FileNotFoundError | PermissionError):
            return False
        return self._has_server_responded or _get_http_status(error) >= HTTPStatus.INTERNAL_SERVER_ERROR


def _get_http_status(error: Exception) -> int:
    """Return the status of the response that caused `error`, or 0 if there was none."""
    botocore_response = getattr(error.__cause__, "response", None)  # s3fs wraps botocore's error in an OSError
    if isinstance(botocore_response, dict):
        return botocore_response.get("ResponseMetadata", {}).get("HTTPStatusCode", 0)
    return getattr(error, "status", 0)


def _read_extent(file: io.BufferedIOBase, extent: Extent, out: np.ndarray) -> None:
    file.seek(extent.offset)
    byte_count = file.readinto(out.data.cast("B"))
    if byte_count < out.nbytes:
        raise CorruptionError(f"{extent.path} is truncated")
    if compute_digest(out) != extent.digest:
        raise CorruptionError(f"{extent.path} does not match its digest")
