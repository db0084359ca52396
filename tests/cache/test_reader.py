import pickle
import re
import subprocess
import sys
import warnings
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import fsspec
import numpy as np
import pytest
import torch
import zarr
from moto.server import ThreadedMotoServer
from torch.utils.data import DataLoader

from cache import open_cache
from cache.inspection import cli as inspect_cli
from stateplay_models.errors import UserError

ROOT = Path(__file__).parents[2]


@pytest.fixture
def bucket(monkeypatch):
    """The URL of an empty bucket on a local S3 server."""
    server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    server.start()
    endpoint = f"http://127.0.0.1:{server.get_host_and_port()[1]}"
    for name, value in {"endpoint_url": endpoint, "key": "test", "secret": "test"}.items():
        monkeypatch.setitem(fsspec.config.conf.setdefault("s3", {}), name, value)
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    fsspec.filesystem("s3").mkdir("caches")
    yield "s3://caches"
    fsspec.filesystem("s3").rm("caches", recursive=True)
    server.stop()


def read_in_workers(clips, start_method):
    loader = DataLoader(clips, None, num_workers=1, multiprocessing_context=start_method, timeout=120)
    return [clip["clean_visual_tokens"].tolist() for clip in loader]


def test_a_clip_has_the_documented_fields(build, recordings):
    clips = build(recordings, "--width", 96, "--height", 64)
    assert {name: (*value.shape, value.dtype) for name, value in clips[-1].items() if torch.is_tensor(value)} == {
        "input_latents": (48, 3, 4, 6, torch.float16),
        "clean_visual_tokens": (3 * 2 * 3, 256, torch.float16),
        "keyboard_action": (9, 3, torch.float32),
        "state": (9, 2, torch.float32),
    }
    order = [(Path(clip["source"]).name, clip["start_frame"], clip["table_rows"]) for clip in clips]
    assert order == [(f"recording-00{index}.mp4", start, 9) for index in range(3) for start in (0, 8)]
    assert (clips.spec.latent_shape, clips.spec.grid, clips.token_width) == ((48, 3, 4, 6), (2, 3), 256)
    assert clips.read_prompt_embedding("") is None
    assert clips.load_patch_embedding().compute_digest() == clips.backbone_digests["patch_embedding"]


def test_threads_fill_rows_of_one_batch_without_reading_state(build, recordings):
    clips = pickle.loads(pickle.dumps(build(recordings)))
    expected = torch.stack([clip["clean_visual_tokens"] for clip in clips])
    next(build.path.glob("tables/state-*/c.*")).unlink()
    batch = torch.empty_like(expected)
    with ThreadPoolExecutor(6) as pool:
        list(pool.map(lambda index: clips.read_into(index, "clean_visual_tokens", batch[index]), range(6)))
    assert torch.equal(batch, expected) and clips.read_actions(0).shape == (9, 3)
    for invalid_tensor in (batch[0].float(), batch[0, :-1], batch[0].T):
        with pytest.raises(ValueError, match="contiguous float16"):
            clips.read_into(0, "clean_visual_tokens", invalid_tensor)


@pytest.mark.parametrize("start_method", ["spawn"] + ["fork"] * (sys.platform != "win32"))
def test_workers_read_after_the_parent_has(build, recordings, start_method):
    clips = build(recordings, "--visual_tokens", "derived")
    assert [clip["clean_visual_tokens"].tolist() for clip in clips] == read_in_workers(clips, start_method)


def test_a_cache_reads_the_same_from_s3(build, recordings, bucket, read_contents, capsys):
    local, s3 = build(recordings), fsspec.filesystem("s3")
    s3.put(str(build.path), f"{bucket}/one", recursive=True)
    remote = open_cache(f"{bucket}/one/")
    assert remote.location == f"{bucket}/one" and read_contents(remote) == read_contents(local)
    if sys.platform != "win32":
        assert read_in_workers(remote, "fork") == [clip["clean_visual_tokens"].tolist() for clip in local]
    s3.rm(s3.glob(f"{bucket}/one/shards/*/input_latents/c.0.*"))
    with pytest.raises(UserError, match=r"at frame 0 .* is missing"):
        read_contents(remote)
    with pytest.raises(SystemExit):
        inspect_cli.main(["--cache", remote.location, "--verify"])
    assert capsys.readouterr().out.count("Corrupt input_latents") == 1
    with pytest.raises(UserError, match="no cache at"):
        open_cache(f"{bucket}/other")


def test_the_format_pages_example_reads_a_clip_with_zarr_alone(build, recordings):
    clip = build(recordings)[3]
    (example,) = re.findall(r"```python\n(.*?)```", (ROOT / "docs/cache-format.md").read_text("utf-8"), re.DOTALL)
    assert re.findall(r"^(?:import|from) (\w+)", example, re.MULTILINE) == ["zarr"]
    namespace = {}
    exec(example.replace('"outputs/cache"', repr(str(build.path))), namespace)
    assert sorted(namespace["values"]) == ["clean_visual_tokens", "input_latents", "keyboard_action", "state"]
    assert all(np.array_equal(values, clip[field]) for field, values in namespace["values"].items())


def test_plain_zarr_lists_the_cache_and_shows_a_lost_chunk_as_nan(build, recordings):
    build(recordings)
    next(build.path.glob("shards/*/input_latents/c.2.*")).unlink()
    with warnings.catch_warnings(action="error"):
        root = dict(zarr.open_group(build.path, mode="r").members())
        ((_, shard),) = root["shards"].members()
    latents = shard["input_latents"]
    assert (latents.dtype, latents.chunks) == (np.float16, (1, 48, 3, 2, 2))
    assert np.isnan(latents[:]).all((1, 2, 3, 4)).tolist() == [row == 2 for row in range(6)]


@pytest.mark.parametrize("tool", ["build_cache", "inspect_cache", "record_gameplay"])
def test_help_imports_no_large_library(tool):
    command = [sys.executable, "-X", "importtime", ROOT / "tools" / f"{tool}.py", "--help"]
    process = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "usage:" in process.stdout and not re.search(
        r"\| +(torch|numpy|av|zarr|gymnasium)$", process.stderr, re.MULTILINE
    )
