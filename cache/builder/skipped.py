"""Reporting the recordings that give no clip."""

import sys
from collections.abc import Sequence

from cache.format import SkippedRecording
from cache.report import describe_skipped
from stateplay_models.errors import UserError

MAX_LISTED_RECORDINGS = 50


def describe_error(error: Exception) -> str:
    """Return the cause of a skipped recording."""
    if isinstance(error, FileNotFoundError):
        return f"{error.filename} does not exist"
    return str(error)


def print_skipped(skipped: Sequence[SkippedRecording]) -> None:
    for line in describe_skipped(skipped, MAX_LISTED_RECORDINGS):
        print(line, file=sys.stderr)


def create_no_clips_error(skipped: Sequence[SkippedRecording]) -> UserError:
    lines = ["No recording gives a clip.", *describe_skipped(skipped, MAX_LISTED_RECORDINGS)]
    return UserError("\n".join(lines))
