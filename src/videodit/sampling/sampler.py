"""The one sampler of validation, `sample`, `evaluate` and `compare`."""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import pairwise
from typing import Literal, Self

import torch
from pydantic import Field, NonNegativeFloat, PositiveInt, model_validator

from videodit.core.batch import Conditions, Latents
from videodit.core.flow import Shift, shift_for, shift_sigma
from videodit.core.spec import Spec
from videodit.models.denoiser import Denoiser
from videodit.sampling.caches import CACHES
from videodit.sampling.guidance import Guidance
from videodit.sampling.solvers import SOLVERS


class Sampler(Spec):
    """Its settings, which the config's `validation` section explains."""

    steps: PositiveInt
    sigmas: tuple[float, ...] | None = None
    shift: Shift
    last_sigma: float | None = Field(default=None, gt=0, lt=1)
    solver: Literal["euler", "unipc", "renoise"] = "euler"
    guidance: NonNegativeFloat
    guidance_2: NonNegativeFloat | None = None
    audio_guidance: NonNegativeFloat | None = None
    guidance_rescale: float = Field(default=0.0, ge=0, le=1)
    negative_prompt: str
    cache: Literal["none", "cfg", "sen"] = "none"
    tiled_decoding: bool = False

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
        return self

    @property
    def is_guided(self) -> bool:
        return not {self.guidance, self.guidance_2, self.audio_guidance} <= {None, 1}

    def schedule(self, tokens: int) -> list[float]:
        shift = shift_for(self.shift, tokens)
        return sigma_schedule(self._levels() or self.steps, shift, self.last_sigma)

    def guide(self, experts: Sequence[str], negative: Conditions) -> Guidance:
        later = {} if self.guidance_2 is None else dict.fromkeys(experts[1:], self.guidance_2)
        audio = {} if self.audio_guidance is None else {"audio": self.audio_guidance}
        return Guidance(self.guidance, negative, later, audio, self.guidance_rescale)

    def _levels(self) -> tuple[float, ...] | None:
        """Every step of `renoise` ends on a whole sample, so it may leave out the last ones."""
        return self.sigmas and self.sigmas[: self.steps if self.solver == "renoise" else None]


def sigma_schedule(
    steps: int | Sequence[float], shift: float, last: float | None = None
) -> list[float]:
    """From 1 down to 0. `steps` are the sigmas before the shift, or how many evenly spaced ones.

    With `last`, they are then stretched so that the last step starts from there.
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
) -> Latents:
    """`fresh_noise` draws another such as `noise`, for a solver that needs them."""
    experts, any_modality = list(map(denoiser.expert_at, sigmas[:-1])), next(iter(noise.values()))
    solvers, memory = {m: SOLVERS[solver](sigmas) for m in noise}, CACHES[cache](sigmas, experts)

    def guided(number: int, latents: Latents) -> Latents:
        expert, sigma = experts[number], any_modality.new_full([len(any_modality)], sigmas[number])
        positive = denoiser(expert, latents, sigma, conditions)
        if guidance is None or not guidance.acts(expert, latents):
            return positive
        negative = partial(denoiser, expert, latents, sigma, conditions | guidance.negative)
        return guidance.mix(expert, positive, memory.negative(number, positive, negative))

    latents = noise
    for number in range(len(experts)):
        before_step()
        velocity = memory.guided(number, latents, partial(guided, number, latents))
        latents = {m: solvers[m].step(number, x, velocity[m]) for m, x in latents.items()}
        if SOLVERS[solver].renoises and (sigma := sigmas[number + 1]):
            assert fresh_noise is not None
            latents = {m: latents[m].lerp(fresh, sigma) for m, fresh in fresh_noise().items()}
    return latents
