"""Flow matching: predict the velocity from data to noise at a random sigma."""

import math
from collections.abc import Mapping
from dataclasses import replace
from functools import cache
from statistics import fmean
from typing import Literal, Self

import torch
import torch.distributed as dist
from pydantic import Field, NonNegativeFloat, PositiveFloat, model_validator
from torch import Tensor

from videodit.core.batch import Batch
from videodit.lora.layer import at_strength
from videodit.methods.method import STUDENT, TEACHER, Method, Role
from videodit.methods.timesteps import Timesteps
from videodit.models.denoiser import Denoiser
from videodit.models.family import SigmaWindow
from videodit.tasks.task import Problem, Task


class FlowMatching(Method, Timesteps):
    """`method=flow`: the squared error of the velocity, optionally against a teacher's."""

    weighting: Literal["none", "midpoint", "min_snr"] = "none"
    snr_gamma: PositiveFloat = 5.0
    teacher_weight: float = Field(default=0.0, ge=0, le=1)
    preservation_weight: NonNegativeFloat = 0.0
    preservation_prompts: tuple[str, ...] = Field(
        default=("", "a person", "an animal", "a landscape", "a street"), min_length=1
    )
    guidance: float = Field(default=1.0, ge=1)
    guidance_schedule: Literal["constant", "sigma"] = "constant"

    @model_validator(mode="after")
    def _every_option_has_an_effect(self) -> Self:
        self.only_under("weighting", ["min_snr"], "snr_gamma")
        if self.changed("preservation_prompts") and not self.preservation_weight:
            raise ValueError("preservation_prompts has no effect without preservation_weight")
        if self.changed("guidance_schedule") and self.guidance == 1:
            raise ValueError("guidance_schedule has no effect without a guidance above 1")
        return self

    @property
    def guidance_prompt(self) -> str | None:
        return "" if self.guidance > 1 else None

    @property
    def other_prompts(self) -> tuple[str, ...]:
        return self.preservation_prompts if self.preservation_weight else ()

    def check_task(self, task: Task, with_sound: bool) -> None:
        if self.guidance > 1 and not task.guides_by_text:
            raise ValueError(f"task={task.label} is not guided by text: remove method.guidance")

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
        if self.guidance > 1:
            problem = self._with_guided_target(problem, denoiser, expert, batch)
        weights = torch.ones_like(problem.sigma)
        if self.weighting != "none":
            shifted = self.for_tokens(denoiser.geometry.tokens(batch.shape))
            weights = tensor([shifted.weight(s, denoiser.windows[expert]) for s in sigmas])
        drift: Tensor | float = 0.0
        if self.preservation_weight:
            drift = self._drift(problem, denoiser, expert, batch, weights)
            drift = self.preservation_weight * drift
        return (problem.squared_error(problem.predict(denoiser, expert)) * weights).mean() + drift

    def _with_guided_target(
        self, problem: Problem, denoiser: Denoiser, expert: str, batch: Batch
    ) -> Problem:
        """Move the target away from the model's own velocity for no text, as guidance would.

        A model with guidance distilled into it predicts that, and the plain target would undo it.
        """
        with torch.no_grad():
            unguided = replace(problem, conditions=problem.conditions | batch.negative)
            free = unguided.predict(denoiser, expert)
        scale = torch.full_like(problem.sigma, self.guidance)
        if self.guidance_schedule == "sigma":
            scale = 1 + (scale - 1) * problem.sigma
        target = {
            m: free[m].lerp(v, scale.view(-1, *[1] * (v.ndim - 1)))
            for m, v in problem.target.items()
        }
        return replace(problem, target=target)

    def _drift(
        self, problem: Problem, denoiser: Denoiser, expert: str, batch: Batch, weights: Tensor
    ) -> Tensor:
        """Return how far the LoRA moves the velocity under other prompts, as a weighted mean."""
        prompts = self.preservation_prompts
        drawn = [prompts[int(s.uniform("preservation") * len(prompts))] for s in batch.slots]
        other = replace(problem, conditions=problem.conditions | batch.text_of(drawn))
        with torch.no_grad(), at_strength(denoiser, 0.0):
            other = replace(other, target=other.predict(denoiser, expert))
        drift = (other.squared_error(other.predict(denoiser, expert)) * weights).mean()
        if dist.is_initialized() or not drift.requires_grad:  # ranks share one backward pass
            return drift
        # Its gradient is taken now, so that this pass and the main one are never held together.
        # The result has the same value and gradient, and holds no activations.
        trained = [p for p in denoiser.parameters() if p.requires_grad]
        pairs = zip(trained, torch.autograd.grad(drift, trained, allow_unused=True), strict=True)
        return drift.detach() + sum(((p - p.detach()) * g).sum() for p, g in pairs if g is not None)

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
