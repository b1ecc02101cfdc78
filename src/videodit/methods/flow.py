"""Flow matching: predict the velocity from data to noise at a random sigma."""

import math
from collections.abc import Mapping
from dataclasses import replace
from functools import cache
from statistics import fmean
from typing import Literal, Self

import torch
from pydantic import Field, PositiveFloat, model_validator
from torch import Tensor

from videodit.core.batch import Batch
from videodit.core.seeding import Slot, uniform
from videodit.methods.method import STUDENT, TEACHER, Method, Role
from videodit.methods.timesteps import Timesteps
from videodit.models.denoiser import Denoiser
from videodit.models.family import SigmaWindow
from videodit.tasks.task import Task


class FlowMatching(Method, Timesteps):
    weighting: Literal["none", "midpoint", "min_snr"] = "none"
    snr_gamma: PositiveFloat = 5.0
    teacher_weight: float = Field(default=0.0, ge=0, le=1)

    @model_validator(mode="after")
    def _gamma_has_an_effect(self) -> Self:
        self.only_under("weighting", ["min_snr"], "snr_gamma")
        return self

    def roles(self) -> dict[str, Role]:
        teacher = Role(trains=False, quantized=False, starts_as=STUDENT, every_expert=False)
        return super().roles() | ({TEACHER: teacher} if self.teacher_weight else {})

    def check(self, windows: Mapping[str, SigmaWindow]) -> None:
        for expert, (low, high) in windows.items():
            if not self.for_tokens(1024).share((low, high)):
                raise ValueError(
                    f"method.window={list(self.window)} leaves nothing of {low:g} to {high:g}, "
                    f"where {expert} trains: widen it, or change model.train_experts"
                )

    def loss(
        self, role: str, denoisers: Mapping[str, Denoiser], task: Task, batch: Batch
    ) -> Tensor:
        denoiser, slots = denoisers[role], batch.slots
        draws = self.for_tokens(denoiser.geometry.tokens(batch.shape))
        expert = draws._expert(denoiser, slots[0])
        window, tensor = denoiser.windows[expert], denoiser.compute.tensor
        sigmas = [draws.sigma(slot.uniform("sigma"), window) for slot in slots]
        problem = task.pose(batch, batch.noise(), tensor(sigmas))
        problem = task.varied(problem, batch)
        if self.teacher_weight:
            with torch.no_grad():
                taught = problem.ask(denoisers[TEACHER], expert)
            mixed = {m: v.lerp(taught[m], self.teacher_weight) for m, v in problem.target.items()}
            problem = replace(problem, target=mixed)
        errors = problem.squared_error(problem.ask(denoiser, expert))
        if self.weighting != "none":
            errors = errors * tensor([draws.weight(sigma, window) for sigma in sigmas])
        return errors.mean()

    def weight(self, sigma: float, window: SigmaWindow) -> float:
        """A function of that sample's sigma alone, so that it is right at any batch size."""
        if self.weighting == "midpoint":
            return _bell(sigma) / _mean_bell(self, window)
        if self.weighting == "min_snr":  # min(SNR, gamma) on the data's error, which is sigma * v's
            return min((1 - sigma) ** 2, self.snr_gamma * sigma**2)
        return 1.0

    def _expert(self, denoiser: Denoiser, slot: Slot) -> str:
        """One serves a whole step on every rank, as often as sigma falls in its window."""
        ends = [end for expert in denoiser.trained for end in denoiser.windows[expert]]
        sigma = self.sigma(uniform(slot.seed, "expert", slot.step), (min(ends), max(ends)))
        return denoiser.expert_at(sigma) if len(ends) > 2 else next(iter(denoiser.trained))


def _bell(sigma: float) -> float:
    return math.exp(-2 * (sigma - 0.5) ** 2) - math.exp(-0.5)


@cache
def _mean_bell(timesteps: Timesteps, window: SigmaWindow) -> float:
    """For each expert apart, or the high-noise one would learn at a third of the other's pace."""
    return fmean(_bell(timesteps.sigma((n + 0.5) / 1000, window)) for n in range(1000))
