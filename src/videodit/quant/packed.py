"""A linear layer as it is served: it holds its NVFP4 codes, and no weight to train."""

from typing import Any

from torch import Tensor, nn

from videodit.quant.linear import GemmLinear
from videodit.quant.nvfp4 import NVFP4Tensor


class PackedLinear(GemmLinear):
    packed: NVFP4Tensor

    def effective_weight(self) -> Any:
        return self.packed

    def product(self, input: Tensor, bias: Tensor | None, quantized: Any = None) -> Tensor:
        assert self.gemm.enabled, "a packed layer has no dense forward"
        return super().product(input, bias, quantized)


def swap_for_packed(layer: nn.Module) -> None:
    """For an NVFP4 layer on the meta device. It runs once it has been given `packed`."""
    layer.__class__ = PackedLinear
    del layer.weight
