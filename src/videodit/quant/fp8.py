"""FP8 training."""

from typing import ClassVar, Literal

import torch

from videodit.quant.fp8_gemm import FP8Gemm, Scaling
from videodit.quant.kernels.scaled_mm import ProductChoice, select_product
from videodit.quant.recipe import LinearRecipe


class FP8(LinearRecipe):
    """The precision `fp8`: all three products of each linear in FP8, with dynamic scales."""

    label: ClassVar[str] = "fp8"
    format_name: ClassVar[str] = "FP8"
    is_yardstick: ClassVar[bool] = True

    edge_precision: Literal["bf16"] = "bf16"
    fp8_layers: None = None
    scaling: Scaling = "tensor"
    kernel: ProductChoice = "auto"

    def gemm(self) -> FP8Gemm:
        return FP8Gemm(self.scaling, self.kernel)

    def describe_gemm(self, device: torch.device) -> str:
        kernel = select_product(device, self.kernel, self.scaling == "row")
        return f"FP8, E4M3 forward and E5M2 gradients, scaled by {self.scaling}, kernel: {kernel}"
