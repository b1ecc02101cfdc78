"""NVFP4 quantization-aware training: the exact FP4 GEMM forward, straight-through backward."""

from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.nn import functional as F

from videodit.quant.kernels import KernelChoice, select_kernel
from videodit.quant.kernels.reference import Kernel
from videodit.quant.linear import Gemm, SharedMax
from videodit.quant.nvfp4 import BLOCK, NVFP4Tensor, Operand, quantize_nvfp4
from videodit.quant.recipe import LinearRecipe


class NVFP4QAT(LinearRecipe):
    """Weights and activations in NVFP4 (W4A4), with dynamic scales."""

    label: ClassVar[str] = "nvfp4_qat"
    block_size: ClassVar[int] = BLOCK

    kernel: KernelChoice = "auto"

    def gemm(self) -> Gemm:
        return NVFP4Gemm(self.kernel)

    def pack(self, weight: Tensor) -> NVFP4Tensor:
        return quantize_nvfp4(weight)

    def describe(self, device: torch.device) -> str:
        return f"NVFP4 W4A4, exact emulation, kernel: {select_kernel(device, self.kernel).name}"

    def identity(self) -> dict[str, Any]:
        """The kernels agree, so a run may resume on another."""
        return {key: value for key, value in super().identity().items() if key != "kernel"}


class NVFP4Gemm(Gemm):
    def __init__(self, kernel: KernelChoice) -> None:
        self.kernel = kernel

    def quantize_input(self, x: Tensor, shared_max: SharedMax) -> Operand:
        """The first axis counts samples, each with its own scale: batch mates never interact."""
        kernel, samples = select_kernel(x.device, self.kernel), len(x) if x.ndim > 1 else 1
        return _operand(kernel, x, samples, _compute_dtype(x), shared_max)

    def __call__(
        self,
        x: Tensor,
        quantized: Operand,
        weight: Tensor,
        bias: Tensor | None,
        shared_max: SharedMax,
    ) -> Tensor:
        kernel, dtype = select_kernel(x.device, self.kernel), _compute_dtype(x)
        return _StraightThrough.apply(x, weight, bias, quantized, kernel, dtype, shared_max)


class _StraightThrough(torch.autograd.Function):
    """The gradients are those of a dense linear, taken at the unquantized operands."""

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        quantized: Operand,
        kernel: Kernel,
        dtype: torch.dtype,
        shared_max: SharedMax,
    ) -> Tensor:
        needs_x_grad, needs_weight_grad = ctx.needs_input_grad[:2]
        ctx.save_for_backward(x if needs_weight_grad else None, weight if needs_x_grad else None)
        # The weight is quantized afresh on every call. A cache would cost memory, and could not
        # tell when it is stale: fused AdamW updates a tensor without bumping its version.
        y = kernel.matmul(quantized, _operand(kernel, weight, 1, dtype, shared_max), bias, dtype)
        # Autograd forbids in-place changes, such as ReLU(inplace=True), to a view returned here.
        return y if x.ndim == 3 else y.view(*x.shape[:-1], -1).detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, weight = ctx.saved_tensors
        rows = grad.reshape(-1, grad.shape[-1])
        x_grad = None if weight is None else grad @ weight.to(grad.dtype)
        weight_grad = None if x is None else rows.T @ x.reshape(len(rows), -1).to(grad.dtype)
        bias_grad = rows.sum(dim=0) if ctx.needs_input_grad[2] else None
        return x_grad, weight_grad, bias_grad, None, None, None, None


def _compute_dtype(x: Tensor) -> torch.dtype:
    device = x.device.type
    return torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else x.dtype


def _operand(
    kernel: Kernel, x: Tensor, samples: int, compute_dtype: torch.dtype, shared_max: SharedMax
) -> Operand:
    x = x.detach()
    if x.dtype not in (torch.float32, torch.bfloat16):
        x = x.to(torch.bfloat16)
    if ragged := x.shape[-1] % BLOCK:
        x = F.pad(x, (0, BLOCK - ragged))  # zeros change neither a scale nor a sum
    x = x.contiguous().view(samples, -1, x.shape[-1])
    amax = None if shared_max is None else shared_max(kernel.amax(x))
    return kernel.operand(x, kernel.operand_dtype(compute_dtype), amax)
