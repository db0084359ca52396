"""Runs against local stand-ins for S3 and the Hugging Face Hub. STATEPLAY_TEST_OUTAGE=60 gives the full outage."""

import hashlib
import os
import signal
import subprocess
import sys
import threading
import time
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import fsspec
import pytest
from faults import call_before_step
from processes import find_free_port
from runs import World, assert_identical, expect_failure, load_weights

from cache import open_cache
from stateplay_models.backbones.wan import files as wan_files
from stateplay_models.errors import UserError

OUTAGE = float(os.environ.get("STATEPLAY_TEST_OUTAGE", 3))


@contextmanager
def serve_http(answer):
    """`answer(path)` gives a status, headers and a body. Yields the URL and the paths that were asked for."""
    requested_paths = []

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            requested_paths.append(self.path)
            status, headers, body = answer(self.path)
            self.send_response(status)
            for name, value in {"Content-Length": len(body), **headers}.items():
                self.send_header(name, str(value))
            self.end_headers()
            if self.command == "GET":
                self.wfile.write(body)

        do_HEAD = do_GET

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}", requested_paths
        finally:
            server.shutdown()


def point_s3_at(monkeypatch, url):
    monkeypatch.setitem(fsspec.config.conf, "s3", {"endpoint_url": url, "key": "test", "secret": "test"})
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")


@pytest.fixture
def outage(world, monkeypatch):
    """Serves the world's cache as s3://cache. Returns a function that starts an outage at a step."""
    until = [0.0]

    def answer(path):
        if time.monotonic() < until[0]:
            return 503, {}, b"<Error><Code>ServiceUnavailable</Code><Message>Try later.</Message></Error>"
        return 200, {"ETag": '"0"'}, (world.cache.parent / path[1:].partition("?")[0]).read_bytes()

    def schedule_outage(step, seconds, on_start=lambda: None):
        def start_outage():
            until[0] = time.monotonic() + seconds
            on_start()

        call_before_step(step, start_outage, monkeypatch.setattr)

    with serve_http(answer) as (url, _):
        point_s3_at(monkeypatch, url)
        yield schedule_outage


def test_training_outlives_503_replies(world, outage, tmp_path, capsys):
    outage(2, OUTAGE)
    World("s3://cache").train("stage1", tmp_path, dataset_num_workers=8, max_train_steps=12)
    assert "Retrying s3://cache" in capsys.readouterr().err
    assert_identical(
        load_weights(tmp_path, 12), load_weights(world.train("stage1", tmp_path / "local", max_train_steps=12), 12)
    )


def test_an_outage_that_lasts_leaves_a_state(world, outage, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr("cache.store.RETRY_SECONDS", 0.1)
    outage(3, 1000)
    assert "Cannot read s3://cache" in expect_failure(capsys, World("s3://cache").train, "stage1", tmp_path)
    assert_identical(load_weights(world.train("stage1", tmp_path), 3), load_weights(world.tokenizer.parent, 3))
    assert "state-2" in capsys.readouterr().out


def test_a_signal_ends_the_retrying(outage, tmp_path):
    outage(3, 1000, lambda: signal.raise_signal(signal.SIGTERM))
    with pytest.raises(SystemExit) as stop:
        World("s3://cache").train("stage1", tmp_path)
    assert stop.value.code == 143 and (tmp_path / "state-2").is_dir()


def test_a_wrong_address_is_not_retried(monkeypatch, capsys):
    point_s3_at(monkeypatch, f"http://127.0.0.1:{find_free_port()}")
    monkeypatch.setenv("AWS_MAX_ATTEMPTS", "1")
    with pytest.raises(UserError, match="Cannot read"):
        open_cache("s3://cache")
    assert "Retrying" not in capsys.readouterr().err


def test_the_hub_is_asked_once_for_each_needed_file_at_one_revision(world, wan_directory, tmp_path):
    head, stalls, released = ["a" * 40], threading.Event(), threading.Event()

    def answer(path):
        if stalls.is_set():
            released.wait(100)
        if "/resolve/" not in path or "absent" in path:
            return 404, {}, b""
        revision, _, name = path.partition("/resolve/")[2].partition("/")
        body = (wan_directory / name).read_bytes()
        commit = head[0] if revision == "main" else revision
        return 200, {"X-Repo-Commit": commit, "ETag": f'"{hashlib.sha256(body).hexdigest()}"'}, body

    with serve_http(answer) as (url, requested_paths):
        hub = {
            "HF_ENDPOINT": url,
            "HF_HOME": str(tmp_path),
            "HF_HUB_DISABLE_TELEMETRY": "1",
        }
        env = {k: v for k, v in os.environ.items() if not k.startswith(("HF_", "STATEPLAY_"))} | hub

        def run(*arguments):
            requested_paths.clear()
            done = subprocess.run(
                [sys.executable, *map(str, arguments)], env=env, capture_output=True, text=True, timeout=90
            )
            return done.stderr if done.returncode else {path.partition("/resolve/")[2] for path in requested_paths}

        def find(*names):
            return run(
                "-c",
                f"from stateplay_models.backbones.wan.files import *; [WanFiles(None).find(name) for name in {names}]",
            )

        first, *others = wan_files.DIT_SHARDS
        embedding = "from stateplay_models import open_backbone; open_backbone().load_patch_embedding()"
        assert run("-c", embedding) - {""} == {f"main/{first}"}
        head[0] = "b" * 40
        assert find(*others, wan_files.VAE) - {""} == {f"{'a' * 40}/{name}" for name in (*others, wan_files.VAE)}
        stalls.set()
        command = world.command(
            "stage2", tmp_path / "run", backbone="wan2.2-ti2v-5b", preview_steps=1, max_train_steps=1
        )
        assert run("-m", "trainer", *command) == set() and (tmp_path / "run" / "previews" / "step-1.mp4").exists()
        env["HF_HUB_ETAG_TIMEOUT"] = "1"
        assert "hf download" in find(wan_files.TEXT_ENCODER)
        assert len(requested_paths) == 1, "a stalled request must not be retried"
        released.set()
        assert "hf download" in find("absent.pth")
