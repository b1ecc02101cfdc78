"""How much a denoiser's errors show in the video, by their channel and by their step."""

from collections.abc import Sequence
from itertools import pairwise

import torch
from torch import Tensor

from videodit.core.seeding import generator
from videodit.models.family import Codec

_CROP, _NUDGE = (3, 8, 8), 0.1
_FLOOR = 0.05
"""A channel that hardly shows still steers the later steps, so it keeps this share of the mean."""


@torch.no_grad()
def channel_weights(codec: Codec, like: Tensor) -> Tensor:
    """Return how far the pixels move with each channel of latents `like`, as [C, 1, 1, 1].

    It decodes a small crop once for each channel. The weights' mean square is 1.
    """
    size = [min(sides) for sides in zip(like.shape[2:], _CROP, strict=True)]
    nudge = _NUDGE * torch.randn(size, generator=generator("visibility")).to(like.device)
    centre = like.new_zeros(1, like.shape[1], *size)
    plain, energies = codec.decode(centre, False).float(), []
    for channel in range(like.shape[1]):
        nudged = centre.clone()
        nudged[0, channel] = nudge
        energies.append((codec.decode(nudged, False) - plain).square().sum())
    energy = torch.stack(energies)
    shares = (energy / energy.mean()).nan_to_num(1.0)
    return ((shares + _FLOOR) / (1 + _FLOOR)).sqrt().view(-1, 1, 1, 1)


def repeats(sigmas: Sequence[float], schedule: Sequence[float]) -> list[int]:
    """Return how often to use the pass at each of `sigmas`, of a sampler with this schedule.

    A step passes on its error in proportion to its length. So each pass counts once, and as many
    again are shared out by the square of that.
    """
    steps = list(pairwise(schedule))
    nearest = (min(steps, key=lambda step: abs(step[0] - sigma)) for sigma in sigmas)
    squares = [(start - end) ** 2 for start, end in nearest]
    return [1 + round(len(squares) * square / sum(squares)) for square in squares]
