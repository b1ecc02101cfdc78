"""Pulling NVFP4 weights towards the values that they round to.

Under a straight-through gradient, a weight whose best value lies between two codes settles on the
boundary and flips from step to step, so the model that is served is one draw of that noise. A
growing pull makes each choose a side while the rest of the model can still adapt. Like AdamW's
decay it acts on the weights and not on their gradients, so it needs no scaling to the loss.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from videodit.core.chunks import Chunk, Region
from videodit.quant.kernels import select_kernel
from videodit.quant.nvfp4 import BLOCK
from videodit.quant.weight_scales import WeightScales

Key = tuple[str, int, int] | str
"""The id of a block, as its weight's name, its row and its number; or a whole weight's name."""


def damp(
    chunks: Sequence[Chunk],
    rate: float,
    all_gather: Callable[[Any], list[Any]] | None,
    fixed: Mapping[str, WeightScales] | None = None,
    fused: Iterable[Sequence[str]] = (),
) -> None:
    """Move this rank's chunks of the weights `rate` of the way to their NVFP4 values.

    `all_gather` returns what every rank passes it. It is None if all chunks are whole weights.
    `fixed` has the calibrated scales of any weights that have those. `fused` lists the groups of
    weights that share a global scale.
    """
    fixed = fixed or {}
    for region, values in chunks:
        if region.size and region.name in fixed:
            rounded = fixed[region.name].nearest(values, region.rows, region.columns)
            values.lerp_(rounded.to(values.dtype), rate)
    chunks = [chunk for chunk in chunks if chunk.region.size and chunk.region.name not in fixed]
    matrices = [_whole_blocks(chunk) for chunk in chunks]
    leaders = {name: group[0] for group in fused for name in group}
    if all_gather is None:  # so nothing has to wait for the device
        shared: dict[str | None, Tensor] = {}
        for (region, _), matrix in zip(chunks, matrices, strict=True):
            if leader := leaders.get(region.name):
                amax = select_kernel(matrix.device, "emulated").amax(matrix[None])
                shared[leader] = amax.maximum(shared.get(leader, amax))
        for (region, values), matrix in zip(chunks, matrices, strict=True):
            _pull(values, 0, matrix, shared.get(leaders.get(region.name)), rate)
        return
    # Scales need the maxima of whole weights, and of the blocks that are cut between two ranks.
    keys: list[Key] = []
    maxima = []
    for (region, _), matrix in zip(chunks, matrices, strict=True):
        keys.append(leaders.get(region.name, region.name))
        maxima.append(select_kernel(matrix.device, "emulated").amax(matrix[None])[0])
        for key, edge in _cut_blocks(region):
            keys.append(key)
            maxima.append(matrix[0, -BLOCK:].abs().max() if edge else matrix[0, :BLOCK].abs().max())
    largest: dict[Key, float] = {}
    own = torch.stack(maxima).tolist() if maxima else []
    for found in all_gather(list(zip(keys, own, strict=True))):
        for key, value in found:
            largest[key] = max(value, largest.get(key, 0.0))

    for (region, values), matrix in zip(chunks, matrices, strict=True):
        for key, edge in _cut_blocks(region):
            matrix[0, edge] = largest[key]
        amax = matrix.new_full([1], largest[leaders.get(region.name, region.name)])
        _pull(values, region.columns.start % BLOCK, matrix, amax, rate)


def _pull(values: Tensor, offset: int, matrix: Tensor, amax: Tensor | None, rate: float) -> None:
    kernel = select_kernel(matrix.device, "emulated")
    rounded = kernel.dequantize(kernel.operand(matrix[None], torch.float32, amax))[0]
    values.lerp_(rounded.narrow(1, offset, values.shape[1]).to(values.dtype), rate)


def _whole_blocks(chunk: Chunk) -> Tensor:
    columns = chunk.region.columns
    padding = (columns.start % BLOCK, -columns.stop % BLOCK)
    return (F.pad(chunk.values, padding) if any(padding) else chunk.values).float().contiguous()


def _cut_blocks(region: Region) -> list[tuple[Key, int]]:
    """Return the blocks that a chunk shares with another rank, which only a single row can.

    Each comes with the index, first or last, of a padding value in it.
    """
    start, stop = region.columns.start, region.columns.stop
    ends = []
    if start % BLOCK:
        ends.append((start, 0))
    if stop % BLOCK and stop < region.shape[1]:
        ends.append((stop, -1))
    return [((region.name, region.rows.start, column // BLOCK), edge) for column, edge in ends]
