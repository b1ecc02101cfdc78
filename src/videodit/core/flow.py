"""Flow matching. sigma runs from 0 (data) to 1 (pure noise)."""

import math
from typing import Annotated, Literal

from pydantic import BeforeValidator
from torch import Tensor


def _positive_or_tokens(shift: object) -> object:
    if shift != "tokens" and not (type(shift) in (int, float) and shift > 0):  # type: ignore[operator]
        raise ValueError("should be greater than 0, or `tokens` for a shift that grows with them")
    return shift


Shift = Annotated[float | Literal["tokens"], BeforeValidator(_positive_or_tokens)]


def shift_for(shift: Shift, tokens: int) -> float:
    """Return the shift as a number.

    `tokens` is LTX-2's rule: its logarithm is 0.95 at 1,024 video tokens and 2.05 at 4,096.
    """
    return math.exp(0.95 + 1.1 * (tokens - 1024) / 3072) if shift == "tokens" else shift


def shift_sigma(u: float, shift: float) -> float:
    """Map [0, 1] onto itself; a shift above 1 moves it towards noise."""
    return shift * u / (1 + (shift - 1) * u)


def add_noise(clean: Tensor, noise: Tensor, sigma: Tensor) -> Tensor:
    """Interpolate from the data to the noise. clean, noise: [B, ...]; sigma: [B]."""
    sigma = sigma.view(-1, *[1] * (clean.ndim - 1))
    return (1 - sigma) * clean + sigma * noise


def clean_estimate(noisy: Tensor, velocity: Tensor, sigma: Tensor) -> Tensor:
    """Return the clean data that a velocity points to. noisy, velocity: [B, ...]; sigma: [B]."""
    return noisy - sigma.view(-1, *[1] * (noisy.ndim - 1)) * velocity


def target_velocity(clean: Tensor, noise: Tensor) -> Tensor:
    """Return the training target: the derivative of `add_noise` with respect to sigma."""
    return noise - clean


def unshift_sigma(sigma: float, shift: float) -> float:
    """Invert `shift_sigma`."""
    return shift_sigma(sigma, 1 / shift)
