"""`videodit quantize` under guidance, and what its default effort costs."""

import json
from pathlib import Path

import pytest
import torch
from diffusers.models.transformers.transformer_wan import WanTransformerBlock

import videodit
from tests.support.runs import SMALL, train
from videodit.models.wan import Wan
from videodit.quant.calibration import stages
from videodit.quant.calibration.effort import EFFORTS, Effort

GUIDED = ["validation.guidance=12", "validation.negative_prompt=blurred", "validation.steps=50"]
UNPAIRED = "validation.paired=false"


@pytest.fixture(scope="module")
def dense(tmp_path_factory):
    settings = [
        "trainer.max_steps=20",
        "optim.lr=0.01",
        "checkpoint.every=0",
        "precision.compute_dtype=fp32",
    ]
    return train(tmp_path_factory.mktemp("dense"), *settings).dir


@pytest.fixture
def short(monkeypatch):
    monkeypatch.setitem(EFFORTS, "standard", Effort(16, 4096, 8, probes=8, samples=4))


def test_the_result_is_nearer_the_dense_samples_than_rounding_both_paired_and_not(dense, short):
    def pixels(source, *overrides):
        model = videodit.load(source, [*GUIDED, "validation.steps=6", *overrides])
        return torch.stack([model.sample("an unseen fox", seed=n).pixels for n in range(4)]).float()

    def error(*model):
        return (pixels(*model) - wanted).square().mean()

    result, wanted = videodit.load(dense, GUIDED).quantize("out", seeds=0), pixels(dense)
    rounded = [dense, "precision=nvfp4_qat", "precision.start=0"]
    assert error("out") < error(*rounded) < error(*rounded, UNPAIRED)
    assert error("out") < error("out", UNPAIRED) < error(*rounded, UNPAIRED)
    facts = json.loads(Path(result.dir, "videodit.json").read_text())["calibration"]["experts"]
    paired, unpaired = (facts["transformer"][way] for way in ("guided_error", "unpaired_error"))
    assert paired["calibrated"] < unpaired["calibrated"] < unpaired["rounded"]


@pytest.mark.ci
def test_few_steps_of_each_sample_cover_the_samplers_own_for_both_experts(short, monkeypatch):
    run = train("run", "model.variant=nano-a14b", "trainer.max_steps=2", base=SMALL).dir
    model, seen, velocity = videodit.load(run, GUIDED), set(), Wan.velocity

    def noting(self, transformer, latents, sigma, conditions):
        seen.update(
            sigma.tolist() if sigma.device.type == "cpu" and type(sigma) is torch.Tensor else ()
        )
        return velocity(self, transformer, latents, sigma, conditions)

    monkeypatch.setattr(Wan, "velocity", noting)
    assert set(model.quantize("out", seeds=0).errors) == {"transformer", "transformer_2"}
    schedule = torch.tensor(model.config.validation.schedule(tokens=8)).tolist()
    assert seen <= set(schedule)
    assert len(seen) > 2 * EFFORTS["standard"].sampling_steps


@pytest.mark.ci
def test_the_default_effort_takes_at_most_2000_passes_of_a_guided_50_step_model(dense, monkeypatch):
    work, forward, find_folds = [], WanTransformerBlock.forward, stages.find_folds

    def counting(block, x, *arguments, **options):
        if type(x) is torch.Tensor:  # and not the plan's fake one
            work.append(len(x) * (3 if torch.is_grad_enabled() else 1))
        return forward(block, x, *arguments, **options)

    def in_one_block(*arguments):
        """The search runs in one block alone, which is a fortieth of a real model."""
        before, found = len(work), find_folds(*arguments)
        work[before:] = [sum(work[before:]) * 2 / 40]
        return found

    monkeypatch.setattr(WanTransformerBlock, "forward", counting)
    monkeypatch.setattr(stages, "find_folds", in_one_block)
    videodit.load(dense, GUIDED).quantize("out", seeds=0)
    planned = sum(EFFORTS["standard"].forward_passes(guided=True, steps=50).values())
    assert 0.9 * planned < sum(work) / 2 <= planned <= 2000  # the model has two blocks
