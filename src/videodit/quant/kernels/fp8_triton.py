"""FP8's scaling, cast and any transposition in one pass on a GPU. It rounds by hand, on bits."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from videodit.quant.kernels.triton import OPTIONS

SIDE = 64
FORMATS = {torch.float8_e4m3fn: (448.0, 7, 3), torch.float8_e5m2: (57344.0, 15, 2)}
"""Each format's largest value, exponent bias and bits of mantissa."""


@triton.jit
def cast_kernel(
    x_ptr: tl.tensor, scale_ptr: tl.tensor, codes_ptr: tl.tensor, rows: tl.tensor,
    columns: tl.tensor, row_stride: tl.tensor, column_stride: tl.tensor, scale_stride: tl.tensor,
    LARGEST: tl.constexpr, BIAS: tl.constexpr, MANTISSA: tl.constexpr, SIDE: tl.constexpr,
) -> None:  # fmt: skip
    """Store the bytes of x over its row's scale, saturating, in row-major order."""
    across = tl.cdiv(columns, SIDE)
    row = (tl.program_id(0) // across * SIDE + tl.arange(0, SIDE)).to(tl.int64)[:, None]
    column = (tl.program_id(0) % across * SIDE + tl.arange(0, SIDE)).to(tl.int64)[None, :]
    inside = (row < rows) & (column < columns)
    x = tl.load(x_ptr + row * row_stride + column * column_stride, inside, 0.0).to(tl.float32)
    x = tl.div_rn(x, tl.load(scale_ptr + row * scale_stride + 0 * column, inside, 1.0))
    size = tl.where(tl.abs(x) < LARGEST, tl.abs(x), LARGEST)
    # Adding a number whose last place is the spacing rounds, and leaves the steps in the low bits.
    binade = tl.maximum(size.to(tl.int32, bitcast=True) >> 23, 128 - BIAS)
    magic = (binade + 23 - MANTISSA) << 23
    steps = (size + magic.to(tl.float32, bitcast=True)).to(tl.int32, bitcast=True) - magic
    code = tl.where(x == x, ((binade - 128 + BIAS) << MANTISSA) + steps, 0x7F)
    sign = (x.to(tl.int32, bitcast=True) >> 24) & 0x80
    tl.store(codes_ptr + row * columns + column, code | sign, inside)


def cast(x: Tensor, scale: Tensor, dtype: torch.dtype) -> Tensor:
    """Return a matrix of any strides over `scale`, [rows, 1] or [1, 1], as contiguous FP8."""
    (rows, columns), codes = x.shape, x.new_empty(x.shape, dtype=torch.uint8)
    strides = (*x.stride(), scale.expand(rows, 1).stride(0))
    with torch.cuda.device_of(x):
        cast_kernel[(-(-rows // SIDE) * -(-columns // SIDE),)](
            x, scale, codes, rows, columns, *strides, *FORMATS[dtype], SIDE, **OPTIONS
        )
    return codes.view(dtype)
