from dataclasses import replace

import pytest
import torch

from videodit.core.batch import Batch
from videodit.core.device import Compute
from videodit.core.seeding import Slot
from videodit.core.shapes import ClipShape, Geometry
from videodit.lora.layer import adapt
from videodit.methods import FlowMatching
from videodit.models.denoiser import Denoiser
from videodit.tasks import TextToVideo
from videodit.tasks.task import Problem

CLEAN = torch.linspace(-1, 1, 64).view(1, 1, 4, 4, 4)


class Oracle:
    """A family with two experts that knows the one clip, so its velocity is exact."""

    def __init__(self):
        self.calls = []

    def geometry(self):
        return Geometry("Oracle", None, 4, 16)

    def experts(self):
        return {"high": (0.875, 1.0), "low": (0.0, 0.875)}

    def velocity(self, model, latents, sigma, conditions):
        self.calls.append((model.name, sigma))
        return {"video": (latents["video"] - CLEAN) / sigma.view(-1, 1, 1, 1, 1)}


@pytest.fixture(scope="module")
def steps():
    family = Oracle()
    denoiser = Denoiser(family, Compute(torch.device("cpu"), torch.float32))
    for name in family.experts():
        denoiser.add_expert(name, torch.nn.Identity(), None)
        denoiser.get_submodule(name).name = name
        denoiser.trained[name] = frozenset()
    losses = []
    for step in range(1, 1001):
        slots = [Slot(0, step, 0), Slot(0, step, 1)]
        batch = Batch(
            slots,
            ["a", "a"],
            ClipShape(13, 64, 64, 16),
            {"video": CLEAN.expand(2, -1, -1, -1, -1)},
            {},
        )
        losses.append(
            FlowMatching(shift=3, timesteps="uniform").loss(
                "s", {"s": denoiser}, TextToVideo(first_frame=0), batch
            )
        )
    return torch.stack(losses), family.calls


def test_the_exact_velocity_has_no_loss(steps):
    assert steps[0].max() < 1e-6


def test_sigma_is_uniform_before_the_shift(steps):
    sigma = torch.cat([sigma for _, sigma in steps[1]])
    quartiles = sigma.quantile(torch.tensor([0.25, 0.5, 0.75]))
    assert quartiles.tolist() == pytest.approx([0.5, 0.75, 0.9], abs=0.03)


def test_one_expert_serves_a_step_inside_its_own_window(steps):
    assert all(((sigma >= 0.875) == (expert == "high")).all() for expert, sigma in steps[1])
    assert sum(expert == "high" for expert, _ in steps[1]) == pytest.approx(300, abs=40)


def test_a_loss_mask_averages_over_what_it_keeps():
    mask = torch.tensor([[[1.0, 0.0]], [[0.0, 0.0]]])
    problem = Problem({}, torch.ones(2), {}, {"video": torch.zeros(2, 3, 2)}, {"video": mask})
    velocity = {"video": torch.tensor([2.0, 9.0]).expand(2, 3, 2)}
    assert problem.squared_error(velocity).tolist() == [4, 0]


class Linear:
    """A family whose velocity is what its one linear makes of the text."""

    geometry = Oracle.geometry

    def experts(self):
        return {"only": (0.0, 1.0)}

    def velocity(self, model, latents, sigma, conditions):
        return {"video": model(conditions["text"]).view(-1, 1, 1, 1, 1).expand_as(CLEAN)}


def loss_with_a_lora(**settings):
    """The base gives 2 for each unit of text, and its LoRA 1 more. The noise is the data.

    Return the loss, and its gradient for the LoRA's last factor.
    """
    denoiser = Denoiser(Linear(), Compute(torch.device("cpu"), torch.float32))
    adapt(layer := torch.nn.Linear(1, 1, bias=False), rank=1, scale=1.0)
    for parameter, value in zip(layer.parameters(), (2.0, 1.0, 1.0), strict=True):
        parameter.data = torch.full((1, 1), value)
    denoiser.add_expert("only", layer, None)
    denoiser.trained["only"] = frozenset()
    slots, shape = [Slot(0, 1, 0)], ClipShape(13, 64, 64, 16)
    batch = Batch(slots, ["a"], shape, {"video": CLEAN}, {"text": torch.tensor([[1.0]])})
    batch = replace(batch, latents=batch.noise(), negative={"text": torch.tensor([[0.5]])})
    batch = replace(batch, prompts={"b": {"text": torch.tensor([[4.0]])}})
    method = FlowMatching(shift=1, timesteps="uniform", **settings)
    (loss := method.loss("s", {"s": denoiser}, TextToVideo(first_frame=0), batch)).backward()
    return loss.item(), list(layer.parameters())[-1].grad.item()


def test_preservation_adds_what_the_lora_changes_under_another_prompt():
    assert loss_with_a_lora() == (3**2, 2 * 3)
    preserving = loss_with_a_lora(preservation_weight=0.5, preservation_prompts=["b"])
    assert preserving == (3**2 + 4**2 / 2, 2 * 3 + 4 * 4)


def test_the_guidance_loss_moves_the_target_away_from_the_velocity_for_no_text():
    assert loss_with_a_lora(guidance=3)[0] == (3 - (1.5 + 3 * (0 - 1.5))) ** 2
    assert 3**2 < loss_with_a_lora(guidance=3, guidance_schedule="sigma")[0] < 6**2
