"""Flow matching: predict the velocity from data to noise at a random sigma."""

from collections.abc import Mapping

import torch
from pydantic import PositiveFloat
from torch import Tensor

from videodit.core.batch import Batch
from videodit.core.flow import shift_sigma, unshift_sigma
from videodit.core.seeding import Slot, uniform
from videodit.methods.method import Method
from videodit.models.denoiser import Denoiser
from videodit.models.family import SigmaWindow
from videodit.tasks.task import Task


class FlowMatching(Method):
    shift: PositiveFloat

    def loss(
        self, role: str, denoisers: Mapping[str, Denoiser], task: Task, batch: Batch
    ) -> Tensor:
        denoiser, first = denoisers[role], batch.slots[0]
        # One expert serves a whole step, and each is chosen as often as sigma falls in its window.
        draw = uniform(first.seed, "expert", first.step)
        expert = denoiser.expert_at(shift_sigma(draw, self.shift))
        sigma = torch.tensor([self._sigma(slot, denoiser.windows[expert]) for slot in batch.slots])
        noise = {
            modality: torch.stack(
                [_noise(slot, modality, clean.shape[1:]) for slot in batch.slots]
            ).to(clean.device)
            for modality, clean in batch.latents.items()
        }
        problem = task.pose(batch, noise, sigma.to(denoiser.compute.device))
        velocity = denoiser(expert, problem.latents, problem.sigma, problem.conditions)
        return problem.squared_error(velocity).mean()

    def _sigma(self, slot: Slot, window: SigmaWindow) -> float:
        low, high = (unshift_sigma(end, self.shift) for end in window)
        return shift_sigma(low + (high - low) * slot.uniform("sigma"), self.shift)


def _noise(slot: Slot, modality: str, shape: torch.Size) -> Tensor:
    return torch.randn(shape, generator=slot.generator(f"{modality} noise"))
