import pytest
import torch
from diffusers.training_utils import compute_density_for_timestep_sampling

import videodit
from videodit import UserError
from videodit.methods import FlowMatching

QUANTILES = torch.linspace(0.05, 0.95, 19)


def draws(window=(0, 1), count=2000, **settings):
    method = FlowMatching(**{"shift": 1, "timesteps": "uniform"} | settings)
    return torch.tensor([method.sigma((n + 0.5) / count, window) for n in range(count)])


@pytest.mark.parametrize(
    ("timesteps", "options"),
    [("logit_normal", {"logit_mean": 0.5, "logit_std": 1.5}), ("mode", {"mode_scale": 1.0})],
)
def test_against_diffusers_densities(timesteps, options):
    u = compute_density_for_timestep_sampling(timesteps, 200_000, **options)
    found = draws(timesteps=timesteps, shift=3, **options)
    expected = 3 * u / (1 + 2 * u)
    torch.testing.assert_close(
        found.quantile(QUANTILES), expected.quantile(QUANTILES), atol=5e-3, rtol=0
    )


def test_a_window_keeps_the_shape_of_what_is_inside_it():
    everywhere = draws(timesteps="logit_normal", shift=3, count=4000)
    inside = everywhere[(everywhere >= 0.5) & (everywhere < 0.875)]
    found = FlowMatching(timesteps="logit_normal", shift=3, window=(0.5, 0.95))
    for quantile in (0.1, 0.5, 0.9):
        assert found.sigma(quantile, (0, 0.875)) == pytest.approx(
            inside.quantile(quantile).item(), abs=1e-3
        )


@pytest.mark.parametrize(
    ("settings", "low", "high"),
    [
        ({"bias": "earlier"}, 0, 0.25),
        ({"bias": "later"}, 0.75, 1),
        ({"bias": "range", "bias_range": (0.4, 0.65)}, 0.4, 0.65),
    ],
)
def test_a_bias_multiplies_the_chance_of_its_part(settings, low, high):
    found = draws(bias_multiplier=3, **settings)
    assert ((found >= low) & (found < high)).float().mean() == pytest.approx(0.5, abs=1e-3)


@pytest.mark.parametrize(("boundary", "shift", "share"), [(0.875, 12, 0.632), (0.9, 5, 0.357)])
def test_the_boundary_is_on_the_shifted_sigma(boundary, shift, share):
    assert FlowMatching(shift=shift, timesteps="uniform").share((boundary, 1)) == pytest.approx(
        share, abs=1e-3
    )


def test_midpoint_weights_are_the_closed_form_and_average_one_for_each_expert():
    method = FlowMatching(shift=5, timesteps="uniform", weighting="midpoint")
    weights = [method.weight(sigma, (0, 1)) for sigma in (0, 0.125, 0.25, 0.5, 0.95, 1)]
    assert weights == pytest.approx([0, 0.783, 1.456, 2.076, 0.319, 0], abs=1e-3)
    high = [method.weight(s, (0.875, 1)) for s in draws((0.875, 1), shift=5).tolist()]
    assert sum(high) / len(high) == pytest.approx(1, abs=1e-3)


def test_min_snr_is_the_clamped_ratio_on_the_error_of_the_data():
    method = FlowMatching(shift=1, timesteps="uniform", weighting="min_snr")
    for sigma in (0.1, 0.5, 0.9):
        snr = ((1 - sigma) / sigma) ** 2
        assert method.weight(sigma, (0, 1)) == pytest.approx(min(snr, 5) * sigma**2)


@pytest.mark.parametrize(
    "overrides",
    [
        "method.logit_std=2", "method.snr_gamma=1", "method.bias=range", "method.bias_portion=0.5",
        "method.window=[0.8,0.2]", "method.bias=later method.window=[0,0.5]",
        "task=pairs task.source_noise=1", "optim.schedule=cosine optim.decay_fraction=0.1",
        "optim.schedule=constant optim.final_lr_ratio=0.1",
    ],
)  # fmt: skip
def test_a_setting_without_an_effect_is_refused(overrides):
    with pytest.raises(UserError, match=overrides.split()[-1].split("=")[0].split(".")[1]):
        videodit.compose(overrides.split())


@pytest.mark.parametrize("tokens", [242, 4290])
def test_stretched_draws_follow_ltx2s_recipe(tokens):
    mu, count = torch.tensor(0.95 + 1.1 * (tokens - 1024) / 3072), 400_000
    low, high = (mu - 2.5758).sigmoid(), (mu + 3.0902).sigmoid()
    sigma = ((mu + torch.randn(count)).sigmoid() - low) / (high - low)
    sigma = sigma.where(sigma >= 0.001, 0.002 - sigma).clamp(0, 1)
    expected = sigma.where(torch.rand(count) > 0.1, 0.001 + 0.999 * torch.rand(count))
    method = FlowMatching(shift="tokens", timesteps="stretched").for_tokens(tokens)
    quantiles = torch.tensor([0.0005, 0.005, *QUANTILES, 0.995, 0.9995])
    found = torch.tensor([method.sigma(quantile) for quantile in quantiles.tolist()])
    torch.testing.assert_close(found, expected.quantile(quantiles), atol=5e-3, rtol=0)
    assert 0.5 < method.sigma(0.01, (0.5, 0.6)) < method.sigma(0.99, (0.5, 0.6)) < 0.6
