"""FP4 attention as Triton kernels, in the manner of flash attention.

The forward pass goes over the keys twice. The first finds each row's maximum, so that U is rounded
as it will be again in the backward pass, whatever the tiles.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.nn import functional as F

from videodit.quant.kernels.attention import TiledAttention
from videodit.quant.kernels.triton import OPTIONS, _bf16_magnitude, _float, _round_to_grid

QUERIES, KEYS = 64, 64  # of a tile
LAUNCH = OPTIONS | {"num_warps": 8, "num_stages": 2}
_MOST_HEADS = 65_520  # in one launch: a grid's second axis ends at 65,535


@triton.jit
def _tile(
    first: tl.tensor, count: tl.tensor, ROWS: tl.constexpr, WIDTH: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Return the offsets of some rows of this program's head, and which of those rows exist."""
    rows = (first + tl.arange(0, ROWS))[:, None]
    offsets = (tl.program_id(1).to(tl.int64) * count + rows) * WIDTH + tl.arange(0, WIDTH)[None, :]
    return offsets, rows < count


@triton.jit
def _scores(
    q: tl.tensor,
    k: tl.tensor,
    first: tl.tensor,
    keys: tl.tensor,
    scale: tl.tensor,
    KEYS: tl.constexpr,
) -> tl.tensor:
    exists = (first + tl.arange(0, KEYS) < keys)[None, :]
    return tl.where(exists, tl.dot(q, tl.trans(k)) * scale, float("-inf"))


@triton.jit
def _codes_times_scales(u: tl.tensor, QUERIES: tl.constexpr, KEYS: tl.constexpr) -> tl.tensor:
    """Return 2688 times fp4(U), which is exact in bf16."""
    blocks = tl.reshape(_float(_bf16_magnitude(u)), (QUERIES, KEYS // 16, 16))
    largest = tl.max(blocks, axis=2, keep_dims=True)
    scale = _round_to_grid(2688.0 * (largest * (1.0 / 6.0)), 448.0, -6, 3)
    inverse = tl.div_rn(1.0, tl.where(scale > 0, scale * (1.0 / 2688.0), 1.0))
    return tl.reshape(_round_to_grid(blocks * inverse, 6.0, 0, 1) * scale, (QUERIES, KEYS))


@triton.jit
def forward_kernel(
    q_ptr: tl.tensor, k_ptr: tl.tensor, v_ptr: tl.tensor, out_ptr: tl.tensor, plain_ptr: tl.tensor,
    peak_ptr: tl.tensor, total_ptr: tl.tensor, queries: tl.tensor, keys: tl.tensor,
    scale: tl.tensor, WIDTH: tl.constexpr, QUERIES: tl.constexpr, KEYS: tl.constexpr,
) -> None:  # fmt: skip
    own, inside = _tile(tl.program_id(0) * QUERIES, queries, QUERIES, WIDTH)
    q = tl.load(q_ptr + own, inside, 0.0)
    peak = tl.full([QUERIES, 1], float("-inf"), tl.float32)
    for first in range(0, keys, KEYS):
        at, exists = _tile(first, keys, KEYS, WIDTH)
        scores = _scores(q, tl.load(k_ptr + at, exists, 0.0), first, keys, scale, KEYS)
        peak = tl.maximum(peak, tl.max(scores, axis=1, keep_dims=True))

    total = tl.zeros([QUERIES, 1], tl.float32)
    out, plain = tl.zeros([QUERIES, WIDTH], tl.float32), tl.zeros([QUERIES, WIDTH], tl.float32)
    for first in range(0, keys, KEYS):
        at, exists = _tile(first, keys, KEYS, WIDTH)
        k, v = tl.load(k_ptr + at, exists, 0.0), tl.load(v_ptr + at, exists, 0.0)
        u = tl.exp(_scores(q, k, first, keys, scale, KEYS) - peak)
        total += tl.sum(u, axis=1, keep_dims=True)
        plain = tl.dot(u.to(v.dtype), v, plain)
        out = tl.dot(_codes_times_scales(u, QUERIES, KEYS).to(v.dtype), v, out)
    tl.store(out_ptr + own, out / (2688.0 * total), inside)
    tl.store(plain_ptr + own, plain / total, inside)
    row, _ = _tile(tl.program_id(0) * QUERIES, queries, QUERIES, 1)
    tl.store(peak_ptr + row, peak, inside)
    tl.store(total_ptr + row, total, inside)


@triton.jit
def _row_terms(
    peak_ptr: tl.tensor, total_ptr: tl.tensor, delta_ptr: tl.tensor, first: tl.tensor,
    queries: tl.tensor, QUERIES: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:  # fmt: skip
    row, inside = _tile(first, queries, QUERIES, 1)
    total = tl.load(total_ptr + row, inside, 1.0)
    return tl.load(peak_ptr + row, inside, 0.0), 1.0 / total, tl.load(delta_ptr + row, inside, 0.0)


@triton.jit
def query_gradient_kernel(
    grad_ptr: tl.tensor, q_ptr: tl.tensor, k_ptr: tl.tensor, v_ptr: tl.tensor, peak_ptr: tl.tensor,
    total_ptr: tl.tensor, delta_ptr: tl.tensor, dq_ptr: tl.tensor, queries: tl.tensor,
    keys: tl.tensor, scale: tl.tensor,
    WIDTH: tl.constexpr, QUERIES: tl.constexpr, KEYS: tl.constexpr,
) -> None:  # fmt: skip
    start = tl.program_id(0) * QUERIES
    own, inside = _tile(start, queries, QUERIES, WIDTH)
    q, grad = tl.load(q_ptr + own, inside, 0.0), tl.load(grad_ptr + own, inside, 0.0)
    peak, inverse, delta = _row_terms(peak_ptr, total_ptr, delta_ptr, start, queries, QUERIES)
    dq = tl.zeros([QUERIES, WIDTH], tl.float32)
    for first in range(0, keys, KEYS):
        at, exists = _tile(first, keys, KEYS, WIDTH)
        k, v = tl.load(k_ptr + at, exists, 0.0), tl.load(v_ptr + at, exists, 0.0)
        u = tl.exp(_scores(q, k, first, keys, scale, KEYS) - peak)
        ds = u * inverse * (tl.dot(grad, tl.trans(v)) - delta)
        dq = tl.dot(ds.to(k.dtype), k, dq)
    tl.store(dq_ptr + own, dq * scale, inside)


@triton.jit
def key_gradient_kernel(
    grad_ptr: tl.tensor, q_ptr: tl.tensor, k_ptr: tl.tensor, v_ptr: tl.tensor, peak_ptr: tl.tensor,
    total_ptr: tl.tensor, delta_ptr: tl.tensor, dk_ptr: tl.tensor, dv_ptr: tl.tensor,
    queries: tl.tensor, keys: tl.tensor, scale: tl.tensor,
    WIDTH: tl.constexpr, QUERIES: tl.constexpr, KEYS: tl.constexpr,
) -> None:  # fmt: skip
    start = tl.program_id(0) * KEYS
    own, exists = _tile(start, keys, KEYS, WIDTH)
    k, v = tl.load(k_ptr + own, exists, 0.0), tl.load(v_ptr + own, exists, 0.0)
    dk, dv = tl.zeros([KEYS, WIDTH], tl.float32), tl.zeros([KEYS, WIDTH], tl.float32)
    for first in range(0, queries, QUERIES):
        at, inside = _tile(first, queries, QUERIES, WIDTH)
        q, grad = tl.load(q_ptr + at, inside, 0.0), tl.load(grad_ptr + at, inside, 0.0)
        peak, inverse, delta = _row_terms(peak_ptr, total_ptr, delta_ptr, first, queries, QUERIES)
        u = tl.exp(_scores(q, k, start, keys, scale, KEYS) - peak)
        p = _codes_times_scales(u, QUERIES, KEYS) * (inverse * (1.0 / 2688.0))
        dv = tl.dot(tl.trans(p.to(grad.dtype)), grad, dv)
        ds = u * inverse * (tl.dot(grad, tl.trans(v)) - delta)
        dk = tl.dot(tl.trans(ds.to(q.dtype)), q, dk)
    tl.store(dk_ptr + own, dk * scale, exists)
    tl.store(dv_ptr + own, dv, exists)


class TritonAttention(TiledAttention):
    """The FP4 attention kernel for CUDA GPUs."""

    name = "Triton"

    def __init__(self, dtype: torch.dtype = torch.bfloat16) -> None:
        """Set the dtype of the products' operands. Triton's interpreter needs fp32."""
        self._dtype = dtype

    def forward(self, q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        operands = self._padded(q, k, v)
        out, plain = (torch.empty_like(operands[0], dtype=d) for d in (q.dtype, torch.float32))
        peak, total = (q.new_empty(q.shape[:-1], dtype=torch.float32) for _ in range(2))
        tiles = triton.cdiv(q.shape[2], QUERIES)
        _launch(forward_kernel, tiles, q, k, *operands, out, plain, peak, total)
        return _cut(out, v), _cut(plain, v), peak, total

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
        given = [*self._padded(grad, q, k, v), peak, total, delta.contiguous()]
        dq, dk, dv = (torch.empty_like(x, dtype=q.dtype) for x in given[1:4])
        _launch(query_gradient_kernel, triton.cdiv(q.shape[2], QUERIES), q, k, *given, dq)
        _launch(key_gradient_kernel, triton.cdiv(k.shape[2], KEYS), q, k, *given, dk, dv)
        return _cut(dq, q), _cut(dk, k), _cut(dv, v)

    def _padded(self, *tensors: Tensor) -> list[Tensor]:
        """Pad the tensors to one head width that is a power of two."""
        width = triton.next_power_of_2(max(16, *(x.shape[-1] for x in tensors)))
        padded = (
            x if x.shape[-1] == width else F.pad(x, (0, width - x.shape[-1])) for x in tensors
        )
        return [x.to(self._dtype).contiguous() for x in padded]


def _launch(kernel: triton.JITFunction, tiles: int, q: Tensor, k: Tensor, *tensors: Tensor) -> None:
    sizes = (q.shape[2], k.shape[2], q.shape[-1] ** -0.5, tensors[0].shape[-1], QUERIES, KEYS)
    with torch.cuda.device_of(q):
        for heads in zip(*(x.flatten(0, 1).split(_MOST_HEADS) for x in tensors), strict=True):
            kernel[tiles, len(heads[0])](*heads, *sizes, **LAUNCH)


def _cut(x: Tensor, like: Tensor) -> Tensor:
    return x[..., : like.shape[-1]].contiguous()
