"""Calibration's `round_block` in one launch on a GPU, with its search of scales."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from videodit.quant.kernels.triton import OPTIONS, _bits, _float, _round_to_grid

ROWS = 16  # of the weight, for each program


@triton.jit
def _pick(x: tl.tensor, is_chosen: tl.tensor, axis: tl.constexpr) -> tl.tensor:
    """Return the one chosen element along an axis. A sum of bits keeps the sign of a zero."""
    return _float(tl.sum(tl.where(is_chosen, _bits(x), 0), axis=axis, keep_dims=True))


@triton.jit
def round_block_kernel(
    columns_ptr: tl.tensor, wanted_ptr: tl.tensor, feedback_ptr: tl.tensor, cost_ptr: tl.tensor,
    chosen_ptr: tl.tensor, given_ptr: tl.tensor, given_stride: tl.tensor, rows: tl.tensor,
    from_stride: tl.tensor, to_stride: tl.tensor, FIRST: tl.constexpr, COUNT: tl.constexpr,
    LARGEST: tl.constexpr, LEAST_EXPONENT: tl.constexpr, MANTISSA: tl.constexpr,
    TRIED: tl.constexpr, ROWS: tl.constexpr,
) -> None:  # fmt: skip
    """Round a tile of [candidates, 16 columns, rows]. `TRIED` is `COUNT` up to a power of two."""
    tried, column = tl.arange(0, TRIED)[:, None, None], tl.arange(0, 16)[None, :, None]
    row = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[None, None, :]
    offsets, inside = column * rows + row, row < rows
    wanted = tl.load(wanted_ptr + offsets, inside, 0.0)
    scale = tl.load(given_ptr + row * given_stride, inside, 1.0)
    if COUNT:
        most = tl.max(tl.abs(wanted), axis=1, keep_dims=True)
        near = _round_to_grid(tl.div_rn(most, 6.0 * scale), 448.0, -6, 3)
        byte = tl.where(near < 2.0**-6, (near * 512).to(tl.int32), (_bits(near) >> 20) - (120 << 3))
        byte = tl.minimum(tl.maximum(byte + FIRST + tl.minimum(tried, COUNT - 1), 1), 126)
        scale *= tl.where(
            byte < 8, byte.to(tl.float32) * 2.0**-9, _float((byte + (120 << 3)) << 20)
        )

    x, loss = tl.broadcast_to(wanted, (TRIED, 16, ROWS)), tl.zeros((TRIED, 1, ROWS), tl.float32)
    for j in range(16):
        own = _pick(x, column == j, 1)
        ratio = tl.div_rn(own, scale)
        size = _round_to_grid(tl.abs(ratio), 1.0 * LARGEST, LEAST_EXPONENT, MANTISSA)
        code = tl.where(ratio == ratio, _float(_bits(size) | (_bits(ratio) >> 31 << 31)), ratio)
        if COUNT:  # E2M1 has no -0
            code = _float(tl.where(code == 0, 0, _bits(code)))
        value = code * scale
        loss += (own - value) * (own - value) * tl.load(cost_ptr + j)
        error = tl.load(columns_ptr + j * rows + row, inside, 0.0) - value
        feedback = tl.load(feedback_ptr + j * from_stride + column * to_stride)
        x = tl.where(column > j, x + feedback * error, tl.where(column == j, code, x))

    loss = tl.where(loss == loss, loss, -1.0)  # torch's argmin takes the first NaN
    is_least = loss == tl.min(loss, axis=0, keep_dims=True)
    is_best = tried == tl.min(tl.where(is_least, tried, TRIED), axis=0, keep_dims=True)
    codes, scale = _pick(x, is_best, 0), _pick(scale, is_best, 0)
    errors = tl.load(columns_ptr + offsets, inside, 0.0) - codes * scale
    tl.debug_barrier()  # every thread has read what is now overwritten
    tl.store(wanted_ptr + offsets, codes, inside)
    tl.store(columns_ptr + offsets, errors, inside)
    tl.store(chosen_ptr + row, scale, inside)


def round_block(
    columns: Tensor, wanted: Tensor, feedback: Tensor, cost: Tensor, scales: Tensor, given: Tensor,
    stride: int, constants: tuple[int, ...],
) -> None:  # fmt: skip
    rows, tried = len(scales), triton.next_power_of_2(max(constants[1], 1))
    with torch.cuda.device_of(columns):
        round_block_kernel[(-(-rows // ROWS),)](
            columns, wanted, feedback, cost, scales, given, stride, rows, *feedback.stride(),
            *constants, tried, ROWS, **OPTIONS,
        )  # fmt: skip
