"""The one linear layer where weights and precisions meet: `gemm(x, effective_weight())`."""

import re
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, TypeAlias

from torch import Tensor, nn
from torch.nn import functional as F

from videodit.core.errors import UserError

SharedMax: TypeAlias = Callable[[Tensor], Tensor] | None
"""For a tensor that is split over ranks, the elementwise maximum of what each of them passes."""


class Gemm(ABC):
    """A low-precision `F.linear`. All the layers of one `prepare` call share one instance."""

    enabled: bool = True

    @abstractmethod
    def quantize_input(self, x: Tensor, shared_max: SharedMax) -> Any:
        """The part of the work that layers with the same input can share."""

    @abstractmethod
    def __call__(
        self, x: Tensor, quantized: Any, weight: Tensor, bias: Tensor | None, shared_max: SharedMax
    ) -> Tensor:
        """`quantized` comes from `quantize_input`, and `shared_max` is the weight's."""

    def state_dict(self) -> dict[str, Tensor]:
        return {}

    def load_state_dict(self, state: dict[str, Tensor]) -> None:
        if state:
            raise UserError(f"{type(self).__name__} has no use for the saved {', '.join(state)}")


class GemmLinear(nn.Linear):
    """Stands in for an `nn.Linear`, with the very same parameters and nothing else to save."""

    gemm: Gemm
    input_max: SharedMax = None
    weight_max: SharedMax = None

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
            quantized = self.gemm.quantize_input(input, self.input_max)
        return self.gemm(input, quantized, self.effective_weight(), bias, self.weight_max)

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, gemm={type(self.gemm).__name__}"


def swap_linears(model: nn.Module, include: str, gemm: Gemm) -> tuple[str, ...]:
    """Turn the `nn.Linear`s whose names match into `GemmLinear`s, and return those names."""
    try:
        pattern = re.compile(include)
    except re.error as error:
        raise UserError(f"include={include!r} is not a regular expression: {error}") from None
    # Subclasses are left alone: they have a forward of their own or, like the projection inside
    # nn.MultiheadAttention, are never called.
    linears = {n: m for n, m in model.named_modules() if type(m) in (nn.Linear, GemmLinear)}
    chosen = {name: layer for name, layer in linears.items() if pattern.search(name)}
    if not chosen:
        names = ", ".join(list(linears)[:3] + list(linears)[3:][-3:])
        hint = (
            f"its {len(linears)} linears have names such as {names}" if linears else "it has none"
        )
        raise UserError(f"include={include!r} matches no linear layer of the model: {hint}")
    if taken := [name for name, layer in chosen.items() if isinstance(layer, GemmLinear)]:
        raise UserError(f"layer {taken[0]!r} is already quantized: prepare each layer once")
    for layer in chosen.values():
        # Changing the class in place keeps hooks, tied layers and every reference to the layer.
        layer.__class__ = GemmLinear
        layer.gemm = gemm  # type: ignore[assignment]
    return tuple(chosen)


def project(x: Tensor, *layers: nn.Module) -> list[Tensor]:
    """Apply several linears to one input, such as q, k and v, quantizing it only once."""
    shared: dict[Gemm, Any] = {}
    outputs = []
    for layer in layers:
        if isinstance(layer, GemmLinear) and layer.gemm.enabled:
            if layer.gemm not in shared:
                shared[layer.gemm] = layer.gemm.quantize_input(x, layer.input_max)
            outputs.append(layer(x, shared[layer.gemm]))
        else:
            outputs.append(layer(x))
    return outputs
