"""The fused INT8 kernel for GPUs: rounding and rescaling in Triton, around two of torch's GEMMs.

The rotation stays a bf16 GEMM of its own, which has 256 of the layer's thousands of columns.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from videodit.quant.kernels.int8 import IntMMKernel, int_mm
from videodit.quant.kernels.triton import OPTIONS, RESCALE_COLUMNS, RESCALE_ROWS
from videodit.quant.products import Scaled

TILE = 1024  # elements of a row that a program reads at a time


@triton.jit
def round_rows_kernel(
    x_ptr: tl.tensor, codes_ptr: tl.tensor, scale_ptr: tl.tensor, width: tl.tensor,
    TILE: tl.constexpr,
) -> None:  # fmt: skip
    """Store one row's scale and codes. Magnitudes compare as integers, so that NaN is kept."""
    first = tl.program_id(0).to(tl.int64) * width
    most, start = tl.zeros([TILE], tl.int32), 0
    while start < width:
        columns = start + tl.arange(0, TILE)
        x = tl.load(x_ptr + first + columns, columns < width, 0.0).to(tl.float32)
        most = tl.maximum(most, x.to(tl.int32, bitcast=True) & 0x7FFFFFFF)
        start += TILE
    largest = tl.maximum(tl.max(most, axis=0), 0x0DA24260)  # the bits of 1e-30
    scale = tl.div_rn(largest.to(tl.float32, bitcast=True), 127.0)
    tl.store(scale_ptr + tl.program_id(0), scale)
    start = 0
    while start < width:
        columns = start + tl.arange(0, TILE)
        x = tl.load(x_ptr + first + columns, columns < width, 0.0).to(tl.float32)
        code = (tl.div_rn(x, scale) + 12582912.0) - 12582912.0  # 1.5 * 2^23 rounds ties to even
        code = tl.where(largest < 0x7F800000, code, 0.0)
        tl.store(codes_ptr + first + columns, code.to(tl.int8), columns < width)
        start += TILE


@triton.jit
def rescale_rows_kernel(
    sums_ptr: tl.tensor, out_ptr: tl.tensor, bias_ptr: tl.tensor,
    x_scale_ptr: tl.tensor, weight_scale_ptr: tl.tensor, rows: tl.tensor, columns: tl.tensor,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    """Store the int32 sums times their row's and column's scales, plus the bias, rounded once."""
    across = tl.cdiv(columns, COLUMNS)
    row = (tl.program_id(0) // across * ROWS + tl.arange(0, ROWS))[:, None]
    column = (tl.program_id(0) % across * COLUMNS + tl.arange(0, COLUMNS))[None, :]
    offsets = row.to(tl.int64) * columns + column
    inside = (row < rows) & (column < columns)
    y = tl.load(sums_ptr + offsets, inside).to(tl.float32) * tl.load(x_scale_ptr + row, row < rows)
    y *= tl.load(weight_scale_ptr + column, column < columns)
    if bias_ptr is not None:
        bias = tl.load(bias_ptr + column, column < columns)
        y += bias.to(out_ptr.dtype.element_ty).to(tl.float32)
    tl.store(out_ptr + offsets, y, inside)


class TritonInt8Kernel(IntMMKernel):
    name = "fused Triton, with torch._int_mm"

    def quantize(self, x: Tensor, group: int) -> Scaled:
        x = x.bfloat16() if group == 1 else self._rotated(x.bfloat16(), group)
        codes = torch.empty_like(x, dtype=torch.int8)
        scale = x.new_empty(len(x), 1, dtype=torch.float32)
        with torch.cuda.device_of(x):
            round_rows_kernel[(len(x),)](x, codes, scale, x.shape[1], TILE, **OPTIONS)
        return Scaled(codes, scale)

    def matmul(self, x: Scaled, weight: Scaled, bias: Tensor | None, dtype: torch.dtype) -> Tensor:
        sums = int_mm(x.values, weight.values)
        (rows, columns), y = sums.shape, torch.empty_like(sums, dtype=dtype)
        programs = -(-rows // RESCALE_ROWS) * -(-columns // RESCALE_COLUMNS)
        with torch.cuda.device_of(sums):
            rescale_rows_kernel[(programs,)](
                sums, y, bias, x.scale, weight.scale, rows, columns,
                RESCALE_ROWS, RESCALE_COLUMNS, **OPTIONS,
            )  # fmt: skip
        return y
