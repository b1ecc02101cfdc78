"""INT8 quantization-aware training: W8A8, with an absmax scale for each token and each output."""

from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor

from videodit.quant.int8 import (
    INT8_MAX,
    LARGEST_GROUP,
    Int8Tensor,
    group_for,
    quantize_int8,
    rotate_exact,
    round_rows,
)
from videodit.quant.kernels import int8_kernel_for, select_int8_kernel
from videodit.quant.kernels.select import Int8Choice
from videodit.quant.linear import Grid, Spread, as_bf16_values, compute_dtype
from videodit.quant.products import ByteGrid, RowwiseGemm, Scaled, straight_through
from videodit.quant.recipe import LinearRecipe
from videodit.quant.storage import PackedWeight, Storage


class Int8QAT(LinearRecipe):
    """The precisions `int8_qat` and `int8`: INT8 operands, with straight-through gradients."""

    label: ClassVar[str] = "int8_qat"
    format_name: ClassVar[str] = "INT8"

    rotate: bool = True
    kernel: Int8Choice = "auto"

    @property
    def block_size(self) -> int:  # type: ignore[override]
        """How many neighbouring inputs must stay on one rank, since they rotate together."""
        return LARGEST_GROUP if self.rotate else 1

    @property
    def runs_other_formats(self) -> bool:
        return self.rotate

    def gemm(self) -> "Int8Gemm":
        return Int8Gemm(self.rotate, self.kernel)

    def describe_gemm(self, device: torch.device) -> str:
        kernel = select_int8_kernel(device, self.kernel).name
        return f"INT8 W8A8{', rotated' if self.rotate else ''}, kernel: {kernel}"


class Int8Gemm(RowwiseGemm):
    """One layer's INT8 GEMM, symmetric from -127 to 127, on a master weight or a packed one."""

    bytes_per_weight = 1

    def __init__(self, rotates: bool, kernel: Int8Choice = "auto") -> None:
        self.rotates, self.kernel = rotates, kernel
        self.storage = _Storage(Int8Tensor) if rotates else None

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
        self, x: Tensor, quantized: Scaled, weight: Tensor, bias: Tensor | None, spread: Spread
    ) -> Tensor:
        y = self._times(x, quantized, self.quantize_input(weight, spread), bias)
        return straight_through(y, x, weight, bias)

    def pack(self, weight: Tensor) -> PackedWeight:
        if self.rotates:
            return quantize_int8(weight)
        return _Unrotated(*self.quantize_input(weight, Spread()))

    def run_packed(self, x: Tensor, quantized: Any, weight: Any, bias: Tensor | None) -> Tensor:
        y = self._times(x, quantized, Scaled(weight.codes, weight.scale), bias)
        return y.view(*x.shape[:-1], -1)

    def rounded_input(self, x: Tensor) -> Tensor:
        kernel, quantized = int8_kernel_for(x.device, self.kernel), self.quantize_input(x, Spread())
        return kernel.decode(quantized, self._group(x), torch.float32).view(x.shape)

    def grid(self, weight: Tensor, amax: Tensor | None = None) -> Grid:
        assert not self.rotates, "calibration rotates first, and then rounds to plain INT8"
        return ByteGrid(self.quantize_input(weight, Spread()), INT8_MAX, _Unrotated)

    def _times(self, x: Tensor, quantized: Scaled, weight: Scaled, bias: Tensor | None) -> Tensor:
        kernel, offset = (
            int8_kernel_for(x.device, self.kernel),
            None if bias is None else bias.detach(),
        )
        return kernel.matmul(quantized, weight, offset, compute_dtype(x))

    def _group(self, x: Tensor) -> int:
        return group_for(x.shape[-1]) if self.rotates else 1


@dataclass(frozen=True)
class _Unrotated(PackedWeight):
    """A weight in plain INT8, which no export holds."""

    codes: Tensor
    scale: Tensor

    def dequantize(self) -> Tensor:
        return self.codes.float() * self.scale


class _Storage(Storage):
    formats = ("comfyui",)

    def comfyui_label(self, inputs: int) -> dict[str, Any]:
        rotation = {"convrot": True, "convrot_groupsize": group_for(inputs)}
        return {"format": "int8_tensorwise"} | (rotation if group_for(inputs) > 1 else {})
