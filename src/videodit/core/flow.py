"""Flow matching. sigma runs from 0 (data) to 1 (pure noise)."""

import math
from typing import Annotated, Literal

from pydantic import BeforeValidator
from torch import Tensor

from videodit.core.errors import UserError


def _positive_or_tokens(shift: object) -> object:
    if shift != "tokens" and not (type(shift) in (int, float) and shift > 0):  # type: ignore[operator]
        raise ValueError("should be greater than 0, or `tokens` for a shift that grows with them")
    return shift


Shift = Annotated[float | Literal["tokens"], BeforeValidator(_positive_or_tokens)]
MAX_SHIFT = 100
"""Above this, over half of all sigmas leave less than 1% of the clip. Real models use up to 17."""


def shift_for(
    shift: Shift, tokens: int, key: str = "validation.shift", *, is_stretched: bool = False
) -> float:
    """Return the shift as a number, or raise a UserError that names `key` if it is absurd.

    `tokens` is LTX-2's rule: its logarithm is 0.95 at 1,024 video tokens and 2.05 at 4,096. It
    passes `MAX_SHIFT` at about 11,000 tokens. LTX-2 goes on from there because its sigmas are
    stretched afterwards, and stretched sigmas tend to a limit as the shift grows.
    """
    if shift != "tokens":
        if not 1 / MAX_SHIFT <= shift <= MAX_SHIFT:
            raise UserError(
                f"{key}={shift:g} puts nearly every sigma at one end: use one from "
                f"{1 / MAX_SHIFT:g} to {MAX_SHIFT}, such as {key}=5"
            )
        return shift
    # By e^14 the limit has been reached, and far beyond it the sigmas would round to 1.
    number = math.exp(min(0.95 + 1.1 * (tokens - 1024) / 3072, 14))
    if number > MAX_SHIFT and not is_stretched:
        raise UserError(
            f"{key}=tokens is a shift of over {MAX_SHIFT} for a clip of {tokens:,} tokens, which "
            f"leaves nearly nothing but noise: give a number, such as {key}=8"
        )
    return number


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
