"""The one sampling loop that validation, `sample`, `evaluate` and `compare` share."""

from collections.abc import Callable, Collection, Sequence
from contextlib import nullcontext
from functools import partial
from itertools import pairwise
from typing import Literal, Self

import torch
from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveInt, model_validator

from videodit.core.batch import Conditions, Latents
from videodit.core.flow import Shift, shift_for, shift_sigma
from videodit.core.spec import Spec
from videodit.models.denoiser import Denoiser
from videodit.sampling.caches import CACHES
from videodit.sampling.guidance import Guidance
from videodit.sampling.solvers import SOLVERS


class Sampler(Spec):
    """The sampler's settings. The config's `validation` section explains each."""

    steps: PositiveInt
    sigmas: tuple[float, ...] | None
    shift: Shift
    last_sigma: float | None = Field(gt=0, lt=1)
    solver: Literal["euler", "unipc", "renoise"]
    guidance: NonNegativeFloat
    guidance_2: NonNegativeFloat | None
    audio_guidance: NonNegativeFloat | None
    guidance_rescale: float = Field(ge=0, le=1)
    negative_prompt: str
    cache: Literal["none", "cfg", "sen"]
    tiled_decoding: bool
    dense_first_steps: NonNegativeInt = 0
    dense_last_steps: NonNegativeInt = 0

    @model_validator(mode="after")
    def _settings_agree(self) -> Self:
        if self.sigmas is not None and not (
            len(self._levels() or ()) == self.steps
            and self.sigmas[0] == 1
            and all(a > b for a, b in pairwise([*self.sigmas, 0]))
        ):
            raise ValueError(
                f"validation.sigmas should be one for each of the {self.steps} steps, falling from "
                "1 and staying above 0"
            )
        if not self.is_guided and (self.guidance_rescale or self.cache == "cfg"):
            key = "guidance_rescale" if self.guidance_rescale else "cache=cfg"
            raise ValueError(f"validation.{key} has no effect without guidance")
        if self.solver == "renoise" and self.cache != "none":
            raise ValueError("validation.cache needs steps that differ little: not solver=renoise")
        if (dense := self.dense_first_steps + self.dense_last_steps) >= self.steps:
            raise ValueError(
                f"validation.dense_first_steps and dense_last_steps add up to {dense}, which "
                f"leaves none of the {self.steps} steps in FP4: lower them, or use "
                "precision.weight_only"
            )
        return self

    @property
    def dense_steps(self) -> set[int]:
        """The numbers, from 0, of the steps on which NVFP4 layers do not round their inputs."""
        first, last = self.dense_first_steps, self.dense_last_steps
        return {*range(first), *range(self.steps - last, self.steps)}

    @property
    def is_guided(self) -> bool:
        return not {self.guidance, self.guidance_2, self.audio_guidance} <= {None, 1}

    def schedule(self, tokens: int) -> list[float]:
        """Return the sigmas from 1 down to 0 for a clip of this many tokens."""
        shift = shift_for(self.shift, tokens, is_stretched=self.last_sigma is not None)
        return sigma_schedule(self._levels() or self.steps, shift, self.last_sigma)

    def guide(self, experts: Sequence[str], negative: Conditions) -> Guidance:
        """Return the `Guidance` for these experts. All but the first take `guidance_2`."""
        later = {} if self.guidance_2 is None else dict.fromkeys(experts[1:], self.guidance_2)
        audio = {} if self.audio_guidance is None else {"audio": self.audio_guidance}
        return Guidance(self.guidance, negative, later, audio, self.guidance_rescale)

    def _levels(self) -> tuple[float, ...] | None:
        """Return the given sigmas, if any. `renoise` may stop early: each step ends on a sample."""
        return self.sigmas and self.sigmas[: self.steps if self.solver == "renoise" else None]


def sigma_schedule(
    steps: int | Sequence[float], shift: float, last: float | None = None
) -> list[float]:
    """Return the sigmas from 1 down to 0.

    `steps` lists them before the shift, or counts evenly spaced ones. With `last`, they are then
    stretched so that the last step starts from there.
    """
    levels = [1 - n / steps for n in range(steps)] if isinstance(steps, int) else steps
    sigmas = [shift_sigma(level, shift) for level in levels]
    if last is not None and sigmas[-1] < 1:
        sigmas = [1 - (1 - sigma) * (1 - last) / (1 - sigmas[-1]) for sigma in sigmas]
    return [*sigmas, 0.0]


@torch.no_grad()
def sample(
    denoiser: Denoiser,
    noise: Latents,
    conditions: Conditions,
    sigmas: list[float],
    guidance: Guidance | None = None,
    before_step: Callable[[], None] = lambda: None,
    *,
    solver: str = "euler",
    cache: str = "none",
    fresh_noise: Callable[[], Latents] | None = None,
    dense_steps: Collection[int] = (),
) -> Latents:
    """Denoise `noise` along `sigmas`, and return the clean latents.

    `fresh_noise` draws new noise of the same shape, for a solver that adds some between steps.
    On `dense_steps`, counted from 0, NVFP4 layers do not round their inputs.
    """
    experts, any_modality = list(map(denoiser.expert_at, sigmas[:-1])), next(iter(noise.values()))
    solvers = {modality: SOLVERS[solver](sigmas) for modality in noise}
    step_cache = CACHES[cache](sigmas, experts, dense_steps)

    def guided(number: int, latents: Latents) -> Latents:
        expert, sigma = experts[number], any_modality.new_full([len(any_modality)], sigmas[number])
        positive = denoiser(expert, latents, sigma, conditions)
        if guidance is None or not guidance.acts(expert, latents):
            return positive
        negative = partial(denoiser, expert, latents, sigma, conditions | guidance.negative)
        return guidance.mix(expert, positive, step_cache.negative(number, positive, negative))

    latents = noise
    for number in range(len(experts)):
        before_step()
        with denoiser.dense_activations() if number in dense_steps else nullcontext():
            velocity = step_cache.guided(number, latents, partial(guided, number, latents))
        latents = {m: solvers[m].step(number, x, velocity[m]) for m, x in latents.items()}
        if SOLVERS[solver].renoises and (sigma := sigmas[number + 1]):
            assert fresh_noise is not None
            latents = {m: latents[m].lerp(fresh, sigma) for m, fresh in fresh_noise().items()}
    return latents
