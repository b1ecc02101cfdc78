"""The INT8 quantizer and GEMM in plain PyTorch, which the fused kernels refine."""

import functools

import torch
from torch import Tensor

from videodit.quant.int8 import GROUPS, rotate_exact, rotation, round_rows
from videodit.quant.linear import as_bf16_values
from videodit.quant.products import Scaled, pad_to, with_bias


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
def make_rotations(device: torch.device) -> None:
    """Fill the cache while tracing. A CUDA graph would reuse the memory of what its run made."""
    _rotations(device)


def int_mm(x: Tensor, weight: Tensor) -> Tensor:
    """Return `x @ weight.T` in int32. CUDA wants over 16 rows, and other sizes in eights."""
    padded = pad_to(pad_to(x, 8), 32, -2), pad_to(pad_to(weight, 8), 8, -2)
    return torch._int_mm(padded[0], padded[1].T)[: len(x), : len(weight)].contiguous()
