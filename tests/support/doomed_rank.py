"""One rank of a build, which kills itself just before its n-th change to the cache. Run by test_ranks.py."""

import itertools
import os
import signal
import sys

from cache.builder import cli as build_cli
from cache.builder import encode as encoding

MUTATING_EVENTS = ("os.mkdir", "os.rename", "os.remove", "os.rmdir")


def build_until_killed(argv, environment, fatal_change):
    """`fatal_change` is the index of the change at which the process dies, or None."""
    os.environ.update(environment)
    encoding.SHARD_CLIPS = 3
    change_indices = itertools.count()
    cache_directory = argv[argv.index("--cache") + 1]

    def is_change(event, arguments):
        if event != "open":
            return event in MUTATING_EVENTS
        path, _, open_flags = arguments
        return open_flags & (os.O_WRONLY | os.O_RDWR) and str(path).startswith(cache_directory)

    def kill_at_fatal_change(event, arguments):
        if is_change(event, arguments) and next(change_indices) == fatal_change:
            os.kill(os.getpid(), signal.SIGKILL)

    sys.addaudithook(kill_at_fatal_change)
    build_cli.main(argv)


build_until_killed(**globals()["given"])
