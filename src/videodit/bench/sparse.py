"""A block's forward and backward pass with sparse attention, beside two dense ones."""

import math
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from videodit.bench.block import BlockSize, block_pass, new_block
from videodit.bench.timing import Result, at_least, at_most, race, result
from videodit.core.device import Compute
from videodit.models.sparse.tiles import Grid, Tiling
from videodit.models.sparse.vsa import select_kernel
from videodit.models.wan.forward import add_gate

SPARSITY = 0.9
_FRAME = (30, 52)
"""The tokens of a frame at 480x832."""
_ROWS = 1024


def bench_sparse(size: BlockSize, compute: Compute, tokens: int, rounds: int) -> Result:
    """Time one block. On a CPU SDPA is slow, so dense matrix products are timed as well."""
    on_gpu, grid = compute.device.type == "cuda", _grid(tokens)
    kernel = select_kernel("auto", compute, size.head_dim)
    dense, by_products, sparse = (new_block(size).to(compute.device) for _ in range(3))
    vars(by_products.get_submodule("attn1"))["core"] = _DenseProducts()
    add_gate(sparse)
    runs: dict[str, Callable[[], None]] = {"dense": block_pass(dense, size, tokens, compute)}
    if not on_gpu:
        runs["dense, by matrix products"] = block_pass(by_products, size, tokens, compute)
    tiling = Tiling.of(grid, SPARSITY, kernel, compute.device)
    runs["sparse"] = block_pass(sparse, size, tokens, compute, tiling=tiling)
    held = sum(p.nbytes for p in dense.parameters())
    steps = race(runs, compute, rounds, held, warms_up=on_gpu or tokens <= 4096)

    ours = steps["sparse"]
    targets = [at_least("dense over sparse", 1 / ours["ratio"], 1.8 if on_gpu else 3)]
    if not on_gpu:
        fair = steps["dense, by matrix products"]["seconds"] / ours["seconds"]
        targets.append(at_least("dense matrix products over sparse", fair, 2))
    targets.append(at_most("sparse's peak memory", ours["bytes"] / steps["dense"]["bytes"], 1))
    title = (
        f"One {size.name} block, forward and backward, {'x'.join(map(str, grid))} tokens, "
        f"at sparsity {SPARSITY} by {kernel}"
    )
    notes = [] if tokens >= 32760 else ["the targets are for long clips: add --tokens 32760"]
    facts = {"block": size.name, "tokens": tokens, "kernel": kernel, "notes": notes}
    return result("sparse", title, compute, steps, [] if notes else targets, **facts)


def _grid(tokens: int) -> Grid:
    """Return a grid of this many tokens: frames of 480x832 if they divide, or else square ones."""
    if tokens % math.prod(_FRAME) == 0:
        return tokens // math.prod(_FRAME), *_FRAME
    side = next(side for side in (16, 8, 4, 2, 1) if tokens % side**2 == 0)
    return tokens // side**2, side, side


class _DenseProducts:
    """Dense attention by the products of the gathered kernel, in the place of an FP4 `core`."""

    enabled = True

    def __call__(self, q: Tensor, k: Tensor, v: Tensor, mask: None) -> Tensor:
        def some(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
            return (q * q.shape[-1] ** -0.5 @ k.mT).softmax(dim=-1) @ v

        run, heads = partial(checkpoint, some, use_reentrant=False), []
        for own in zip(*(x.unbind(1) for x in (q, k, v)), strict=True):
            queries, keys, values = (x.contiguous() for x in own)
            heads.append(torch.cat([run(x, keys, values) for x in queries.split(_ROWS, 1)], dim=1))
        return torch.stack(heads, dim=2).transpose(1, 2)
