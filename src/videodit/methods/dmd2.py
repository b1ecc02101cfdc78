"""Distribution matching distillation (DMD2; Yin et al., 2024), without its discriminator.

A critic learns to denoise the student's samples. Where it and the frozen teacher denoise one of
them differently, the student moves that sample the teacher's way.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import pairwise
from typing import Literal

import torch
from pydantic import Field, NonNegativeFloat, PositiveInt, field_validator
from torch import Tensor

from videodit.core.batch import Batch, Latents
from videodit.core.flow import Shift, shift_for, shift_sigma, unshift_sigma
from videodit.core.seeding import uniform
from videodit.methods.method import STUDENT, TEACHER, Method, Role
from videodit.methods.timesteps import Window
from videodit.models.denoiser import Denoiser
from videodit.models.family import SigmaWindow
from videodit.sampling import Guidance
from videodit.tasks.task import Problem, Task

CRITIC = "critic"


class DMD2(Method):
    """`method=dmd2`: distills a teacher into a student that samples in a few steps."""

    sigmas: tuple[float, ...] = Field(min_length=1)
    rollout: Literal["data", "simulate"]
    student_every: PositiveInt
    guidance: NonNegativeFloat
    audio_guidance: NonNegativeFloat | None
    negative_prompt: str
    shift: Shift
    clamp: Window

    @field_validator("sigmas")
    @classmethod
    def _fall_from_one(cls, sigmas: tuple[float, ...]) -> tuple[float, ...]:
        if sigmas[0] != 1 or not all(a > b for a, b in pairwise([*sigmas, 0])):
            raise ValueError("should fall from 1 and stay above 0, such as [1,0.757,0.522]")
        return sigmas

    def roles(self) -> dict[str, Role]:
        return {
            STUDENT: Role(True, quantized=True, every_expert=self.rollout == "simulate"),
            TEACHER: Role(False, quantized=False, starts_as=STUDENT, every_expert=False),
            CRITIC: Role(True, quantized=False, starts_as=TEACHER, every_expert=False),
        }

    @property
    def needs_videos(self) -> bool:
        return self.rollout == "data"

    @property
    def guidance_prompt(self) -> str | None:
        return self.negative_prompt if self._is_guided else None

    @property
    def shortens_sampling(self) -> bool:
        return True

    def check(self, windows: Mapping[str, SigmaWindow]) -> None:
        for expert, (low, high) in windows.items():
            serves = f"{expert} serves sigma {low:g} to {high:g}"
            if not any(low <= sigma < high or sigma == high == 1 for sigma in self.sigmas):
                raise ValueError(
                    f"{serves}, where method.sigmas has no step: add one, or change "
                    "model.train_experts"
                )
            if high <= self.clamp[0] or self.clamp[1] < low:
                raise ValueError(f"{serves}, which is outside method.clamp: widen that")

    def check_shift(self, tokens: int) -> None:
        shift_for(self.shift, tokens, "method.shift")

    def check_task(self, task: Task, with_sound: bool) -> None:
        if self.audio_guidance is not None and not with_sound:
            raise ValueError("method.audio_guidance is for a run with sound: remove it")
        if self._is_guided and not task.can_be_guided:
            raise ValueError("method.guidance needs some task.source_dropout: use guidance=1")
        if self.negative_prompt and not (self._is_guided and task.guides_by_text):
            raise ValueError("method.negative_prompt has no effect without guidance by text")
        if not self.needs_videos and (key := task.shows_the_target):
            raise ValueError(f"task.{key} needs the videos: remove it, or use method.rollout=data")

    def updates(self, step: int) -> Sequence[str]:
        """Put the student first, so that the critic scores it as the last step left it."""
        return [CRITIC] if step % self.student_every else [STUDENT, CRITIC]

    def loss(
        self, role: str, denoisers: Mapping[str, Denoiser], task: Task, batch: Batch
    ) -> Tensor:
        with torch.set_grad_enabled(role == STUDENT and torch.is_grad_enabled()):
            sample = self._generate(denoisers[STUDENT], task, batch, role)
        # From here on the student's sample stands in for the data.
        fake = replace(batch, latents={m: x.detach() for m, x in sample.items()})
        critic = denoisers[CRITIC]
        expert, sigma = self._score_sigma(critic, batch, role)
        problem = task.varied(
            task.add_noise(fake, batch.noise(f"{role}'s score noise"), sigma), fake
        )
        if role == CRITIC:
            return problem.squared_error(problem.predict(critic, expert)).mean()

        with torch.no_grad():
            real = problem.estimate(self._guided(denoisers[TEACHER], expert, task, problem, batch))
            criticised = problem.estimate(problem.predict(critic, expert))
        targets = {}
        for modality, x in fake.latents.items():
            # For each sample apart, so that the result does not depend on how a batch is split.
            error = problem.mean(modality, (x - real[modality]).abs())
            error = error.view(-1, *[1] * (x.ndim - 1))
            step = (criticised[modality] - real[modality]) / error
            # Only 0/0 is forgiven: a role that has diverged must show as a loss that is not finite.
            targets[modality] = x - step.where(error != 0, 0)
        return replace(problem, target=targets).squared_error(sample).mean() / 2

    @property
    def _is_guided(self) -> bool:
        return not {self.guidance, self.audio_guidance} <= {None, 1}

    def _generate(self, student: Denoiser, task: Task, batch: Batch, role: str) -> Latents:
        """Return the student's estimate of the data at one of its steps, the one with a graph."""
        # One expert serves the whole update, and is drawn as often as its steps come up.
        experts, first = [student.expert_at(sigma) for sigma in self.sigmas], batch.slots[0]
        trained = [name for name in experts if name in student.trained]
        expert = trained[int(uniform(first.seed, f"{role}'s expert", first.step) * len(trained))]
        steps = [step for step, name in enumerate(experts) if name == expert]
        drawn = [steps[int(slot.uniform(f"{role}'s step") * len(steps))] for slot in batch.slots]
        if self.rollout == "simulate":
            batch = self._simulated(student, task, batch, role, drawn, max(steps))
        sigma = student.compute.tensor([self.sigmas[step] for step in drawn])
        problem = task.varied(task.add_noise(batch, batch.noise(f"{role}'s noise"), sigma), batch)
        found = problem.estimate(problem.predict(student, expert))
        # What no loss counts, such as a frame that was given, is the data's own.
        masks = problem.loss_masks.items()
        return found | {m: found[m].where(mask > 0, batch.latents[m]) for m, mask in masks}

    @torch.no_grad()
    def _simulated(
        self, student: Denoiser, task: Task, batch: Batch, role: str, drawn: list[int], last: int
    ) -> Batch:
        """Return the batch with the latents that the student's sampler has before each drawn step.

        All steps up to `last` run whatever was drawn: sharded ranks must make the same calls.
        """
        kept = latents = {m: torch.zeros_like(x) for m, x in batch.latents.items()}
        for step, sigma in enumerate(self.sigmas[:last]):
            noise = batch.noise(f"{role}'s noise at step {step}")
            sigmas = student.compute.tensor([sigma] * len(drawn))
            problem = task.add_noise(replace(batch, latents=latents), noise, sigmas)
            latents = problem.estimate(problem.predict(student, student.expert_at(sigma)))
            kept = {
                m: torch.stack([(x if k > step else kept[m])[n] for n, k in enumerate(drawn)])
                for m, x in latents.items()
            }
        return replace(batch, latents=kept)

    def _score_sigma(self, critic: Denoiser, batch: Batch, role: str) -> tuple[str, Tensor]:
        """Draw one expert for the whole update, and shifted, clamped sigmas in its window."""
        shift = shift_for(self.shift, critic.geometry.tokens(batch.shape), "method.shift")
        first = batch.slots[0]

        def draw(share: float, window: SigmaWindow) -> float:
            low, high = (unshift_sigma(end, shift) for end in window)
            return shift_sigma(low + share * (high - low), shift)

        ends = [end for expert in critic.trained for end in critic.windows[expert]]
        share = uniform(first.seed, f"{role}'s score expert", first.step)
        expert = critic.expert_at(draw(share, (min(ends), max(ends))))
        sigmas = (
            draw(slot.uniform(f"{role}'s score sigma"), critic.windows[expert])
            for slot in batch.slots
        )
        return expert, critic.compute.tensor(
            [min(max(sigma, self.clamp[0]), self.clamp[1]) for sigma in sigmas]
        )

    def _guided(
        self, teacher: Denoiser, expert: str, task: Task, problem: Problem, batch: Batch
    ) -> Latents:
        predict = partial(teacher, expert, problem.latents, problem.sigma)
        if not self._is_guided:
            return predict(problem.conditions)
        audio = {} if self.audio_guidance is None else {"audio": self.audio_guidance}
        negative = problem.conditions | batch.negative | task.negative(problem.conditions)
        guidance = Guidance(self.guidance, by_modality=audio)
        return guidance.mix(expert, predict(problem.conditions), predict(negative))
