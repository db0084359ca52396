"""Builds in real processes. Set STATEPLAY_TEST_KILLS=20 for the full check."""

import multiprocessing
import os
import random
import runpy
import shutil
import signal
import socket
import subprocess
import sys
from pathlib import Path

import pytest
from processes import PRELOADED_MODULES
from recordings import write_numbered_video, write_recordings

from cache import open_cache
from stateplay_models.errors import UserError

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="needs SIGKILL and a fork server")

KILL_COUNT = int(os.environ.get("STATEPLAY_TEST_KILLS", 8))
SMALL_CLIP_FLAGS = ["--backbone", "tiny", "--height", "32", "--width", "32", "--num_frames", "9"]
TOOL = Path(__file__).parents[3] / "tools" / "build_cache.py"


def find_free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def launch_build(argv, rank_count, killed_rank=None, fatal_change=None, waits_for_all=False):
    """Run a build from a warm fork server. Without `waits_for_all`, kill the other ranks when one dies."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(PRELOADED_MODULES)
    world = {
        "WORLD_SIZE": rank_count,
        "LOCAL_WORLD_SIZE": rank_count,
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": find_free_port(),
    }
    processes = []
    for rank in range(rank_count):
        environment = {name: str(value) for name, value in (world | {"RANK": rank, "LOCAL_RANK": rank}).items()}
        given = {
            "argv": argv,
            "environment": environment,
            "fatal_change": fatal_change if rank == killed_rank else None,
        }
        processes.append(
            context.Process(
                target=runpy.run_path, args=(Path(__file__).parents[2] / "support" / "doomed_rank.py", {"given": given})
            )
        )
        processes[-1].start()
    try:
        if waits_for_all:
            for process in processes:
                process.join(120)
            return [process.exitcode for process in processes]
        for process in sorted(processes, key=lambda candidate: processes.index(candidate) != killed_rank):
            process.join(120)
            if process.exitcode:
                return process.exitcode
            assert process.exitcode == 0, "a rank hangs"
    finally:
        for process in processes:
            process.kill()
            process.join()
    return 0


@pytest.mark.parametrize("seed", range(KILL_COUNT))
def test_a_build_killed_at_any_moment_ends_as_a_clean_one_on_any_number_of_ranks(
    build, video_directory, read_contents, seed
):
    """Even seeds kill a first build; odd ones kill a build that adds, overwrites, prunes and stores tokens."""
    rng = random.Random(seed)
    (write_recordings(video_directory, 4, 17) / "metadata.csv").unlink()
    write_numbered_video(video_directory / "long.mp4", 81, tag=9, options={"g": "8"})
    previous = None
    if seed % 2:
        previous = read_contents(build(video_directory, "--visual_tokens", "derived"))
        write_numbered_video(video_directory / "added.mp4", 65, tag=10, options={"g": "8"})
        write_numbered_video(video_directory / "recording-000.mp4", 17, tag=11)
        (video_directory / "recording-001.mp4").unlink()
        shutil.copytree(build.path, build.with_name("earlier").path)
    clean = read_contents(build.with_name("clean")(video_directory))
    argv = [
        "--videos",
        str(video_directory),
        "--cache",
        str(build.path),
        *SMALL_CLIP_FLAGS,
        "--prune",
        "--visual_tokens",
        "stored",
    ]

    rank_count = rng.choice([1, 2])
    fatal_change = 400
    killed_rank = rng.randrange(rank_count)
    while True:
        fatal_change = rng.randrange(fatal_change)
        status = launch_build(argv, rank_count, killed_rank, fatal_change)
        if status:
            break
        shutil.rmtree(build.path)  # it finished before that moment came, so start again with an earlier one
        if previous:
            shutil.copytree(build.with_name("earlier").path, build.path)
    assert status == -signal.SIGKILL
    try:
        assert read_contents(open_cache(build.path)) in (previous, clean)
    except UserError as error:
        assert not previous and ("has not finished" in str(error) or "no cache" in str(error))

    assert launch_build(argv, rng.choice([1, 2])) == 0
    assert read_contents(open_cache(build.path)) == clean
    assert len(list(build.path.rglob("input_latents/c.*"))) == len(clean)


def test_a_error_on_the_main_rank_releases_the_others(build, video_directory):
    assert launch_build(
        ["--videos", str(video_directory), "--cache", str(build.path), *SMALL_CLIP_FLAGS],
        rank_count=2,
        waits_for_all=True,
    ) == [1, 0]


def test_accelerate_launch_shares_one_long_video_between_ranks(build, video_directory, read_contents):
    write_numbered_video(video_directory / "long.mp4", 161, options={"g": "8"})
    launcher = ["-m", "accelerate.commands.launch", "--multi_gpu", "--num_processes", "2", "--main_process_port"]
    command = [
        sys.executable,
        *launcher,
        find_free_port(),
        TOOL,
        "--videos",
        video_directory,
        "--cache",
        build.path,
        *SMALL_CLIP_FLAGS,
    ]
    process = subprocess.run(
        list(map(str, command)), capture_output=True, text=True, env=os.environ | {"CUDA_VISIBLE_DEVICES": ""}
    )
    assert process.returncode == 0 and process.stdout.count("Encoded 20 clips") == 1, process.stderr
    assert sorted(len(list(shard.glob("input_latents/c.*"))) for shard in build.path.glob("shards/*/")) == [8, 12]
    assert read_contents(open_cache(build.path)) == read_contents(build.with_name("clean")(video_directory))
