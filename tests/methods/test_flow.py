import pytest
import torch

from videodit.core.batch import Batch
from videodit.core.device import Compute
from videodit.core.seeding import Slot
from videodit.core.shapes import ClipShape, Geometry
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
        losses.append(FlowMatching(shift=3).loss("s", {"s": denoiser}, TextToVideo(), batch))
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
