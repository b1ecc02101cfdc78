"""INT8 quantization-aware training: W8A8, with an absmax scale for each token and each output."""

from typing import ClassVar

import torch
from torch import Tensor

from videodit.quant.products import RowwiseGemm, Scaled
from videodit.quant.recipe import LinearRecipe
from videodit.quant.spread import Spread


class Int8Gemm(RowwiseGemm):
    def round(self, x: Tensor, amax: Tensor) -> Scaled:
        scale = amax.clamp(min=1e-30) / 127
        return Scaled((x / scale).round(), scale)


class Int8QAT(LinearRecipe):
    label: ClassVar[str] = "int8_qat"

    def gemm(self) -> Int8Gemm:
        return Int8Gemm()

    def pack(self, weight: Tensor) -> Scaled:
        values, scale = self.gemm().quantize_input(weight, Spread())
        return Scaled(values.to(torch.int8), scale)

    def describe_gemm(self, device: torch.device) -> str:
        return "INT8 W8A8, emulated"
