"""The one linear layer where weights and precisions meet: `gemm(x, effective_weight())`."""

from abc import ABC, abstractmethod
from typing import Any, NamedTuple

from torch import Tensor, nn
from torch.nn import functional as F

from videodit.core.errors import UserError
from videodit.quant.calibration import StaticAmax
from videodit.quant.spread import Spread


class Rounding(NamedTuple):
    """What quantizing does to a tensor, or to some of its rows. All three broadcast together."""

    before: Tensor
    after: Tensor
    limit: Tensor
    """The largest magnitude that each value's scale can express."""


class Gemm(ABC):
    """One layer's low-precision `F.linear`."""

    enabled: bool = True
    kin: int = 0
    """Gemms with the same number, unless it is 0, quantize an input in the same way."""
    static: StaticAmax | None = None
    bytes_per_weight: float = 2
    """In a packed export."""

    def quantize_input(self, x: Tensor, spread: Spread) -> Any:
        """The part of the work that layers with the same input can share."""
        return None

    @abstractmethod
    def __call__(
        self, x: Tensor, quantized: Any, weight: Tensor, bias: Tensor | None, spread: Spread
    ) -> Tensor:
        """`quantized` comes from `quantize_input`."""

    def roundings(self, x: Tensor, weight: Tensor, spread: Spread) -> dict[str, Rounding]:
        """Of the forward pass's `input` and `weight`, for diagnostics."""
        return {}

    def state_dict(self) -> dict[str, Tensor]:
        return {}

    def load_state_dict(self, state: dict[str, Tensor]) -> None:
        if state:
            raise UserError(f"{type(self).__name__} has no use for the saved {', '.join(state)}")


class GemmLinear(nn.Linear):
    """Stands in for an `nn.Linear`, with the very same parameters and nothing else to save."""

    gemm: Gemm
    spread: Spread = Spread()

    def effective_weight(self) -> Tensor:
        return self.weight

    def forward(self, input: Tensor, quantized: Any = None) -> Tensor:
        return self.product(input, self.bias, quantized)

    def product(self, input: Tensor, bias: Tensor | None, quantized: Any = None) -> Tensor:
        if not self.gemm.enabled or input.numel() == 0:
            return F.linear(input, self.effective_weight(), bias)
        if input.shape[-1] != self.in_features:  # a GEMM that pads would not notice
            raise RuntimeError(f"expected {self.in_features} features, not {input.shape[-1]}")
        if quantized is None:
            quantized = self.gemm.quantize_input(input, self.spread)
        return self.gemm(input, quantized, self.effective_weight(), bias, self.spread)

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, gemm={type(self.gemm).__name__}"


def swap_linear(layer: nn.Module, gemm: Gemm) -> None:
    """Changing the class in place keeps hooks, tied layers and every reference to the layer."""
    layer.__class__ = GemmLinear
    layer.gemm = gemm  # type: ignore[assignment]


def project(x: Tensor, *layers: nn.Module) -> list[Tensor]:
    """Apply several linears to one input, such as q, k and v, quantizing it only once."""
    shared: dict[int, Any] = {}
    outputs = []
    for layer in layers:
        if isinstance(layer, GemmLinear) and layer.gemm.enabled and layer.gemm.kin:
            if layer.gemm.kin not in shared:
                shared[layer.gemm.kin] = layer.gemm.quantize_input(x, layer.spread)
            outputs.append(layer(x, shared[layer.gemm.kin]))
        else:
            outputs.append(layer(x))
    return outputs
