"""The baselines: NVFP4 QAT on other libraries' quantizers, and otherwise as like ours as can be."""

import warnings
from collections.abc import Callable
from importlib.util import find_spec
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from videodit.core.device import Compute
from videodit.core.imports import quiet_import
from videodit.models.blocks.compilation import compiled
from videodit.quant.linear import Gemm
from videodit.quant.spread import Spread

Rounding = Callable[[Tensor], Tensor]


def installed_rivals(compute: Compute) -> dict[str, Rounding]:
    """Return the NVFP4 rounding of each installed library, by the name to print."""
    found = {}
    if find_spec("torchao"):
        found["torchao's quantizer"] = rounding = _torchao(compute.dtype)
        found["torchao's quantizer, compiled"] = compiled(rounding)
    # Compiling it gains nothing. On a GPU it has faster kernels than this, which would be unfair.
    if find_spec("modelopt") and compute.device.type == "cpu":
        found["ModelOpt's quantizer"] = _modelopt(compute.dtype)
    return found


class RivalGemm(Gemm):
    """An ordinary GEMM behind another library's quantizer. Their QAT layers need certain GPUs."""

    kin = 1

    def __init__(self, rounding: Rounding) -> None:
        self._round = rounding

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


def _torchao(dtype: torch.dtype) -> Rounding:
    with quiet_import():
        from torchao.prototype.mx_formats.nvfp4_tensor import NVFP4Tensor, per_tensor_amax_to_scale

    def rounded(rows: Tensor) -> Tensor:
        rows = rows.to(torch.bfloat16).contiguous()
        scale = per_tensor_amax_to_scale(rows.abs().amax())
        return NVFP4Tensor.to_nvfp4(rows, per_tensor_scale=scale).dequantize(dtype)

    return rounded


def _modelopt(dtype: torch.dtype) -> Rounding:
    with quiet_import(), warnings.catch_warnings(action="ignore"):
        from modelopt.torch.quantization.qtensor import NVFP4QTensor

    def rounded(rows: Tensor) -> Tensor:
        codes, scales, overall = NVFP4QTensor.quantize(rows.to(torch.bfloat16).contiguous(), 16)
        return codes.dequantize(dtype, scale=scales, double_scale=overall, block_sizes={-1: 16})

    return rounded


class _FakeQuantize(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, rounding: Rounding) -> Tensor:
        return rounding(x.detach().flatten(0, -2)).view(x.shape)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return grad, None
