"""Ranks as a scheduler starts them, with no launcher to kill the survivors."""

import os
import shutil
import signal
import socket
import subprocess
import sys
from contextlib import suppress
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import faults
import pytest
from processes import run_two_ranks, wait_until
from recordings import write_recordings
from runs import World, assert_identical, load_weights, read_log_lines

from cache import open_cache
from cache.runtime.launch import configure_distributed_environment
from stateplay_models.errors import UserError

pytestmark = [
    pytest.mark.skipif(sys.platform != "linux", reason="needs POSIX signals"),
    pytest.mark.xdist_group("srun"),
]
ROOT = Path(__file__).parents[3]
SIX_STEPS = {"max_train_steps": 6, "save_steps": 100, "val_steps": 4}


def srun(command, first_faults=(), second_faults=()):
    """Run the command on two ranks, and return their results."""
    return run_two_ranks(
        partial(faults.train_with_faults, command, *first_faults),
        partial(faults.train_with_faults, command, *second_faults),
    )


def at_step(step, function, *args):
    """Return the list of faults that calls `function(*args)` before `step`."""
    return [partial(faults.call_before_step, step, partial(function, *args))]


def get_exit_codes(results):
    return [result.exit_code for result in results]


def get_newest_state_name(run):
    return max(path.name for path in run.glob("state-*"))


@pytest.fixture(scope="module")
def uninterrupted_weights(world, tmp_path_factory):
    run = tmp_path_factory.mktemp("uninterrupted")
    assert get_exit_codes(srun(world.command("stage1", run, **SIX_STEPS))) == [0, 0]
    return load_weights(run, 6)


def test_signals_and_failures_on_one_rank_stop_both_with_a_state_that_resumes_exactly(
    world, uninterrupted_weights, tmp_path
):
    error = UserError("A chunk is lost.")
    evaluate = "trainer.objectives.tokenizer.TokenizerObjective.evaluate"
    read_field = "trainer.data.dataset.RunData.read_field"
    command = world.command("stage1", tmp_path, **SIX_STEPS)
    for rank_faults, saved_step, exit_code in [
        ({"second_faults": at_step(1, signal.raise_signal, signal.SIGHUP)}, 1, 128 + signal.SIGHUP),
        ({"first_faults": at_step(2, signal.raise_signal, signal.SIGUSR1)}, 2, 128 + signal.SIGUSR1),
        ({"second_faults": at_step(4, faults.raise_from, evaluate, error)}, 4, 1),
        ({"first_faults": at_step(6, faults.raise_from, read_field, error)}, 5, 1),
    ]:
        results = srun(command, **rank_faults)
        assert get_exit_codes(results) == [exit_code, exit_code], results
        assert get_newest_state_name(tmp_path) == f"state-{saved_step}"
        for result in results:
            assert ("A chunk is lost." in result.stderr) == (exit_code == 1)
            assert "Traceback" not in result.stderr
    assert get_exit_codes(srun(command)) == [0, 0]
    assert_identical(load_weights(tmp_path, 6), uninterrupted_weights)


def test_a_failed_save_on_one_rank_ends_both_with_its_cause_and_publishes_nothing(world, tmp_path):
    write_tensors = "trainer.checkpoint.sharded_state.write_tensors"
    fill_disk = partial(faults.raise_from, write_tensors, OSError("No space left"))
    first, second = srun(world.command("stage1", tmp_path, **SIX_STEPS), second_faults=[fill_disk])
    assert (first.exit_code, second.exit_code) == (1, 1)
    assert "error: Another rank could not save: No space left" in first.stderr
    assert "error: No space left" in second.stderr
    assert "Traceback" not in first.stderr + second.stderr
    assert not [*tmp_path.glob("state-*"), *tmp_path.glob("*.pt")]


def test_the_death_of_a_rank_ends_the_other_and_the_last_state_resumes_exactly(world, uninterrupted_weights, tmp_path):
    # The save of step 4 waits for that of step 2, so a complete state exists when the rank dies.
    command = world.command("stage1", tmp_path, **SIX_STEPS | {"save_steps": 2})
    survivor, killed = srun(command, second_faults=at_step(5, signal.raise_signal, signal.SIGKILL))
    assert (survivor.exit_code, killed.exit_code) == (1, -signal.SIGKILL)
    assert "by peer" in survivor.stderr  # gloo's "Connection closed by peer" or "Connection reset by peer"
    state_name = get_newest_state_name(tmp_path)
    assert state_name in ("state-2", "state-4")

    results = srun(command)
    assert get_exit_codes(results) == [0, 0]
    assert f"Resuming from {tmp_path / state_name}" in results[0].stdout
    assert_identical(load_weights(tmp_path, 6), uninterrupted_weights)


def test_the_ranks_wait_for_a_download_a_tracker_and_an_export_beyond_the_nccl_timeout(world, tmp_path):
    command = world.command("stage1", tmp_path, max_train_steps=2)
    first_faults = [faults.shorten_nccl_timeout, faults.delay_download_tracker_and_export]
    assert get_exit_codes(srun(command, first_faults, [faults.shorten_nccl_timeout])) == [0, 0]


@pytest.fixture
def environment(monkeypatch):
    monkeypatch.setattr(os, "environ", {})
    return os.environ


def test_mpirun_and_srun_need_no_local_rank_and_a_batch_scripts_shell_is_one_process(environment):
    environment.update(SLURM_NTASKS="8", SLURM_PROCID="0", SLURM_LOCALID="0")
    assert not configure_distributed_environment()
    environment.clear()
    environment.update(
        {f"OMPI_COMM_WORLD_{name}": x for name, x in {"SIZE": "16", "RANK": "9", "LOCAL_RANK": "1"}.items()}
    )
    with pytest.raises(UserError, match="Export MASTER_ADDR"):
        configure_distributed_environment()
    environment["MASTER_ADDR"] = "127.0.0.1"
    assert configure_distributed_environment()
    assert [environment[name] for name in ("WORLD_SIZE", "RANK", "LOCAL_RANK")] == ["16", "9", "1"]
    del environment["LOCAL_RANK"], environment["OMPI_COMM_WORLD_LOCAL_RANK"]
    with pytest.raises(UserError, match=r"LOCAL_RANK is not set.*accelerate launch"):
        configure_distributed_environment()


def test_a_host_whose_name_is_loopback_and_whose_network_is_unclear_is_told_the_remedy(environment, monkeypatch):
    interfaces = {f"eth{n}": [SimpleNamespace(family=socket.AF_INET, address=f"192.0.2.{n}")] for n in (1, 2)}
    monkeypatch.setattr("psutil.net_if_addrs", lambda: interfaces)
    monkeypatch.setattr(socket, "gethostbyname", lambda _: "127.0.1.1")
    monkeypatch.setattr(socket.socket, "connect", lambda *_: None)
    environment.update(WORLD_SIZE="2", RANK="0", LOCAL_RANK="0", MASTER_ADDR="node0")
    with pytest.raises(UserError, match=r"GLOO_SOCKET_IFNAME.*eth1, eth2"):
        configure_distributed_environment()


@pytest.fixture
def machines(tmp_path):
    """Runs a command on each of two network namespaces, whose own names resolve to 127.0.1.1 as on Ubuntu."""
    names = [f"stateplay-{os.getpid()}-{number}" for number in (0, 1)]

    def ip(*words):
        subprocess.run(["ip", *words], check=True, capture_output=True)

    def run(*commands):
        script = 'hostname "$0" && mount --bind "$1" /etc/hosts && shift && exec "$@"'
        processes = [
            subprocess.Popen(
                [
                    "ip",
                    "netns",
                    "exec",
                    name,
                    "unshare",
                    "-um",
                    "sh",
                    "-c",
                    script,
                    f"node{n}",
                    tmp_path / name,
                    *map(str, command),
                ],
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                text=True,
            )
            for n, (name, command) in enumerate(zip(names, commands, strict=True))
        ]
        try:
            outputs = [process.communicate(timeout=150)[0] for process in processes]
        finally:
            for process in processes:
                process.terminate()
        assert [process.returncode for process in processes] == [0, 0], outputs
        return outputs[0]

    try:
        try:
            for name in names:
                ip("netns", "add", name)
            ip("link", "add", "eth0", "netns", names[0], "type", "veth", "peer", "eth0", "netns", names[1])
        except OSError, subprocess.CalledProcessError:
            pytest.skip("needs root and iproute2")
        for n, name in enumerate(names):
            ip("-n", name, "address", "add", f"192.0.2.{n + 1}/24", "dev", "eth0")
            for link in ("lo", "eth0"):
                ip("-n", name, "link", "set", link, "up")
            (tmp_path / name).write_text(f"127.0.0.1 localhost\n127.0.1.1 node{n}\n192.0.2.{2 - n} node{1 - n}\n")
        yield run
    finally:
        for name in names:
            with suppress(OSError, subprocess.CalledProcessError):
                ip("netns", "delete", name)


def test_two_machines_build_a_cache_and_train(machines, tmp_path):
    def launch(*command):
        options = [
            "--multi_gpu",
            "--num_machines",
            2,
            "--num_processes",
            2,
            "--main_process_ip",
            "node0",
            "--main_process_port",
            29500,
        ]
        launcher = [sys.executable, "-m", "accelerate.commands.launch", *options]
        return machines(*([*launcher, "--machine_rank", rank, *command] for rank in (0, 1)))

    world, recordings = World(tmp_path / "cache"), write_recordings(tmp_path / "recordings", 6, 17)
    launch(
        ROOT / "tools/build_cache.py",
        "--videos",
        recordings,
        "--cache",
        world.cache,
        "--backbone",
        "tiny",
        "--num_frames",
        9,
        "--height",
        32,
    )
    assert len(open_cache(world.cache)) == 12 and len(list(world.cache.glob("shards/*/"))) == 2
    assert "on 2 × cpu" in launch("-m", "trainer", *world.command("stage1", tmp_path / "run"))
    single_process = world.train("stage1", tmp_path / "single_process", batch_size=4)
    assert read_log_lines(tmp_path / "run")[-1]["total_loss"] == pytest.approx(
        read_log_lines(single_process)[-1]["total_loss"], rel=1e-3
    )


FAKE_SLURM = {
    "scontrol": '[ "$1" = show ] && echo 127.0.0.1 || echo "$*" >> requeued',
    # Two tasks, which get the warning signal as `--signal` sends it once the file `warn` exists.
    # The second is slow to exit: it waits for the file `first-exited`. srun returns the highest status.
    "srun": """while [ "${1#-}" != "$1" ]; do echo "$1" >> srun-options; shift; done
export SLURM_STEP_NUM_TASKS=2 SLURM_STEP_NUM_NODES=1
SLURM_PROCID=0 SLURM_LOCALID=0 "$@" & first=$!
SLURM_PROCID=1 SLURM_LOCALID=1 PYTHONPATH="$PWD/slow-exit:$PYTHONPATH" "$@" & second=$!
while kill -0 $first 2>/dev/null; do [ -e warn ] && rm warn && kill -USR1 $first $second; sleep 0.1; done
wait $first; first_status=$?
[ $first_status -ne 0 ] && grep -qx -- --kill-on-bad-exit=1 srun-options && kill -TERM $second
touch first-exited
wait $second; second_status=$?
exit $((first_status > second_status ? first_status : second_status))""",
}
SLOW_EXIT = """
import atexit, os, time

@atexit.register
def wait_for_first_task():
    while not os.path.exists("first-exited"):
        time.sleep(0.05)
"""


def test_the_documented_slurm_script_saves_and_requeues_at_the_warning(world, tmp_path):
    script = (ROOT / "docs/clusters.md").read_text("utf-8").partition("```bash\n")[2].partition("```")[0]
    (tmp_path / "bin").mkdir()
    for name, body in FAKE_SLURM.items():
        (tmp_path / "bin" / name).write_text(f"#!/bin/bash\n{body}\n")
        (tmp_path / "bin" / name).chmod(0o755)
    (tmp_path / "slow-exit").mkdir()
    (tmp_path / "slow-exit" / "sitecustomize.py").write_text(SLOW_EXIT)
    path = os.pathsep.join([str(tmp_path / "bin"), str(Path(sys.executable).parent), os.environ["PATH"]])
    env = os.environ | {"PATH": path, "SLURM_JOB_ID": str(os.getpid()), "SLURM_JOB_NODELIST": "node[0-1]"}
    env["SLURM_CPUS_PER_TASK"] = "12"
    command = world.command("stage1", tmp_path / "run", max_train_steps=10_000, save_steps=10_000)
    with subprocess.Popen([shutil.which("bash"), "-c", script, "train.sbatch", *command], cwd=tmp_path, env=env) as job:
        log = tmp_path / "run" / "metrics.jsonl"
        wait_until(lambda: job.poll() is not None or (log.exists() and log.stat().st_size))
        (tmp_path / "warn").touch()
    assert (tmp_path / "requeued").read_text() == f"requeue {os.getpid()}\n"
    assert (tmp_path / "srun-options").read_text().split() == ["--cpus-per-task=12", "--kill-on-bad-exit=1"]
    assert (tmp_path / "run" / f"state-{read_log_lines(tmp_path / 'run')[-1]['step']}").is_dir()


def test_no_thread_of_the_ranks_gloo_group_outlives_python(world, tmp_path):
    """Such a thread can abort a run that has succeeded."""
    rank_faults = [faults.report_freed_groups_at_exit]
    for result in srun(world.command("stage1", tmp_path, max_train_steps=1), rank_faults, rank_faults):
        assert result.exit_code == 0, result.stderr
        assert "freed: [True]" in result.stderr
