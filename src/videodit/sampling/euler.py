"""Euler's method on the flow, with classifier-free guidance."""

from collections.abc import Callable, Mapping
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
    """The scale of each expert that has its own."""


def sigma_schedule(steps: int, shift: float) -> list[float]:
    """`steps + 1` values from 1 down to 0, evenly spaced before the shift."""
    return [shift_sigma(1 - n / steps, shift) for n in range(steps + 1)]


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
        if guidance and (scale := guidance.by_expert.get(expert, guidance.scale)) != 1:
            negative = denoiser(expert, latents, level, conditions | guidance.negative)
            velocity = {m: negative[m].lerp(v, scale) for m, v in velocity.items()}
        latents = {m: x + (next_sigma - sigma) * velocity[m] for m, x in latents.items()}
    return latents
