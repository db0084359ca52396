"""Seven sanity tests of the latent-state modules, on a CPU, without the 5B model."""

import pytest
import torch
from runs import create_test_job

from stateplay_models import (
    GameTransitionTokenizer,
    LatentStateInitializer,
    LatentStateRollout,
    LatentStateTransition,
    LatentTransitionPredictor,
)
from trainer.setup.prepare import build_task, create_train_step


def test_initializer():
    assert LatentStateInitializer()(torch.randn(2, 390, 3072)).shape == (2, 4, 256)


def test_transition():
    assert LatentStateTransition()(torch.randn(2, 4, 256), torch.rand(2, 11)).shape == (2, 4, 256)


def test_rollout():
    states, projected_states = LatentStateRollout()(torch.randn(2, 390, 3072), torch.rand(2, 25, 11))
    assert (states.shape, projected_states.shape) == ((2, 25, 4, 256), (2, 100, 3072))


@torch.no_grad()
def test_tokenizer():
    output = GameTransitionTokenizer()(torch.randn(2, 9750, 3072), latent_frames=25)
    assert [output[name].shape for name in ("z_indices", "z_embs", "loss_tok")] == [(2, 24, 4), (2, 24, 4, 256), ()]
    assert 0 <= output["z_indices"].min() <= output["z_indices"].max() < 512


def test_predictor():
    assert LatentTransitionPredictor()(torch.randn(2, 25, 4, 256), torch.rand(2, 25, 11)).shape == (2, 24, 4, 512)


@pytest.fixture
def run_backward(world, tmp_path):
    """Returns a mode's objective after a backward pass. One update comes first, for the zero-initialized layers."""

    def run_and_get_objective(mode):
        job = create_test_job(world.command(mode, tmp_path))
        task = build_task(job)
        step = create_train_step(job, task)
        batch = task.read([job.data.order.get_draw(position) for position in range(4)])
        step.update_weights(1, step.accumulate_gradients(1, iter([batch])))
        step.accumulate_gradients(2, iter([batch]))
        return task.objective

    return run_and_get_objective


def get_names_with_gradients(module):
    return {
        name for name, parameter in module.named_parameters() if parameter.grad is not None and parameter.grad.any()
    }


def test_stage1_backward_reaches_the_tokenizer_and_nothing_else(run_backward):
    objective = run_backward("stage1")
    assert get_names_with_gradients(objective.tokenizer) == set(dict(objective.tokenizer.named_parameters()))
    assert set(objective.parameters()) == set(objective.tokenizer.parameters())
    assert not any(buffer.requires_grad for buffer in objective.buffers())


def test_stage2_backward_reaches_all_but_the_tokenizer(run_backward):
    model = run_backward("stage2").model
    names = set(dict(model.named_parameters()))
    tokenizer_names = {name for name in names if name.startswith("transition_tokenizer.")}
    assert tokenizer_names
    assert get_names_with_gradients(model) == names - tokenizer_names
    for part in ("rollout.initializer", "rollout.transition", "latent_transition_predictor", "latent_state_attn"):
        assert any(part in name for name in names)
    assert not any("state_encoder" in name or "state_decoder" in name for name, _ in model.named_modules())
