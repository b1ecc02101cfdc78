"""Choosing a layer's low-rank branch, as in SVDQuant (Li et al., 2024).

The layer becomes `Q(x) Q(W - BA)^T + x A^T B^T`. The errors of both its rounded input and its
rounded weight shrink with W - BA, so BA takes the part of W through which errors cost the most.
"""

import torch
from torch import Tensor

from videodit.core.seeding import generator
from videodit.quant.nvfp4 import BLOCK
from videodit.quant.products import pad_to

_RIDGE = 0.3
"""The share of each output's own cost that is added to it, since a sketch has few rows."""
_SPARE_DIRECTIONS, _ITERATIONS = 16, 4


def choose_branch(
    x: Tensor, weight: Tensor, sketch: Tensor | None, rank: int
) -> tuple[Tensor, Tensor]:
    """Return A [rank, K] and B [N, rank] for a weight [N, K] whose inputs are `x` [rows, K].

    They minimise |S (W - BA) D|. D is the rounding noise of each input channel, and S is the
    layer's own from `sensitivity.sketches`. Without one, all outputs count alike.
    """
    energy = x.square().mean(dim=0).to(weight)
    noise = pad_to(energy, BLOCK).view(-1, BLOCK).mean(dim=1).sqrt()  # a block shares its scale
    noise = noise.repeat_interleave(BLOCK)[: len(energy)]
    noise = noise.clamp(min=1e-3 * float(noise.max()) or 1.0)
    weighted = costly = weight * noise
    if sketch is not None:
        sketch = sketch.to(weight)
        costs = sketch.square().sum(dim=0)
        ridge = (_RIDGE * costs + 1e-3 * costs.mean()).sqrt()
        costly = torch.cat([sketch @ weighted, ridge[:, None] * weighted])

    # The leading singular vectors by subspace iteration. torch's own draws from the global seed.
    width = min(rank + _SPARE_DIRECTIONS, len(noise))
    basis = torch.randn(len(noise), width, generator=generator("branch")).to(weight)
    for _ in range(_ITERATIONS):
        basis = torch.linalg.qr(costly.T @ torch.linalg.qr(costly @ basis).Q).Q
    directions = torch.linalg.svd(costly @ basis, full_matrices=False).Vh[:rank] @ basis.T

    down, up = directions / noise, weighted @ directions.T
    balance = (up.norm(dim=0) / down.norm(dim=1)).sqrt().clamp(min=1e-20)
    # A layer that is narrower than the rank gets zeros for the rest, so that all have one rank.
    down, up = pad_to(down * balance[:, None], rank, -2), pad_to(up / balance, rank)
    return down.bfloat16().float(), up.bfloat16().float()
