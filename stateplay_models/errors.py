"""The exception for invalid user input, and how every command reports it."""

import io
import sys
from collections.abc import Iterator
from contextlib import contextmanager

INTERRUPTED_EXIT_CODE = 130  # 128 + SIGINT, as shells report it


class UserError(Exception):
    """An invalid flag or input file. The message names the cause and the remedy."""


@contextmanager
def report_user_errors() -> Iterator[None]:
    """Exit with a non-zero code and no traceback on a UserError, an OSError or Ctrl-C."""
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")  # a redirected Windows console cannot encode all Unicode
    try:
        yield
    except (UserError, OSError) as error:
        print(f"error: {error}", file=sys.stderr)
        raise SystemExit(1) from None
    except KeyboardInterrupt:
        raise SystemExit(INTERRUPTED_EXIT_CODE) from None
