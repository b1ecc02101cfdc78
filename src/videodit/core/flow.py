"""Flow matching. sigma runs from 0 (data) to 1 (pure noise)."""

from torch import Tensor


def shift_sigma(u: float, shift: float) -> float:
    """Map [0, 1] onto itself; a shift above 1 moves it towards noise."""
    return shift * u / (1 + (shift - 1) * u)


def add_noise(clean: Tensor, noise: Tensor, sigma: Tensor) -> Tensor:
    """clean, noise: [B, ...]; sigma: [B]."""
    sigma = sigma.view(-1, *[1] * (clean.ndim - 1))
    return (1 - sigma) * clean + sigma * noise


def target_velocity(clean: Tensor, noise: Tensor) -> Tensor:
    """The derivative of `add_noise` with respect to sigma."""
    return noise - clean


def unshift_sigma(sigma: float, shift: float) -> float:
    """The inverse of `shift_sigma`."""
    return shift_sigma(sigma, 1 / shift)
