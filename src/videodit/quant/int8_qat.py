"""INT8 quantization-aware training: W8A8, with an absmax scale for each token and each output."""

from typing import ClassVar

import torch
from torch import Tensor

from videodit.quant.int8 import (
    LARGEST_GROUP,
    Int8Tensor,
    group_for,
    rotate_exact,
    round_rows,
)
from videodit.quant.kernels.int8 import Int8Choice, int8_kernel_for, select_int8_kernel
from videodit.quant.linear import Rounding, Spread
from videodit.quant.products import (
    RowwiseGemm,
    Scaled,
    as_bf16_values,
    compute_dtype,
    some_rows,
    straight_through,
)
from videodit.quant.recipe import LinearRecipe


class Int8Gemm(RowwiseGemm):
    """One layer's INT8 GEMM, symmetric from -127 to 127, on a master weight or a packed one."""

    bytes_per_weight = 1

    def __init__(self, rotates: bool, kernel: Int8Choice = "auto") -> None:
        self.rotates, self.kernel = rotates, kernel

    def round(self, x: Tensor, amax: Tensor) -> Scaled:
        return round_rows(x, amax)

    def quantize_input(self, x: Tensor, spread: Spread) -> Scaled:
        rows, group = x.detach().reshape(-1, x.shape[-1]), self._group(x)
        if spread.splits("inputs"):  # the ranks must agree on the maxima before any rounds
            rows = rotate_exact(as_bf16_values(rows), group)
            return self.round(rows, spread.max(rows.abs().amax(dim=1, keepdim=True), "inputs"))
        if rows.dtype not in (torch.float32, torch.bfloat16):
            rows = rows.bfloat16()
        return int8_kernel_for(x.device, self.kernel).quantize(rows.contiguous(), group)

    def __call__(
        self,
        x: Tensor,
        quantized: Scaled,
        weight: Tensor | Int8Tensor,
        bias: Tensor | None,
        spread: Spread,
    ) -> Tensor:
        kernel, dtype = int8_kernel_for(x.device, self.kernel), compute_dtype(x)
        offset = None if bias is None else bias.detach()
        if isinstance(weight, Int8Tensor):  # it is being served, and needs no gradient
            y = kernel.matmul(quantized, Scaled(weight.codes, weight.scale), offset, dtype)
            return y.view(*x.shape[:-1], -1)
        y = kernel.matmul(quantized, self.quantize_input(weight, spread), offset, dtype)
        return straight_through(y, x, weight, bias)

    def rounded(self, x: Tensor) -> Tensor:
        """Return the fp32 values that `x` is quantized to, no longer rotated."""
        kernel, quantized = int8_kernel_for(x.device, self.kernel), self.quantize_input(x, Spread())
        return kernel.decode(quantized, self._group(x), torch.float32).view(x.shape)

    def roundings(self, x: Tensor, weight: Tensor, spread: Spread) -> dict[str, Rounding]:
        rows = {"input": some_rows(x.reshape(-1, x.shape[-1])), "weight": some_rows(weight)}
        return {n: Rounding(t, self.rounded(t), torch.tensor(torch.inf)) for n, t in rows.items()}

    def _group(self, x: Tensor) -> int:
        return group_for(x.shape[-1]) if self.rotates else 1


class Int8QAT(LinearRecipe):
    """The precisions `int8_qat` and `int8`: INT8 operands, with straight-through gradients."""

    label: ClassVar[str] = "int8_qat"

    rotate: bool = True
    kernel: Int8Choice = "auto"

    @property
    def block_size(self) -> int:  # type: ignore[override]
        """How many neighbouring inputs must stay on one rank, since they rotate together."""
        return LARGEST_GROUP if self.rotate else 1

    def gemm(self) -> Int8Gemm:
        return Int8Gemm(self.rotate, self.kernel)

    def pack(self, weight: Tensor) -> Scaled | Int8Tensor:
        quantized = self.gemm().quantize_input(weight, Spread())
        return Int8Tensor(*quantized) if self.rotate else quantized

    def describe_gemm(self, device: torch.device) -> str:
        kernel = select_int8_kernel(device, self.kernel).name
        return f"INT8 W8A8{', rotated' if self.rotate else ''}, kernel: {kernel}"
