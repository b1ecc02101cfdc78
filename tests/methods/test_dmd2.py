"""DMD2 on Gaussians, whose denoisers have a closed form. The teacher's data is N(1, 0.5²) with the
caption and N(0, 0.5²) without, so under guidance w it is N(w, 0.5²).
"""

from dataclasses import replace

import pytest
import torch
from torch import nn

from videodit.core.batch import Batch
from videodit.core.device import Compute
from videodit.core.seeding import Slot
from videodit.core.shapes import ClipShape, Geometry
from videodit.methods import DMD2
from videodit.models.denoiser import Denoiser
from videodit.tasks import TextToVideo


class Gaussian(nn.Module):
    def __init__(self, mean, spread):
        super().__init__()
        self.mean = nn.Parameter(torch.tensor(mean))
        self.log_spread = nn.Parameter(torch.tensor(spread).log())
        self.calls = []

    def forward(self, y, sigma, captioned):
        mean, variance, kept = self.mean * captioned, self.log_spread.exp() ** 2, 1 - sigma
        return mean + kept * variance * (y - kept * mean) / (kept**2 * variance + sigma**2)


class Affine(nn.Module):
    """A student with a mean and a spread for each of its steps."""

    def __init__(self, mean, spread, sigmas=(1.0,)):
        super().__init__()
        self.sigmas, self.calls = torch.tensor(sigmas), []
        self.mean = nn.Parameter(torch.full([len(sigmas)], mean))
        self.spread = nn.Parameter(torch.full([len(sigmas)], spread))

    def forward(self, z, sigma, captioned):
        step = (sigma[..., None] - self.sigmas).abs().argmin(-1)
        return self.mean[step] + self.spread[step] * z


class Toy:
    """A family whose models give the data. `windows` are its experts'."""

    def __init__(self, **windows):
        self.windows = windows or {"only": (0.0, 1.0)}

    def geometry(self):
        return Geometry("Toy", None, 4, 16)

    def experts(self):
        return self.windows

    def velocity(self, model, latents, sigma, conditions):
        y, sigma = latents["video"], sigma[:, None]
        data = model(y, sigma, conditions["text"])
        model.calls.append((y.detach(), sigma.flatten(), data.detach()))
        return {"video": (y - data) / sigma}


def roles(student, critic, **windows):
    found = {}
    for name, model in [("student", student), ("teacher", Gaussian(1.0, 0.5)), ("critic", critic)]:
        found[name] = denoiser = Denoiser(Toy(**windows), Compute(torch.device("cpu"), torch.float))
        for expert in denoiser.windows:
            denoiser.add_expert(expert, model, None)
            denoiser.trained[expert] = frozenset()
    return found


def batch(step=1, size=8, elements=128, data=0.0):
    slots, text = [Slot(0, step, n) for n in range(size)], torch.ones(size, 1)
    latents = {"video": torch.full([size, elements], data)}
    return Batch(slots, [], ClipShape(1, 16, 16, 1), latents, {"text": text}, {"text": 0 * text})


def dmd2(**changes):
    settings = {"sigmas": [1.0], "rollout": "simulate", "student_every": 5, "guidance": 3.0}
    settings |= {"audio_guidance": None, "negative_prompt": ""}
    return DMD2(**settings | {"shift": 3.0, "clamp": (0.02, 0.98)} | changes)


def loss(method, role, denoisers, given):
    return method.loss(role, denoisers, TextToVideo(first_frame=0), given)


@pytest.mark.parametrize(("guidance", "error"), [(1, 0.947), (2, 1.617), (3, 2.403)])
def test_the_students_gradient_is_the_closed_form(guidance, error):
    student, method = Affine(0.0, 1.0), dmd2(guidance=guidance, clamp=(0.5, 0.500001))
    denoisers = roles(student, Gaussian(0.0, 1.0))
    loss(method, "student", denoisers, batch(size=1, elements=400_000)).backward()
    assert student.mean.grad.item() * error == pytest.approx(-0.8 * guidance, abs=0.01)
    assert student.spread.grad.item() * error == pytest.approx(0.3, abs=0.015)
    assert all(
        p.grad is None for name in ("teacher", "critic") for p in denoisers[name].parameters()
    )


def trained(method, steps=1000, sign=1, step_engines=("student", "critic"), data=0.0):
    denoisers = roles(Affine(1.0, 0.05, method.sigmas), Gaussian(1.0, 0.5))
    optimizers = {
        name: torch.optim.Adam(denoisers[name].parameters(), betas=(0.0, 0.999))
        for name in step_engines
    }
    for step in range(1, steps + 1):
        for role in filter(optimizers.__contains__, method.updates(step)):
            found = loss(method, role, denoisers, batch(step, data=data))
            (found * (sign if role == "student" else 1)).backward()
            optimizers[role].param_groups[0]["lr"] = 0.03 * (1 - step / steps)
            optimizers[role].step()
            optimizers[role].zero_grad()
    return denoisers["student"].only


def reaches(student, mean):
    return abs(student.mean - mean) < 0.1 and abs(student.spread - 0.5) < 0.05


@pytest.mark.parametrize("guidance", [1, 3])
def test_a_one_step_student_becomes_the_guided_teacher(guidance):
    assert reaches(trained(dmd2(guidance=guidance)), guidance)


def test_that_check_fails_for_each_fault():
    assert not reaches(trained(dmd2(), sign=-1), 3)
    assert not reaches(trained(dmd2(guidance=4)), 3)
    assert not reaches(trained(dmd2(), step_engines=["student"]), 3)


@pytest.mark.ci
@pytest.mark.parametrize("rollout", ["data", "simulate"])
def test_a_three_step_students_pooled_output_has_the_guided_mean(rollout):
    """The critic is not told the step, so only the outputs of all steps together are matched."""
    method = dmd2(sigmas=[1.0, 0.757, 0.522], rollout=rollout)
    student = trained(method, 1500, data=1.0)
    loss(method, "critic", roles(student, Gaussian(0.0, 1.0)), batch(size=3000, data=1.0))
    assert student.calls[-1][2].mean().item() == pytest.approx(3, abs=0.1)


def test_backward_simulation_renoises_the_students_own_estimates_with_a_fixed_number_of_calls():
    sigmas = [1.0, 0.75, 0.5]
    student, method = Affine(0.0, 0.0, sigmas), dmd2(sigmas=sigmas)
    student.mean.data = torch.tensor([8.0, -8.0, 0.0])
    denoisers = roles(student, Gaussian(0.0, 1.0))
    for step in range(1, 9):
        loss(method, "critic", denoisers, batch(step, size=1))
        assert len(student.calls) == 3 * step
    loss(method, "critic", denoisers, batch(size=60, elements=1000, data=100.0))
    given, sigma, _ = student.calls[-1]
    for level, mean in [(1.0, 0), (0.75, 2), (0.5, -4)]:
        own = given[sigma == level]
        assert (own.mean().item(), own.std().item()) == pytest.approx((mean, level), abs=0.03)


def test_the_score_sigma_is_shifted_and_then_clamped():
    critic = Gaussian(0.0, 1.0)
    loss(dmd2(), "critic", roles(Affine(0.0, 1.0), critic), batch(size=6000, elements=1))
    sigma = critic.calls[0][1]
    shares = [(sigma == end).float().mean().item() for end in (0.98, 0.02)]
    assert shares == pytest.approx([0.0577, 0.0068], rel=0.35)
    assert sigma.median().item() == pytest.approx(0.75, abs=0.015)


def test_each_update_stays_with_one_expert():
    student, critic = Affine(0.0, 1.0, [1.0, 0.7, 0.5]), Gaussian(0.0, 1.0)
    denoisers = roles(student, critic, high=(0.875, 1.0), low=(0.0, 0.875))
    for step in range(1, 101):
        loss(dmd2(sigmas=[1.0, 0.7, 0.5], rollout="data"), "critic", denoisers, batch(step))
    for model in (student, critic):
        sides = [set((sigma >= 0.875).tolist()) for _, sigma, _ in model.calls]
        assert 20 < sides.count({True}) == 100 - sides.count({False}) < 45


def test_the_loss_does_not_depend_on_how_the_batch_is_split():
    denoisers, whole = roles(Affine(0.0, 1.0), Gaussian(0.0, 1.0)), batch(size=2)
    halves = [replace(batch(size=1), slots=[slot]) for slot in whole.slots]
    for role in ("student", "critic"):
        parts = [loss(dmd2(), role, denoisers, half).item() for half in halves]
        assert loss(dmd2(), role, denoisers, whole).item() == pytest.approx(sum(parts) / 2)


def test_a_teacher_that_is_not_finite_shows_in_the_loss():
    denoisers = roles(Affine(0.0, 1.0), Gaussian(0.0, 1.0))
    denoisers["teacher"].only.mean.data.fill_(torch.nan)
    assert loss(dmd2(), "student", denoisers, batch()).isnan()
