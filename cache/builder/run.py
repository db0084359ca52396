"""A build from start to end. The main rank plans, all ranks encode, and the main rank publishes the index."""

import errno
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from cache.builder.build_plan import create_build_plan, print_build_plan, validate_skipped_count
from cache.builder.cli import BuildSettings
from cache.builder.encode import encode_work
from cache.builder.index import publish_build
from cache.builder.prepare import prepare_directory, remove_tokens_if_derived, resolve_weights
from cache.builder.work import EncodeFailures, EncodeWork
from cache.format import BUILD_DIRECTORY, LOCK_FILE, METADATA_FILE, STAT_CACHE_FILE
from cache.io.lock import hold_lock
from cache.runtime.ranks import Ranks
from cache.store import Store
from stateplay_models.errors import UserError


def build_cache(settings: BuildSettings) -> None:
    ranks = Ranks(settings.device)
    try:
        if ranks.is_main:
            _run_main_rank(settings, ranks)
        else:
            work = ranks.broadcast(None)
            _encode_on_all_ranks(work, ranks)
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT):
            raise
        raise UserError(
            f"The disk of {settings.cache} is full. Finished clips are kept: free some space or pass "
            "--visual_tokens derived, and run the build again."
        ) from error
    finally:
        ranks.close()


def _run_main_rank(settings: BuildSettings, ranks: Ranks) -> None:
    with ExitStack() as stack:
        work = None
        try:
            root = Path(Store(settings.cache).location)
            _validate_cache_directory(root)
            if not settings.dry_run:
                stack.enter_context(_lock_cache_directory(root))
            plan = create_build_plan(settings, root, ranks.core_count)
            print_build_plan(plan)
            if not settings.dry_run:
                plan = resolve_weights(plan, ranks.device)
                plan = remove_tokens_if_derived(plan)
                work = prepare_directory(plan, ranks.device)
        finally:
            ranks.broadcast(work)  # None, after an error or in a dry run, lets the other ranks exit

        skipped = plan.skipped
        if work:
            start_time = time.monotonic()
            failures = _encode_on_all_ranks(work, ranks)
            encode_seconds = time.monotonic() - start_time
            skipped = publish_build(plan, work, failures, encode_seconds).skipped
        validate_skipped_count(plan, skipped)


def _encode_on_all_ranks(work: EncodeWork | None, ranks: Ranks) -> EncodeFailures:
    """Encode this rank's part of the work, and return the failures of all ranks."""
    if work is None or work.is_empty:
        return {}
    if not (work.root / METADATA_FILE).exists():
        raise UserError(f"Rank {ranks.index} cannot see {work.root}. All machines need it and the videos at one path.")
    local_work = work.select_for_rank(ranks.index, ranks.count)
    local_failures = encode_work(local_work, ranks.device, ranks.core_count, show_progress=ranks.is_main)
    failures: EncodeFailures = {}
    for rank_failures in ranks.all_gather(local_failures):
        failures |= rank_failures
    return failures


def _validate_cache_directory(root: Path) -> None:
    """Raise unless `root` is a cache, an empty directory or absent."""
    is_cache = (root / BUILD_DIRECTORY).is_dir() or Store(root).find_index() is not None
    if is_cache or not root.exists():
        return
    if not root.is_dir() or any(path.name != "lost+found" for path in root.iterdir()):
        raise UserError(f"--cache {root} holds other files. Pass a new or empty directory.")


@contextmanager
def _lock_cache_directory(root: Path) -> Iterator[None]:
    """Create the directory and hold its lock. A first build that fails before it writes leaves nothing behind."""
    root_existed = root.exists()
    (root / BUILD_DIRECTORY).mkdir(parents=True, exist_ok=True)
    with hold_lock(root / LOCK_FILE, f"Another build is writing {root}. Wait for it to end."):
        try:
            yield
        finally:
            has_written = (root / STAT_CACHE_FILE).exists() or (root / METADATA_FILE).exists()
            if not has_written:
                with suppress(OSError):
                    (root / LOCK_FILE).unlink(missing_ok=True)
                    (root / BUILD_DIRECTORY).rmdir()
                    if not root_existed:
                        root.rmdir()
