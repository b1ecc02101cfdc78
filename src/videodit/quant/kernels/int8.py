"""The INT8 quantizer and GEMM in plain PyTorch, and the choice of a fused kernel in their place."""

import functools
from contextlib import suppress
from typing import Literal

import torch
from torch import Tensor

from videodit.core.errors import UserError, first_line
from videodit.quant.int8 import GROUPS, rotate_exact, rotation, round_rows
from videodit.quant.products import Scaled, as_bf16_values, pad_to, with_bias

Int8Choice = Literal["auto", "fused", "reference"]


class Int8Kernel:
    """The reference, which multiplies in floating point. Matrices are contiguous [rows, K]."""

    name = "emulated in plain PyTorch"

    def quantize(self, x: Tensor, group: int) -> Scaled:
        """Round fp32 or bf16 rows to bf16, rotate them in groups, and quantize each."""
        rotated = self._rotated(as_bf16_values(x), group)
        return round_rows(rotated, rotated.abs().amax(dim=1, keepdim=True))

    def decode(self, x: Scaled, group: int, dtype: torch.dtype) -> Tensor:
        """Return the values that quantized rows stand for, no longer rotated."""
        return (self._rotated(x.values, group) * x.scale).to(dtype)

    def matmul(self, x: Scaled, weight: Scaled, bias: Tensor | None, dtype: torch.dtype) -> Tensor:
        """Return `x @ weight.T + bias`, scaled in fp32 and rounded once to `dtype`."""
        return with_bias(x.times(weight), bias, dtype)

    def _rotated(self, x: Tensor, group: int) -> Tensor:
        return rotate_exact(x, group, _rotations(x.device)[group])


class IntMMKernel(Int8Kernel):
    """The reference's quantizer, with the product on a GPU's INT8 units."""

    name = "torch._int_mm, with a plain PyTorch quantizer"

    def matmul(self, x: Scaled, weight: Scaled, bias: Tensor | None, dtype: torch.dtype) -> Tensor:
        return with_bias(int_mm(x.values, weight.values) * x.scale * weight.scale.T, bias, dtype)


@functools.cache
def _rotations(device: torch.device) -> dict[int, Tensor]:
    """Return each group's rotation. Kernels see only real tensors, so a cache is safe here."""
    return {group: rotation(group, device).bfloat16() for group in GROUPS}


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _make_rotations(device: torch.device) -> None:
    """Fill the cache while tracing. A CUDA graph would reuse the memory of what its run made."""
    _rotations(device)


def int_mm(x: Tensor, weight: Tensor) -> Tensor:
    """Return `x @ weight.T` in int32. CUDA wants over 16 rows, and other sizes in eights."""
    padded = pad_to(pad_to(x, 8), 32, -2), pad_to(pad_to(weight, 8), 8, -2)
    return torch._int_mm(padded[0], padded[1].T)[: len(x), : len(weight)].contiguous()


def int8_kernel_for(device: torch.device, choice: str) -> Int8Kernel:
    """Return the selected kernel, as custom ops if `torch.compile` or a dispatch mode is on."""
    if torch.compiler.is_compiling() or torch._C._len_torch_dispatch_stack():
        from videodit.quant.kernels.traceable import Int8Ops

        if torch.compiler.is_compiling():
            _make_rotations(device)
        return Int8Ops(choice)
    return select_int8_kernel(device, choice)


@functools.cache
def select_int8_kernel(device: torch.device, choice: str) -> Int8Kernel:
    """Return the INT8 kernel for a device, having tried it. If it is slow, its name says why."""
    if choice == "reference":
        return Int8Kernel()
    try:
        return _checked(_fused(device), device)
    except Exception as error:  # compilers and drivers fail in many ways
        reason = first_line(error)
        if choice == "fused":
            raise UserError(f"kernel=fused cannot run on {device} ({reason}): use auto") from error
    kernel = Int8Kernel()
    if device.type == "cuda":
        with suppress(RuntimeError):
            kernel = _checked(IntMMKernel(), device)
    kernel.name += f", which is slower, because the fused one failed: {reason}"
    return kernel


def _fused(device: torch.device) -> Int8Kernel:
    if device.type == "cpu":
        from videodit.quant.kernels.int8_cpu import CpuInt8Kernel

        return CpuInt8Kernel()
    if device.type == "cuda" and torch.cuda.get_device_capability(device) >= (8, 0):
        from videodit.quant.kernels.int8_triton import TritonInt8Kernel

        return TritonInt8Kernel()
    raise RuntimeError("it needs a CPU, or a CUDA GPU of compute capability 8.0 or more")


def _checked(kernel: Int8Kernel, device: torch.device) -> Int8Kernel:
    """Compare a kernel with the reference, on values whose sums are exact in any order."""
    ramp = torch.arange(40 * 512, dtype=torch.float32, device=device).view(40, 512)
    rows = (100 * ramp.square().sin()).round()

    def results(own: Int8Kernel) -> list[Tensor]:
        x, weight = own.quantize(rows, 256), own.quantize(rows[:24].sign(), 1)
        product = own.matmul(x, weight, rows[0, :24], torch.float32)
        return [x.dequantize(), own.decode(x, 256, torch.float32), product]

    for found, expected in zip(results(kernel), results(Int8Kernel()), strict=True):
        if not (found - expected).norm() <= 1e-3 * expected.norm():
            raise RuntimeError("its results differ from the reference's")
    return kernel
