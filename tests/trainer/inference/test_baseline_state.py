"""A baseline's state over many windows, with a model that predicts its training labels exactly."""

import numpy as np
import pandas as pd
import pytest
import torch
from recordings import draw_random_buttons, write_recordings, write_table
from runs import World, build_cache, run_sample

from stateplay_models import ExplicitStateModel
from stateplay_models.world.denoiser import DenoiserOutput
from stateplay_models.world.explicit_state_model import sample_state
from trainer.inference.baseline_state import resample_state

CLOCK_PER_FRAME = 2 / 4096  # in the model's range of [-1, 1]


@pytest.fixture(scope="module", params=["end", "avg", "interpolation"])
def baseline(request, tmp_path_factory):
    """A checkpoint with its --state_sampling. Clip 0 has 17 rows, and clip 1 has 16."""
    directory = tmp_path_factory.mktemp("baseline")
    recordings = write_recordings(directory / "videos", 2, 17, (32, 64))
    write_table(recordings / "recording-001.csv", draw_random_buttons(16, 0))
    world = World(build_cache(recordings, directory / "cache", "tiny", num_frames=17, val_fraction=0))
    run = world.train("baseline", directory / "run", state_sampling=request.param, max_train_steps=1)
    return run / "step-1.safetensors", request.param


def install_exact_timer(monkeypatch, row_count, sampling):
    """Make every baseline predict a clock that counts frames, and a constant health."""
    rows = torch.arange(row_count)[:, None] * torch.tensor([CLOCK_PER_FRAME, 0])
    labels = sample_state(rows, 5, sampling)

    def denoise(inputs):
        return DenoiserOutput(torch.zeros_like(inputs.latents), inputs.noisy_state[:, :1] + labels - labels[0])

    monkeypatch.setattr(ExplicitStateModel, "create_denoiser", lambda *_: denoise)


@pytest.mark.parametrize(("clip", "row_count"), [(0, 17), (1, 16)])
def test_a_timer_stays_in_step_over_ten_windows(baseline, tmp_path, monkeypatch, clip, row_count):
    checkpoint, sampling = baseline
    install_exact_timer(monkeypatch, row_count, sampling)
    monkeypatch.setattr(
        "trainer.inference.starts.CachedStarts.read_actions", lambda _, __, frames: torch.zeros(frames, 3)
    )
    run_sample(checkpoint=checkpoint, clip=clip, frames=161, num_inference_steps=1, output=tmp_path / "video.mp4")
    state = pd.read_csv(tmp_path / "video.state.csv")
    assert state.frame.tolist() == list(range(0, 161, 4))
    np.testing.assert_allclose(state.clock, state.frame, atol=0.05)


@pytest.mark.parametrize("row_count", [8, 160])
def test_a_timer_from_a_table_of_any_length_stays_in_step(baseline, tmp_path, monkeypatch, row_count):
    checkpoint, sampling = baseline
    install_exact_timer(monkeypatch, 17, sampling)
    table = write_table(tmp_path / "table.csv", draw_random_buttons(row_count, 0))
    run_sample(checkpoint=checkpoint, clip=0, actions=table, num_inference_steps=1, output=tmp_path / "video.mp4")
    state = pd.read_csv(tmp_path / "video.state.csv")
    np.testing.assert_allclose(state.clock, range(0, row_count + 1, 4), atol=0.05)


@pytest.mark.parametrize("label_count", [3, 5])
def test_a_jump_at_the_end_of_a_window_is_not_extrapolated(label_count):
    positions = 4 * torch.arange(label_count)
    state = torch.zeros(label_count, 2)
    state[-1] = torch.tensor([0.5, -0.5])
    assert resample_state(state, positions, positions[-1:] + 3).tolist() == [[0.5, -0.5]]
