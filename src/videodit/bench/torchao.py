"""The baseline: NVFP4 QAT with torchao's quantizer, and otherwise as much like ours as can be."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from videodit.core.imports import quiet_import
from videodit.execution.compilation import compiled
from videodit.quant.linear import Gemm
from videodit.quant.spread import Spread

with quiet_import():
    from torchao.prototype.mx_formats.nvfp4_tensor import NVFP4Tensor, per_tensor_amax_to_scale


class TorchaoGemm(Gemm):
    """torchao's own QAT layer needs Blackwell, so this feeds its quantizer to an ordinary GEMM."""

    kin = 1

    def __init__(self, dtype: torch.dtype, compiles: bool) -> None:
        self._round = partial(compiled(_rounded) if compiles else _rounded, dtype=dtype)

    def quantize_input(self, x: Tensor, spread: Spread) -> Tensor:
        return _FakeQuantize.apply(x, self._round)

    def __call__(
        self,
        x: Tensor,
        quantized: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        spread: Spread,
    ) -> Tensor:
        return F.linear(quantized, self.quantize_input(weight, spread), bias)


def _rounded(rows: Tensor, dtype: torch.dtype) -> Tensor:
    rows = rows.to(torch.bfloat16).contiguous()
    scale = per_tensor_amax_to_scale(rows.abs().amax())
    return NVFP4Tensor.to_nvfp4(rows, per_tensor_scale=scale).dequantize(dtype)


class _FakeQuantize(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, rounding: Callable[[Tensor], Tensor]) -> Tensor:
        return rounding(x.detach().flatten(0, -2)).view(x.shape)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return grad, None
