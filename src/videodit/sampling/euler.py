"""Euler's method on the flow, with classifier-free guidance."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import pairwise

import torch

from videodit.core.batch import Conditions, Latents
from videodit.core.flow import shift_sigma
from videodit.models.denoiser import Denoiser


@dataclass(frozen=True)
class Guidance:
    """The velocity is `negative + scale * (positive - negative)`, as in diffusers."""

    scale: float
    negative: Conditions
    by_expert: Mapping[str, float] = field(default_factory=dict)
    by_modality: Mapping[str, float] = field(default_factory=dict)
    """The scale of each expert, or modality, that has its own."""

    def scales(self, expert: str, modalities: Iterable[str]) -> dict[str, float]:
        scale = self.by_expert.get(expert, self.scale)
        return {modality: self.by_modality.get(modality, scale) for modality in modalities}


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
) -> Latents:
    latents, any_modality = noise, next(iter(noise.values()))
    for sigma, next_sigma in pairwise(sigmas):
        before_step()
        expert, level = denoiser.expert_at(sigma), any_modality.new_full([len(any_modality)], sigma)
        velocity = denoiser(expert, latents, level, conditions)
        if guidance and set((scales := guidance.scales(expert, velocity)).values()) != {1}:
            negative = denoiser(expert, latents, level, conditions | guidance.negative)
            velocity = {m: negative[m].lerp(v, scales[m]) for m, v in velocity.items()}
        latents = {m: x + (next_sigma - sigma) * velocity[m] for m, x in latents.items()}
    return latents
