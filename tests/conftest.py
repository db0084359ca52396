import os
from unittest.mock import patch

import pytest
import torch
lazy from recordings import write_recordings
lazy from runs import PROMPTS, World, build_cache

lazy from stateplay_models.backbones.wan.random_weights import write_random_wan
lazy from trainer.training.metrics import draw_curves

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"  # runs the GPU kernels' own code on the CPU
os.environ["OMP_NUM_THREADS"] = "1"  # tests run side by side, and subprocesses must add up in the same order
torch.set_num_threads(1)


@pytest.fixture(autouse=True)
def reset_torch():
    torch.manual_seed(0)
    torch.set_flush_denormal(False)  # a run in an earlier test turns it on for the whole process


@pytest.fixture(scope="session", autouse=True)
def skip_curves():
    """Drawing curves.png takes longer than a short run. A test that needs it requests `enable_curves`."""
    with patch("trainer.training.loop.draw_curves"):
        yield


@pytest.fixture
def enable_curves(monkeypatch):
    monkeypatch.setattr("trainer.training.loop.draw_curves", draw_curves)


@pytest.fixture(scope="session")
def wan_directory(tmp_path_factory):
    return write_random_wan(tmp_path_factory.mktemp("wan"))


@pytest.fixture(scope="session")
def world(wan_directory, tmp_path_factory):
    """Twelve one-clip recordings in a cache, with a tokenizer and a Stage 2 checkpoint trained on it."""
    folder = tmp_path_factory.mktemp("world")
    recordings = write_recordings(folder / "recordings", 12, 9, (32, 64), prompts=PROMPTS)
    world = World(build_cache(recordings, folder / "cache", wan_directory))
    world.recordings = recordings
    world.tokenizer = world.train("stage1", folder / "stage1") / "transition_tokenizer.pt"
    world.checkpoint = world.train("stage2", folder / "stage2") / "step-3.safetensors"
    return world
