from contextlib import contextmanager

import pytest
import torch
from diffusers import UniPCMultistepScheduler
from diffusers.pipelines.ltx2.pipeline_ltx2 import rescale_noise_cfg

from videodit.sampling import Guidance, sample, sigma_schedule

NOISE = {"video": torch.randn(1, 2, 2, 16, 16, generator=torch.Generator().manual_seed(0))}
POSITIVE, GUIDANCE = {"mean": 1.0}, Guidance(2.0, {"mean": 0.8})


class Gaussian:
    """The exact velocity towards data of the conditions' mean, and a spread of 0.5."""

    def __init__(self, boundary=0.0):
        self.boundary, self.calls = boundary, []

    def expert_at(self, sigma):
        return "high" if sigma >= self.boundary else "low"

    def __call__(self, expert, latents, sigma, conditions):
        s, mean = sigma.item(), conditions["mean"]
        self.calls.append((round(s, 4), mean))
        slope = (s - (1 - s) * 0.25) / (s**2 + (1 - s) ** 2 * 0.25)
        return {m: slope * (x - (1 - s) * mean) - mean for m, x in latents.items()}


@pytest.mark.parametrize("steps", [1, 2, 3, 20])
def test_unipc_takes_the_steps_of_diffusers_scheduler(steps):
    stock = UniPCMultistepScheduler(
        prediction_type="flow_prediction", use_flow_sigmas=True, flow_shift=5.0
    )
    stock.set_timesteps(steps)
    stock.set_begin_index(0)
    x = NOISE["video"]
    for timestep, sigma in zip(stock.timesteps, stock.sigmas, strict=False):
        x = stock.step(Gaussian()("high", {"video": x}, sigma, POSITIVE)["video"], timestep, x)[0]
    found = sample(Gaussian(), NOISE, POSITIVE, stock.sigmas.tolist(), solver="unipc")
    torch.testing.assert_close(found["video"], x, atol=1e-4, rtol=0)


def test_unipc_is_nearer_the_exact_answer_than_euler():
    exact, sigmas = 1 + 0.5 * NOISE["video"], sigma_schedule(40, 5.0)
    euler, unipc = (
        (sample(Gaussian(), NOISE, POSITIVE, sigmas, solver=solver)["video"] - exact).norm()
        for solver in ("euler", "unipc")
    )
    assert unipc < euler / 3


def test_rescaled_guidance_is_that_of_diffusers():
    positive, negative = torch.randn(2, 3, 4, 5)
    found = Guidance(5.0, rescale=0.7).mix("high", {"video": positive}, {"video": negative})
    expected = rescale_noise_cfg(negative + 5 * (positive - negative), positive, 0.7)
    torch.testing.assert_close(found["video"], expected)


@pytest.mark.parametrize(
    ("boundary", "shift", "steps", "saving"), [(0, 5, 50, 1.30), (0.875, 12, 40, 1.11)]
)
def test_the_cfg_cache_skips_the_published_share_of_negative_passes(boundary, shift, steps, saving):
    model, sigmas = Gaussian(boundary), sigma_schedule(steps, shift)
    found = sample(model, NOISE, POSITIVE, sigmas, GUIDANCE, cache="cfg")["video"]
    assert 2 * steps / len(model.calls) == pytest.approx(saving, abs=0.015)
    assert sum(mean == 1 for _, mean in model.calls) == steps
    whole = sample(Gaussian(boundary), NOISE, POSITIVE, sigmas, GUIDANCE)["video"]
    assert 0 < (found - whole).abs().max() < 0.05


def test_sencache_computes_the_ends_and_the_experts_first_steps_and_never_skips_four():
    model, sigmas = Gaussian(0.875), sigma_schedule(50, 8.0)
    found = sample(model, NOISE, POSITIVE, sigmas, GUIDANCE, cache="sen")["video"]
    computed = [n for n, sigma in enumerate(sigmas) if (round(sigma, 4), 1) in model.calls]
    switch = next(n for n, sigma in enumerate(sigmas) if sigma < 0.875)
    assert {*range(15), switch, *range(45, 50)} <= set(computed)
    assert len(computed) < 42 and max(torch.tensor(computed).diff()) == 4
    whole = sample(Gaussian(), NOISE, POSITIVE, sigmas, GUIDANCE)["video"]
    assert 0 < (found - whole).abs().max() < 0.05


@pytest.mark.parametrize("cache", ["none", "cfg", "sen"])
def test_a_dense_step_runs_both_passes_with_dense_activations_under_any_cache(cache):
    model, sigmas, dense = Gaussian(), sigma_schedule(50, 5.0), []

    @contextmanager
    def dense_activations():
        before = len(model.calls)
        yield
        dense.extend(model.calls[before:])

    model.dense_activations, steps = dense_activations, [*range(20), *range(40, 50)]
    sample(model, NOISE, POSITIVE, sigmas, GUIDANCE, cache=cache, unquantized_steps=steps)
    assert dense == [(pytest.approx(sigmas[n], abs=1e-4), mean) for n in steps for mean in (1, 0.8)]
