"""FP4 attention in plain PyTorch, a tile of queries at a time."""

from collections.abc import Iterator

import torch
from torch import Tensor

from videodit.quant.kernels import select_kernel
from videodit.quant.nvfp4 import BLOCK
from videodit.quant.products import pad_to

TILE_SCORES = {"cpu": 2**20, "cuda": 2**27}
"""How many scores exist at a time, which keeps memory linear in the sequence's length."""
TOLERANCE = 0.03
"""The relative error allowed in a fast kernel, which rounds the softmax's gradient to bf16."""


class TiledAttention:
    """The reference kernel. It takes operands [B, heads, tokens, head width] already rounded."""

    name = "tiled PyTorch"

    def forward(self, q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """Return the output, the fp32 output of unquantized U, and each row's top score and sum."""
        out, plain = (
            q.new_empty(*q.shape[:-1], v.shape[-1], dtype=torch.float32) for _ in range(2)
        )
        peak, total = (q.new_empty(q.shape[:-1], dtype=torch.float32) for _ in range(2))
        k, v = k.float(), v.float()
        with torch.autocast(q.device.type, enabled=False):
            for rows in _tiles(q, k):
                scores = _scores(q[rows], k[rows[:2]])
                peak[rows] = scores.amax(dim=-1)
                u = scores.sub_(peak[rows][..., None]).exp_()
                total[rows] = u.sum(dim=-1)
                plain[rows] = u @ v[rows[:2]] / total[rows][..., None]
                out[rows] = _rounded(u) @ v[rows[:2]] / total[rows][..., None]
        return out.to(q.dtype), plain, peak, total

    def backward(
        self,
        grad: Tensor,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        peak: Tensor,
        total: Tensor,
        delta: Tensor,
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Return the gradients of q, k and v. `delta` is each row's sum of P times P's gradient."""
        dq, dk, dv = (x.new_zeros(x.shape, dtype=torch.float32) for x in (q, k, v))
        k, v = k.float(), v.float()
        with torch.autocast(q.device.type, enabled=False):
            for rows in _tiles(q, k):
                heads, sums = rows[:2], total[rows][..., None]
                u = _scores(q[rows], k[heads]).sub_(peak[rows][..., None]).exp_()
                share = grad[rows].float() / sums
                dv[heads] += _rounded(u).mT @ share
                ds = (share @ v[heads].mT).sub_(delta[rows][..., None] / sums).mul_(u)
                dq[rows] = ds @ k[heads]
                dk[heads] += ds.mT @ q[rows].float()
        scale = q.shape[-1] ** -0.5
        return (dq * scale).to(q.dtype), (dk * scale).to(q.dtype), dv.to(q.dtype)


def _tiles(q: Tensor, k: Tensor) -> Iterator[tuple[int, slice, slice]]:
    """Yield the index of each tile: one sample, some heads and some queries, over all the keys."""
    (batch, heads, queries, _), keys = q.shape, k.shape[2]
    rows = max(1, TILE_SCORES.get(q.device.type, TILE_SCORES["cpu"]) // keys)
    together = max(1, rows // queries)
    for sample in range(batch):
        for head in range(0, heads, together):
            for first in range(0, queries, rows):
                yield sample, slice(head, head + together), slice(first, first + rows)


def _scores(q: Tensor, k: Tensor) -> Tensor:
    return (q.float() @ k.mT).mul_(q.shape[-1] ** -0.5)


def _rounded(u: Tensor) -> Tensor:
    padded = pad_to(u, BLOCK)
    kernel = select_kernel(u.device, "emulated")
    values, scale = kernel.operand(padded.view(1, -1, padded.shape[-1]), u.dtype, u.new_ones(1))
    return values.view(padded.shape)[..., : u.shape[-1]].mul_(scale)
