import pytest
import torch

from stateplay_models.action_heads import DIFFUSION_STEPS, HEAD_TYPES, DiffusionActionHead, compute_cosine_schedule


def test_the_noise_schedule_ends_in_pure_noise():
    alpha_bar = compute_cosine_schedule()
    assert len(alpha_bar) == DIFFUSION_STEPS == 100
    assert 0 < alpha_bar[-1] < 1e-3
    assert alpha_bar[0] > 0.999
    assert (alpha_bar.diff() < 0).all()


@pytest.mark.parametrize("head_type", HEAD_TYPES)
def test_both_heads_share_one_interface(head_type):
    head = HEAD_TYPES[head_type](condition_dim=5, horizon=8, channels=3)
    condition = torch.randn(2, 5)
    actions = torch.ones(2, 8, 3)
    assert head.compute_loss(condition, actions, torch.randn_like(actions), torch.rand(2)).shape == (2, 8, 3)
    first = head.sample(condition, torch.Generator().manual_seed(1))
    second = head.sample(condition, torch.Generator().manual_seed(1))
    assert first.shape == (2, 8, 3)
    assert first.equal(second)


def test_sampling_with_the_exact_denoiser_gives_the_data_distribution():
    mean = 0.2
    std = 0.2

    class ExactDenoiserHead(DiffusionActionHead):
        def forward(self, condition, noisy, step):
            alpha_bar = self.alpha_bar[step][:, None, None]
            gain = alpha_bar.sqrt() * std**2 / (alpha_bar * std**2 + 1 - alpha_bar)
            return mean + gain * (noisy - alpha_bar.sqrt() * mean)

    samples = ExactDenoiserHead().sample(torch.zeros(500, 12))
    assert samples.mean().item() == pytest.approx(mean, abs=0.01)
    assert samples.std().item() == pytest.approx(std, rel=0.1)
