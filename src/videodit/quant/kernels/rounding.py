"""Rounding 16 columns with error feedback: the reference, and the choice of a fused kernel."""

from collections.abc import Callable
from ctypes import CDLL, c_int64, c_void_p
from functools import cache, partial

import torch
from torch import Tensor

from videodit.core.console import warn
from videodit.core.errors import first_line
from videodit.quant.kernels.cpp import compiled_library
from videodit.quant.linear import Grid
from videodit.quant.nvfp4 import BLOCK, SEARCHED, NVFP4Grid
from videodit.quant.products import ByteGrid, Scaled

RoundBlock = Callable[[Grid, Tensor, Tensor, Tensor, Tensor, Tensor], None]

_E2M1 = (6, 0, 1)
"""The largest code, the least exponent of a normal one, and the bits of mantissa."""
_BYTES = {torch.float8_e4m3fn: (448, -6, 3), torch.int8: (127, 6, 6)}
"""The same for FP8, and for INT8, which is like a float whose steps are all 1."""


def round_block(
    grid: Grid, columns: Tensor, wanted: Tensor, feedback: Tensor, cost: Tensor, scales: Tensor
) -> None:
    """Round 16 columns under each candidate scale, and keep the best for each row, in place.

    `wanted` [16, N] becomes the codes, `scales` [N] their scales, and `columns` [16, N] the errors.
    `feedback` [16, 16] passes a column's error on to later ones, and `cost` [16] weighs it.
    """
    tried = grid.candidates(wanted)  # [candidates, N]
    x, loss = wanted[:, None].repeat(1, len(tried), 1), torch.zeros_like(tried)
    for j in range(BLOCK):
        code = grid.round(x[j] / tried)
        value = code * tried
        loss += (x[j] - value).square_() * cost[j]
        x[j + 1 :] += feedback[j, j + 1 :, None, None] * (columns[j] - value)
        x[j] = code
    best, rows = loss.argmin(dim=0), torch.arange(len(scales), device=scales.device)
    scales.copy_(tried[best, rows])
    wanted.copy_(x[:, best, rows])
    columns -= wanted * scales


def select_rounding(weight: Tensor, grid: Grid) -> RoundBlock:
    """Return `round_block`, fused for an fp32 weight on any grid but a user's own."""
    is_known = type(grid) is NVFP4Grid or (
        type(grid) is ByteGrid and grid.dtype in _BYTES and grid.largest == _BYTES[grid.dtype][0]
    )
    if is_known and weight.dtype == torch.float32:
        return _checked_kernel(weight.device)
    return round_block


def fused(
    kernel: Callable[..., None], grid: Grid, columns: Tensor, wanted: Tensor, *rest: Tensor
) -> None:
    """Do `round_block` by a kernel, which takes a grid as scales, their stride and five constants.

    Those are the first step and the number of steps of NVFP4's search, and the codes' format.
    """
    if isinstance(grid, ByteGrid):
        given = grid.candidates(wanted).float()
        kernel(columns, wanted, *rest, given, given.stride(1), (0, 0, *_BYTES[grid.dtype]))
    else:
        assert isinstance(grid, NVFP4Grid)
        kernel(columns, wanted, *rest, grid.unit, 0, (SEARCHED.start, len(SEARCHED), *_E2M1))


@cache
def _checked_kernel(device: torch.device) -> RoundBlock:
    """Return a device's fused kernel if it equals the reference, or else warn and return that."""
    try:
        if device.type == "cpu":
            kernel = partial(fused, partial(_in_cpp, compiled_library("nvfp4_cpu.cpp")[0]))
        elif device.type == "cuda" and torch.cuda.get_device_capability(device) >= (8, 0):
            from videodit.quant.kernels import rounding_triton

            kernel = partial(fused, rounding_triton.round_block)
        else:
            raise RuntimeError("it needs a CPU, or a CUDA GPU of compute capability 8.0 or more")
        ramp = torch.arange(BLOCK * 80, dtype=torch.float32, device=device).view(BLOCK, 80)
        probe = ramp.square().sin() * (-ramp[0] / 8).exp()
        feedback, cost, scale = ramp[:, :BLOCK].cos() / 4, 1 + ramp[:, 0] / 80, probe[:1].T.abs()
        grids: list[Grid] = [NVFP4Grid(probe.abs().max())]
        for dtype, (largest, *_) in _BYTES.items():
            nearest = Scaled(torch.empty(0, dtype=dtype), (scale + 0.01) / largest)
            grids.append(ByteGrid(nearest, largest, lambda *_: NotImplemented))
        for grid in grids:
            results = []
            for own in (kernel, round_block):
                columns, wanted, scales = probe.clone(), 1.01 * probe, torch.empty_like(probe[0])
                own(grid, columns, wanted, feedback, cost, scales)
                results.append(torch.cat([columns, wanted, scales[None]]))
            if not torch.equal(*results):
                raise RuntimeError("its results differ from the reference's")
    except Exception as error:  # compilers and drivers fail in many ways
        warn(f"weights are rounded more slowly, as the fused kernel failed: {first_line(error)}")
        return round_block
    return kernel


def _in_cpp(
    library: CDLL, columns: Tensor, wanted: Tensor, feedback: Tensor, cost: Tensor, scales: Tensor,
    given: Tensor, stride: int, constants: tuple[int, ...],
) -> None:  # fmt: skip
    tensors = (columns, wanted, feedback.contiguous(), cost, scales, given)
    pointers = [c_void_p(tensor.data_ptr()) for tensor in tensors]
    sizes = c_int64(stride), c_int64(len(scales))
    library.round_block(*pointers, *sizes, *constants, torch.get_num_threads())
