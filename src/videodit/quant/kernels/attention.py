"""FP4 attention in plain PyTorch, a tile of queries at a time, and the choice of its kernel."""

import functools
from collections.abc import Iterator
from typing import Literal

import torch
from torch import Tensor

from videodit.core.errors import UserError, first_line
from videodit.quant.kernels import select_kernel
from videodit.quant.nvfp4 import BLOCK
from videodit.quant.products import pad_to

AttentionChoice = Literal["auto", "triton", "reference"]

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


@functools.cache
def select_attention(device: torch.device, choice: str = "auto") -> TiledAttention:
    """Return the FP4 attention kernel for a device, having compared it with the reference."""
    tiled = TiledAttention()
    has_triton = device.type == "cuda" and torch.cuda.get_device_capability(device) >= (8, 0)
    if choice == "reference" or (choice == "auto" and not has_triton):
        return tiled
    try:
        if not has_triton:
            raise RuntimeError("it needs a CUDA GPU of compute capability 8.0 or more")
        from videodit.quant.kernels.triton_attention import TritonAttention

        return _checked(TritonAttention(), device)
    except Exception as error:  # compilers and drivers fail in many ways
        if choice == "triton":
            raise UserError(
                f"attention_kernel=triton cannot run on {device} ({first_line(error)}): use auto"
            ) from error
        tiled.name += f", which is slower, because the Triton one failed: {first_line(error)}"
        return tiled


def _checked(kernel: TiledAttention, device: torch.device) -> TiledAttention:
    source = torch.Generator().manual_seed(0)
    grad, q, k, v = torch.randn(4, 1, 2, 150, 128, generator=source).to(device, torch.bfloat16)
    results = []
    for each in (kernel, TiledAttention()):
        out, plain, peak, total = each.forward(q, k, v)
        results.append([out, *each.backward(grad, q, k, v, peak, total, (grad * plain).sum(-1))])
    for found, expected in zip(*results, strict=True):
        if not (found.float() - expected).norm() <= TOLERANCE * expected.float().norm():
            raise RuntimeError("its results differ from the reference's")
    return kernel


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
