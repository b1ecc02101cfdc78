"""The one linear layer where weights and precisions meet: `gemm(x, effective_weight())`."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, TypeAlias

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from videodit.core.device import to_device
from videodit.core.errors import UserError

Axis = Literal["tokens", "inputs", "outputs"]
SharedMax: TypeAlias = Callable[[Tensor], Tensor] | None
"""A function that all-reduces by maximum over a group of ranks, or None if there is no group."""


@dataclass(frozen=True)
class Spread:
    """Which ranks split each axis of `y[tokens, outputs] = x[tokens, inputs] @ weight.T`."""

    tokens: SharedMax = None
    inputs: SharedMax = None
    outputs: SharedMax = None

    def splits(self, *axes: Axis) -> bool:
        """Return whether ranks split any of these axes."""
        return any(getattr(self, axis) is not None for axis in axes)

    def max(self, amax: Tensor, *axes: Axis) -> Tensor:
        """Turn a maximum over this rank's part of these axes into the maximum over all of them."""
        for axis in axes:
            if (shared := getattr(self, axis)) is not None:
                amax = shared(amax)
        return amax


class StaticAmax:
    """A layer's calibrated input amax. The scale stays dynamic until this has been frozen."""

    def __init__(self) -> None:
        self.observing = False
        self.amax: Tensor | None = None
        self.frozen = False

    def observe(self, amax: Tensor) -> None:
        largest = amax.amax()
        self.amax = largest if self.amax is None else torch.maximum(self.on(amax), largest)

    def on(self, x: Tensor) -> Tensor:
        """Return the amax on the device of `x`."""
        assert self.amax is not None
        if self.amax.device != x.device:
            self.amax = to_device(self.amax, x.device)
        return self.amax

    def freeze(self) -> None:
        """Fix the scale at the largest amax observed. One that saw only zeros stays dynamic."""
        self.frozen = self.amax is not None and bool(self.amax > 0)

    def state_dict(self) -> dict[str, Tensor]:
        if self.amax is None:
            return {}
        return {"input_amax" if self.frozen else "observed_amax": self.amax.clone()}

    def load_state_dict(self, state: dict[str, Tensor]) -> None:
        self.amax = state.get("input_amax", state.get("observed_amax"))
        self.frozen = "input_amax" in state


class Rounding(NamedTuple):
    """A tensor, or some of its rows, before and after quantizing. The fields broadcast together."""

    before: Tensor
    after: Tensor
    limit: Tensor
    """The largest magnitude that each value's scale can express."""


class Gemm(ABC):
    """The base class of one layer's low-precision `F.linear`."""

    enabled: bool = True
    kin: int = 0
    """Gemms with the same number, unless it is 0, quantize an input in the same way."""
    static: StaticAmax | None = None
    bytes_per_weight: float = 2
    """The size of one weight in a packed export, with its share of the scales."""

    def quantize_input(self, x: Tensor, spread: Spread) -> Any:
        """Quantize the input, which is the work that layers with the same input can share."""
        return None

    @abstractmethod
    def __call__(
        self, x: Tensor, quantized: Any, weight: Tensor, bias: Tensor | None, spread: Spread
    ) -> Tensor:
        """Return `F.linear(x, weight, bias)` in this format. `quantized` is `quantize_input`'s."""

    def run_group(self, x: Tensor, layers: Sequence["GemmLinear"]) -> Sequence[Tensor] | None:
        """Return the outputs of layers of this `kin` from shared launches, or None if it cannot."""
        return None

    def roundings(self, x: Tensor, weight: Tensor, spread: Spread) -> dict[str, Rounding]:
        """Return how the forward pass rounds its `input` and its `weight`, for diagnostics."""
        return {}

    def state_dict(self) -> dict[str, Tensor]:
        """Return what a checkpoint must keep for this layer, such as a calibrated scale."""
        return {}

    def load_state_dict(self, state: dict[str, Tensor]) -> None:
        if state:
            raise UserError(f"{type(self).__name__} has no use for the saved {', '.join(state)}")


class GemmLinear(nn.Linear):
    """An `nn.Linear` that runs a `Gemm`, with the same parameters and nothing else to save."""

    gemm: Gemm
    spread: Spread = Spread()

    def effective_weight(self) -> Tensor:
        """Return the weight to quantize. A LoRA layer adds its update here."""
        return self.weight

    def forward(self, input: Tensor, quantized: Any = None) -> Tensor:
        if (
            quantized is None
            and self.gemm.enabled
            and (group := self.gemm.run_group(input, [self]))
        ):
            return group[0]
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
    """Make a linear run `gemm`. Changing its class in place keeps hooks, ties and references."""
    layer.__class__ = GemmLinear
    layer.gemm = gemm  # type: ignore[assignment]


def run_layer_by_layer(model: nn.Module) -> None:
    """Turn off the fast path of torch's own encoders, which reads weights and calls no linear."""
    for module in model.modules():
        if isinstance(module, nn.TransformerEncoderLayer):
            module.activation_relu_or_gelu = 0
        elif isinstance(module, nn.TransformerEncoder):
            module.use_nested_tensor = False


def project(x: Tensor, *layers: nn.Module) -> list[Tensor]:
    """Apply several linears to one input, such as q, k and v, quantizing it only once."""
    if _are_one_group(layers):
        group: Any = layers
        if together := group[0].gemm.run_group(x, group):
            return list(together)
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


def _are_one_group(layers: Sequence[Any]) -> bool:
    """Return whether the layers quantize alike, and have no hook that needs each to be called."""
    return bool(layers) and all(
        isinstance(layer, GemmLinear)
        and layer.gemm.enabled
        and layer.gemm.kin == layers[0].gemm.kin != 0
        and not (layer._forward_pre_hooks or layer._forward_hooks)
        and not (layer._backward_pre_hooks or layer._backward_hooks)
        for layer in layers
    )
