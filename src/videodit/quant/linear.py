"""The one linear layer where weights and precisions meet: `gemm(x, effective_weight())`."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Literal, NamedTuple, Protocol, TypeAlias

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from videodit.core.device import to_device
from videodit.core.errors import UserError, first_line
from videodit.quant.learned import LearnedParameters
from videodit.quant.low_rank import Factors
from videodit.quant.pairing import both_passes, mean_and_difference
from videodit.quant.storage import PackedWeight, Storage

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


class Pair(NamedTuple):
    """Guidance's two passes, for a Gemm that takes them as it would any other input."""

    x: Tensor
    """The mean of the passes, and after it half their difference."""
    quantized: Any
    gain: Tensor | None
    """The power of two by which each sample of `x` has been multiplied, if any."""


class Grid(Protocol):
    """The values that one weight may be rounded to, for calibration."""

    def candidates(self, block: Tensor) -> Tensor:
        """Return the scales [candidates, N] to try for 16 columns of the weight, as [16, N]."""

    def round(self, x: Tensor) -> Tensor:
        """Round values that are divided by their scale to the nearest codes."""

    def packed(self, codes: Tensor, scales: Tensor) -> PackedWeight:
        """Pack the codes' values [N, K] with their scales [N, K/16]."""


def as_bf16_values(x: Tensor) -> Tensor:
    """Round to bf16 and return fp32. Every format starts here, whichever dtype arrives."""
    if not torch.compiler.is_compiling():
        return x.detach().to(torch.bfloat16).float()
    x = x.detach().float()  # Inductor would drop the two casts, and the rounding with them
    bits = x.view(torch.int32)
    rounded = (bits + 0x7FFF + ((bits >> 16) & 1)) & -0x10000
    return torch.where(x.isnan(), x, rounded.view(torch.float32))


def compute_dtype(x: Tensor) -> torch.dtype:
    """Return the dtype that a dense linear would give `x`: autocast's, or its own."""
    device = x.device.type
    return torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else x.dtype


class Gemm(ABC):
    """The base class of one layer's low-precision `F.linear`. Only `__call__` is needed to train.

    A layer passes its input through `transform_input` and its weight through `transform_weight`.
    Every other method is given their results.
    """

    enabled: bool = True
    input_group: int = 0
    """Gemms with the same number, unless it is 0, quantize an input in the same way."""
    static: StaticAmax | None = None
    learned: LearnedParameters | None = None
    storage: Storage | None = None
    """How exports store what `pack` returns. With None it cannot be exported packed."""
    bytes_per_weight: float = 2
    """The size of one weight in a packed export, with its share of the scales."""
    quantizes_gradients: ClassVar[bool] = False
    """Whether the backward pass rounds too, and so needs its output's whole gradient."""
    overridden: ClassVar[frozenset[str]] = frozenset()
    """The methods that a user's classes define. A shipped Gemm has none."""

    def __init_subclass__(cls) -> None:
        own = (c for c in cls.__mro__[:-1] if not c.__module__.startswith("videodit."))
        cls.overridden = frozenset(n for c in own for n, v in vars(c).items() if callable(v))

    def quantize_input(self, x: Tensor, spread: Spread) -> Any:
        """Quantize the input, which is the work that layers with the same input can share."""
        return None

    @property
    def rounds_inputs(self) -> bool:
        """Whether inputs are rounded as well as weights. Only then are guidance's passes paired."""
        return True

    def quantize_pair(self, x: Tensor, spread: Spread) -> Any:
        """Quantize the mean and the difference of a batch's halves, in place of `quantize_input`.

        Given anything but a `Pair`, `__call__` and `run_packed` must return the two passes.
        """
        x, gain = mean_and_difference(x), None
        if self.has_own_inputs:
            # Its scale may be fixed, or one for the batch, and would flush a small difference to
            # zero. So that is raised to the mean's size, which changes no code of a dynamic scale.
            amax = spread.max(x.detach().abs().reshape(len(x), -1).amax(dim=1), "tokens", "inputs")
            mean, difference = amax.float().chunk(2)
            exponent = (mean / difference).log2().floor().nan_to_num(0, 0, 0).clamp(0, 14)
            gain = torch.cat([0 * exponent, exponent]).exp2().view(-1, *[1] * (x.ndim - 1))
            x = x * gain.to(x.dtype)
        return Pair(x, self.quantize_input(x, spread), gain)

    @abstractmethod
    def __call__(
        self, x: Tensor, quantized: Any, weight: Tensor, bias: Tensor | None, spread: Spread
    ) -> Tensor:
        """Return `F.linear(x, weight, bias)` in this format. `quantized` is `quantize_input`'s."""

    def run_group(self, x: Tensor, layers: Sequence["GemmLinear"]) -> Sequence[Tensor] | None:
        """Return the outputs of one `input_group` from shared launches, or None if it cannot."""
        return None

    # Trainable parameters

    def initial_parameters(self, weight: Tensor) -> dict[str, Tensor]:
        """Return the starting value of each trainable parameter, given the whole fp32 weight.

        Each is a scalar, or a matrix whose rows follow the outputs and whose columns the inputs,
        such as [outputs, 1] or [1, inputs]. It is first called on the meta device, for the shapes.
        """
        return {}

    def parameter(self, name: str) -> Tensor:
        """Return this rank's part of one of those parameters. Call it anew in every pass."""
        assert self.learned is not None, "initial_parameters has made no parameter"
        return self.learned(name)

    def transform_weight(self, weight: Tensor) -> Tensor:
        """Change a weight before it is rounded, with gradients. It comes as bf16 values in fp32."""
        return weight

    def transform_input(self, x: Tensor) -> Tensor:
        """Change an input [..., inputs] before it is rounded, with gradients."""
        return x

    def weight_to_round(self, weight: Tensor) -> Tensor:
        """Return a layer's weight after any `transform_weight`."""
        if "transform_weight" not in self.overridden:
            return weight
        # FSDP gathers weights in bf16 and exports store them so, so all start from those values.
        weight = weight.float()
        with torch.autocast(weight.device.type, enabled=False):
            return self.transform_weight(weight + (as_bf16_values(weight) - weight.detach()))

    def input_to_round(self, x: Tensor) -> Tensor:
        """Return a layer's input after any `transform_input`."""
        if "transform_input" not in self.overridden:
            return x
        return self.transform_input(x).to(x.dtype)

    # Packing and serving

    @property
    def has_own_inputs(self) -> bool:
        """Whether a user's code may treat inputs otherwise than other programs would."""
        return bool(
            self.overridden & {"__call__", "quantize_input", "round_input", "transform_input"}
        )

    def pack(self, weight: Tensor) -> PackedWeight:
        """Return a whole weight in its storage format, with exactly the values that calls use."""
        raise NotImplementedError(f"{type(self).__name__} has no pack(weight)")

    def run_packed(
        self, x: Tensor, quantized: Any, weight: PackedWeight, bias: Tensor | None
    ) -> Tensor:
        """Return what a call does, given the packed weight and with no gradient."""
        samples = x.reshape(len(x) if x.ndim > 1 else 1, -1, x.shape[-1])
        with torch.autocast(x.device.type, enabled=False):
            y = F.linear(self.rounded_input(samples), weight.dequantize())
        y = y if bias is None else y + bias.to(compute_dtype(x))
        return y.to(compute_dtype(x)).reshape(*x.shape[:-1], -1)

    # Calibration and diagnostics

    def rounded_input(self, x: Tensor) -> Tensor:
        """Return an input [samples, rows, K] as the product sees it, in fp32.

        By default that is found by multiplying it by an identity matrix, which is slow.
        """
        y = self._in_fp32(x, identity := torch.eye(x.shape[-1], device=x.device))
        # A quantizer may clip or scale that matrix too, and then its `pack` shows by how much.
        return y / self.pack(identity).dequantize().diagonal() if "pack" in self.overridden else y

    def rounded_weight(self, weight: Tensor) -> Tensor:
        """Return a weight as the product sees it, in fp32. The default is found in the same way."""
        return self._in_fp32(torch.eye(weight.shape[1], device=weight.device)[None], weight)[0].T

    @torch.no_grad()
    def _in_fp32(self, x: Tensor, weight: Tensor) -> Tensor:
        x, spread = x.float(), Spread()
        with torch.autocast(x.device.type, enabled=False):
            return self(x, self.quantize_input(x, spread), weight.float(), None, spread).float()

    def grid(self, weight: Tensor, amax: Tensor | None = None) -> Grid:
        """Return the grid on which calibration rounds a weight. `amax` fixes any global scale."""
        raise NotImplementedError(f"{type(self).__name__} cannot be calibrated")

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
    """An `nn.Linear` that runs a `Gemm`. Any parameters of that are in its child `quantizer`."""

    gemm: Gemm
    spread: Spread = Spread()
    unmerged: ClassVar[tuple[str, ...]] = ("branch", "lora")
    """The names of the child `Factors` that run beside the product, if the layer has them."""
    is_paired: bool = False
    """Whether a batch's two halves are guidance's two passes. `quant.paired` sets it."""

    @property
    def rounds_inputs(self) -> bool:
        return self.gemm.enabled and self.gemm.rounds_inputs

    def pairs(self, x: Tensor) -> bool:
        """Return whether it rounds this input as a pair. An odd batch is one that passes share."""
        if not (self.is_paired and self.rounds_inputs and x.ndim > 1 and len(x) % 2 == 0):
            return False
        # A static scale must also fit the programs that do not pair.
        return not (self.gemm.static is not None and self.gemm.static.observing)

    def quantize_input(self, x: Tensor) -> Any:
        quantize = self.gemm.quantize_pair if self.pairs(x) else self.gemm.quantize_input
        return quantize(x, self.spread)

    def effective_weight(self) -> Tensor:
        """Return the weight to quantize. A LoRA layer adds its update here."""
        return self.weight

    def forward(self, input: Tensor, quantized: Any = None) -> Tensor:
        if (
            quantized is None
            and self.gemm.enabled
            and (group := self.gemm.run_group(input, [self]))
        ):
            return self.with_branches(group[0], input)
        return self.with_branches(self.product(input, self.bias, quantized), input)

    def with_branches(self, y: Tensor, input: Tensor) -> Tensor:
        """Add the layer's low-rank branches, on the unrounded input, to its product `y`."""
        for name in self.unmerged:
            if isinstance(factors := self._modules.get(name), Factors):
                y = factors.added_to(y, input)
        return y

    def product(self, input: Tensor, bias: Tensor | None, quantized: Any = None) -> Tensor:
        gemm = self.gemm
        if not gemm.enabled or input.numel() == 0:
            y = self.dense_product(input, bias)
            if gemm.learned is None:
                return y
            # DDP needs a gradient for every parameter, and ZeRO would step one that has none. So
            # these get zeros, which makes all strategies agree.
            unused = sum(gemm.parameter(name).sum() for name in gemm.learned._parameters)
            return y + 0 * unused
        if input.shape[-1] != self.in_features:  # a GEMM that pads would not notice
            raise RuntimeError(f"expected {self.in_features} features, not {input.shape[-1]}")
        x = gemm.input_to_round(input)
        if quantized is None:
            quantized = self.quantize_input(x)
        if not isinstance(quantized, Pair):
            return self.quantized_product(x, quantized, bias)
        y = self.quantized_product(quantized.x, quantized.quantized, None)
        return both_passes(y if quantized.gain is None else y / quantized.gain.to(y.dtype), bias)

    def dense_product(self, x: Tensor, bias: Tensor | None) -> Tensor:
        return F.linear(x, self.weight, bias)

    def quantized_product(self, x: Tensor, quantized: Any, bias: Tensor | None) -> Tensor:
        weight = self.gemm.weight_to_round(self.effective_weight())
        return self.gemm(x, quantized, weight, bias, self.spread)

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, gemm={type(self.gemm).__name__}"


def swap_linear(layer: Any, gemm: Gemm) -> None:
    """Make a linear run `gemm`. Changing its class in place keeps hooks, ties and references."""
    layer.__class__, layer.gemm = GemmLinear, gemm
    if "initial_parameters" in gemm.overridden and (values := starting_values(gemm, layer.weight)):
        layer.quantizer = gemm.learned = LearnedParameters(values)
    if gemm.learned is not None or "transform_input" in gemm.overridden:
        gemm.input_group = 0  # what it makes of an input is its own


def starting_values(gemm: Gemm, weight: Tensor) -> dict[str, Tensor]:
    """Return a Gemm's `initial_parameters`, having checked that ranks could split them."""
    method = f"{type(gemm).__name__}.initial_parameters"
    try:
        values = gemm.initial_parameters(as_bf16_values(weight))
    except RuntimeError as error:
        if not weight.is_meta:
            raise
        raise UserError(
            f"{method} is first called on the meta device, where it failed ({first_line(error)}): "
            "if weight.is_meta, return empty tensors of the right shapes"
        ) from error
    for name, value in values.items():
        if value.numel() > 1 and value.ndim != 2:
            raise UserError(
                f"{method} gives {name} the shape {list(value.shape)}, which does not say how "
                "ranks split it: use a scalar, [outputs, 1], [1, inputs] or [outputs, blocks]"
            )
    # A scalar gets an axis, since FSDP takes none without.
    shaped = {name: torch.atleast_1d(value.detach()).contiguous() for name, value in values.items()}
    return {name: t.to(weight.device, torch.float32, copy=True) for name, t in shaped.items()}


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
            return [layer.with_branches(y, x) for layer, y in zip(group, together, strict=True)]
    shared: dict[int, Any] = {}
    outputs = []
    for layer in layers:
        if isinstance(layer, GemmLinear) and layer.gemm.enabled and layer.gemm.input_group:
            if layer.gemm.input_group not in shared:
                shared[layer.gemm.input_group] = layer.quantize_input(x)
            outputs.append(layer(x, shared[layer.gemm.input_group]))
        else:
            outputs.append(layer(x))
    return outputs


def _are_one_group(layers: Sequence[Any]) -> bool:
    """Return whether the layers quantize alike, and have no hook that needs each to be called."""
    return bool(layers) and all(
        isinstance(layer, GemmLinear)
        and layer.gemm.enabled
        and layer.gemm.input_group == layers[0].gemm.input_group != 0
        and not (layer._forward_pre_hooks or layer._forward_hooks)
        and not (layer._backward_pre_hooks or layer._backward_hooks)
        for layer in layers
    )
