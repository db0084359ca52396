"""The file lock that gives a cache or a run directory a single writer."""

import errno
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import filelock

from stateplay_models.errors import UserError

FLOCK_UNSUPPORTED_ERRNOS = (errno.ENOLCK, errno.EOPNOTSUPP)  # filelock itself falls back only on ENOSYS


@contextmanager
def hold_lock(path: Path, error_message: str) -> Iterator[None]:
    """Hold a lock on `path`, or raise a UserError with `error_message` if another process holds it.

    The system releases the lock if the process dies. Without flock, the lock is the existence of a file.
    """
    try:
        try:
            lock = filelock.FileLock(path).acquire(blocking=False)
        except OSError as error:
            if error.errno not in FLOCK_UNSUPPORTED_ERRNOS:
                raise
            path = path.with_suffix(".soft")  # the failed attempt has created a file at the original path
            lock = filelock.SoftFileLock(path).acquire(blocking=False)
    except filelock.Timeout:
        raise UserError(f"{error_message} If it was killed, on a file system without flock, delete {path}.") from None
    with lock:
        yield
