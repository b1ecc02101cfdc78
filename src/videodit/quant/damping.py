"""Pulling NVFP4 weights towards the values that they round to.

Under a straight-through gradient, a weight whose best value lies between two codes settles on the
boundary and flips from step to step, so the model that is served is one draw of that noise. A
growing pull makes each choose a side while the rest of the model can still adapt. Like AdamW's
decay it acts on the weights and not on their gradients, so it needs no scaling to the loss.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from videodit.core.pieces import Piece, Region
from videodit.quant.kernels import select_kernel
from videodit.quant.nvfp4 import BLOCK

Key = tuple[str, int, int] | str
"""A block, by its weight's name, its row and its number; or a whole weight."""


def damp(pieces: Sequence[Piece], rate: float, share: Callable[[Any], list[Any]] | None) -> None:
    """Move this rank's pieces `rate` of the way.

    `share` gives what every rank passes it. It is None if every rank's pieces are whole weights.
    """
    pieces = [piece for piece in pieces if piece.region.size]
    matrices = [_whole_blocks(piece) for piece in pieces]
    if share is None:  # so nothing has to wait for the device
        for (_, values), matrix in zip(pieces, matrices, strict=True):
            _pull(values, 0, matrix, None, rate)
        return
    # Scales need the maxima of whole weights, and of the blocks that are cut between two ranks.
    keys: list[Key] = []
    maxima = []
    for (region, _), matrix in zip(pieces, matrices, strict=True):
        keys.append(region.name)
        maxima.append(select_kernel(matrix.device, "emulated").amax(matrix[None])[0])
        for key, edge in _cut_blocks(region):
            keys.append(key)
            maxima.append(matrix[0, -BLOCK:].abs().max() if edge else matrix[0, :BLOCK].abs().max())
    largest: dict[Key, float] = {}
    for found in share(
        list(zip(keys, torch.stack(maxima).tolist() if maxima else [], strict=True))
    ):
        for key, value in found:
            largest[key] = max(value, largest.get(key, 0.0))

    for (region, values), matrix in zip(pieces, matrices, strict=True):
        for key, edge in _cut_blocks(region):
            matrix[0, edge] = largest[key]
        amax = matrix.new_full([1], largest[region.name])
        _pull(values, region.columns.start % BLOCK, matrix, amax, rate)


def _pull(values: Tensor, offset: int, matrix: Tensor, amax: Tensor | None, rate: float) -> None:
    kernel = select_kernel(matrix.device, "emulated")
    rounded = kernel.dequantize(kernel.operand(matrix[None], torch.float32, amax))[0]
    values.lerp_(rounded.narrow(1, offset, values.shape[1]).to(values.dtype), rate)


def _whole_blocks(piece: Piece) -> Tensor:
    columns = piece.region.columns
    padding = (columns.start % BLOCK, -columns.stop % BLOCK)
    return (F.pad(piece.values, padding) if any(padding) else piece.values).float().contiguous()


def _cut_blocks(region: Region) -> list[tuple[Key, int]]:
    """Each with the place, first or last, of a padding value in it. Only a single row is cut so."""
    start, stop = region.columns.start, region.columns.stop
    ends = [(start, 0)] * bool(start % BLOCK)
    ends += [(stop, -1)] * bool(stop % BLOCK and stop < region.shape[1])
    return [((region.name, region.rows.start, column // BLOCK), edge) for column, edge in ends]
