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
from videodit.methods.method import STUDENT, TEACHER, Method, Role
from videodit.methods.timesteps import Timesteps
from videodit.models.denoiser import Denoiser
from videodit.models.family import SigmaWindow
from videodit.tasks.task import Task


class FlowMatching(Method, Timesteps):
    """`method=flow`: the squared error of the velocity, optionally against a teacher's."""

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

    @property
    def takes_teacher_samples(self) -> bool:
        # Below 1 the student would partly learn to reproduce guided samples without guidance.
        return self.teacher_weight == 1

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
        denoiser, tensor = denoisers[role], denoisers[role].compute.tensor
        expert, sigmas = self.draw(denoiser, batch)
        problem = task.add_noise(batch, batch.noise(), tensor(sigmas))
        problem = task.varied(problem, batch)
        if self.teacher_weight:
            with torch.no_grad():
                taught = problem.predict(denoisers[TEACHER], expert)
            mixed = {m: v.lerp(taught[m], self.teacher_weight) for m, v in problem.target.items()}
            problem = replace(problem, target=mixed)
        errors = problem.squared_error(problem.predict(denoiser, expert))
        if self.weighting != "none":
            shifted = self.for_tokens(denoiser.geometry.tokens(batch.shape))
            errors = errors * tensor([shifted.weight(s, denoiser.windows[expert]) for s in sigmas])
        return errors.mean()

    def weight(self, sigma: float, window: SigmaWindow) -> float:
        """Return a sample's weight. It depends on its sigma alone, and so on no batch size."""
        if self.weighting == "midpoint":
            return _bell(sigma) / _mean_bell(self, window)
        if self.weighting == "min_snr":  # min(SNR, gamma) on the data's error, which is sigma * v's
            return min((1 - sigma) ** 2, self.snr_gamma * sigma**2)
        return 1.0


def _bell(sigma: float) -> float:
    return math.exp(-2 * (sigma - 0.5) ** 2) - math.exp(-0.5)


@cache
def _mean_bell(timesteps: Timesteps, window: SigmaWindow) -> float:
    """Return the bell's mean in one expert's window.

    With one mean for both, the high-noise expert would learn at a third of the other's pace.
    """
    return fmean(_bell(timesteps.sigma((n + 0.5) / 1000, window)) for n in range(1000))
