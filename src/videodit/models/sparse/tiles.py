"""Cutting a video's tokens into cubes of 4x4x4, and how many of those each one attends to."""

import math
from typing import NamedTuple, Self

import torch
from torch import Tensor
from torch.nn import functional as F

EDGE, TILE = 4, 64
Grid = tuple[int, int, int]
"""The numbers of tokens along time, height and width."""


def count_tiles(grid: Grid) -> int:
    return math.prod(-(-size // EDGE) for size in grid)


def kept_tiles(grid: Grid, sparsity: float) -> int:
    """Return how many tiles each one attends to. It rounds in floating point, as FastVideo does."""
    return max(1, math.ceil((1 - sparsity) * count_tiles(grid)))


class Tiling(NamedTuple):
    """Where each token of a grid goes. A tile has 64 slots: its own tokens, and then zeros."""

    slots: Tensor
    """Each token's slot."""
    sources: Tensor
    """Each slot's token, or the number of tokens if it has none."""
    sizes: Tensor
    """Each tile's number of tokens. Those at the far edges may have fewer than 64."""
    kept: int
    kernel: str

    @classmethod
    def of(cls, grid: Grid, sparsity: float, kernel: str, device: torch.device) -> Self:
        tile = within = torch.zeros((), dtype=torch.long, device=device)
        sizes = tile + 1
        for size in grid:
            place = torch.arange(size, device=device)
            edges = (size - place // EDGE * EDGE).clamp(max=EDGE)
            tile = tile[..., None] * -(-size // EDGE) + place // EDGE
            within = within[..., None] * edges + place % EDGE
            sizes = sizes[..., None] * edges[::EDGE]
        slots, tokens = (TILE * tile + within).flatten(), math.prod(grid)
        sources = slots.new_full([TILE * sizes.numel()], tokens)
        sources = sources.index_copy(0, slots, torch.arange(tokens, device=device))
        return cls(slots, sources, sizes.flatten(), kept_tiles(grid, sparsity), kernel)


def tiled(x: Tensor, sources: Tensor) -> Tensor:
    """Turn [B, tokens, heads, width] into [B, heads, slots, width]."""
    return F.pad(x.transpose(1, 2), (0, 0, 0, 1)).index_select(2, sources)


def untiled(x: Tensor, slots: Tensor) -> Tensor:
    """Turn [B, heads, slots, width] into [B, tokens, heads, width]."""
    return x.transpose(1, 2).index_select(1, slots)


def tile_sums(x: Tensor, sources: Tensor) -> Tensor:
    """Turn [B, tokens, heads, width] into [B, heads, tiles, width], summed in at least fp32.

    `index_add` would sum in another order each time on a GPU, so that a block that is recomputed
    could choose other tiles.
    """
    wide = torch.promote_types(x.dtype, torch.float32)
    return tiled(x, sources).unflatten(2, (-1, TILE)).sum(dim=3, dtype=wide)
