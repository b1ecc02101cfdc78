"""A model's packed weights: making them, reading them from a file, and layers that hold them."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import fields
from functools import cache, partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from videodit.core.chunks import Lazy
from videodit.core.errors import RunError, UserError
from videodit.quant.fp8_gemm import FP8Tensor
from videodit.quant.int8 import Int8Tensor
from videodit.quant.linear import Gemm, GemmLinear, Spread
from videodit.quant.nvfp4 import E4M3_MAX, UNIT_AMAX, NVFP4Tensor, quantize_nvfp4, reference_amax
from videodit.quant.nvfp4_qat import NVFP4Gemm
from videodit.quant.storage import Layout, PackedWeight, Storage, Weight, values_of

OWN_STATE = "videodit."
"""What precedes the names of a user's Gemms' state, in a file that has no other beside it."""
_SCALES = ("weight_scale", "weight_scale_2", "input_scale", "comfy_quant")
_TOLERANCE = 0.01
"""The relative error allowed between two ways to one product. Rounding to bf16 makes 0.002."""


def packed_for(gemm: Gemm, weight: Weight) -> PackedWeight:
    """Return a layer's weight in its Gemm's format. One that is in it already stays as it is."""
    if gemm.storage and isinstance(weight, gemm.storage.packed_type):
        return weight
    return gemm.pack(gemm.weight_to_round(values_of(weight)))


@torch.no_grad()
def checked_packing(layer: str, gemm: Gemm, weight: Weight) -> PackedWeight:
    """Do as `packed_for` does, and raise unless the result is what the forward pass uses."""
    assert gemm.storage is not None
    packed, name = packed_for(gemm, weight), type(gemm).__name__
    if packed is weight:
        return packed
    values = gemm.weight_to_round(values_of(weight))
    if not gemm.overridden:
        # Only NVFP4's kernels equal its definition to the last bit.
        if isinstance(gemm, NVFP4Gemm) and not gemm.rounded_weight(values).equal(
            packed.dequantize()
        ):
            raise RunError(f"the kernel rounds {layer} otherwise than the export: report a bug")
        return packed
    if not isinstance(packed, kind := gemm.storage.packed_type):
        raise UserError(f"{name}.pack returns a {type(packed).__name__}: return a {kind.__name__}")
    x = torch.randn(1, 32, values.shape[1], generator=torch.Generator().manual_seed(0))
    quantized = gemm.quantize_input(x, Spread())
    trained = gemm(x, quantized, values, None, Spread()).float()
    served = (
        gemm.run_packed(x, quantized, packed, None)
        if packed.dequantize().shape == values.shape
        else None
    )
    if served is None or not (served - trained).norm() <= _TOLERANCE * trained.norm():
        raise UserError(
            f"{name}.pack does not give the weight that its forward pass uses in {layer}: make "
            "both round alike, and do any scaling in transform_weight and transform_input"
        )
    return packed


@torch.no_grad()
def rescales_inputs(gemm: Gemm, inputs: int) -> bool:
    """Return whether a Gemm does more to its inputs than round and clip them."""
    x = torch.full([1, 1, inputs], 6 / 64)  # small, and exact under any NVFP4 scale
    return not torch.allclose(gemm.rounded_input(gemm.input_to_round(x)), x, rtol=_TOLERANCE)


def with_fused_scales(
    weights: Lazy[Weight], groups: Iterable[Sequence[str]], gemms: Mapping[str, Gemm]
) -> Lazy[Weight]:
    """Return the weights, with the NVFP4 layers of each group packed under one global scale.

    An engine joins q, k and v into one matrix, which can have only one. vLLM takes the largest and
    rescales nothing, so layers with scales of their own would come out too large. A group that is
    packed so already keeps its codes. One weight is held at a time.
    """

    def to_round(layer: str) -> Weight:
        weight, gemm = weights[f"{layer}.weight"](), gemms[layer]
        if not isinstance(weight, Tensor):
            return weight
        if "pack" in gemm.overridden:  # it takes no amax, so its result is rounded again
            return checked_packing(layer, gemm, weight)
        return gemm.weight_to_round(weight)

    @cache
    def shared_amax(group: tuple[str, ...]) -> Tensor | None:
        maxima, scales = [], set[float | None]()
        for weight in map(to_round, group):
            maxima.append(reference_amax(values_of(weight)[None]))
            scales.add(float(weight.global_scale) if isinstance(weight, NVFP4Tensor) else None)
        return None if len(scales) == 1 and None not in scales else torch.stack(maxima).amax(dim=0)

    global_scales: dict[tuple[str, ...], Tensor] = {}

    @torch.no_grad()
    def read(layer: str, group: tuple[str, ...]) -> Weight:
        weight, gemm = to_round(layer), gemms[layer]
        if (amax := shared_amax(group)) is None:
            return weight
        if isinstance(weight, Tensor) and isinstance(gemm, NVFP4Gemm):
            packed = gemm.pack_under(weight, amax)
        else:
            packed = quantize_nvfp4(values_of(weight), amax)
        if global_scales.setdefault(group, packed.global_scale) != packed.global_scale:
            raise UserError(
                f"{', '.join(group)} need one global scale: make {type(gemm).__name__}."
                "round_weight take it from `amax` alone"
            )
        return packed

    fused = {f"{n}.weight": partial(read, n, tuple(group)) for group in groups for n in group}
    return {**weights, **fused}


def read_weights(stored: Lazy[Tensor], layout: Layout, own: Storage | None = None) -> Lazy[Weight]:
    """Return a file's parameters by name, with each quantized weight `as_loaded`.

    The tensors show which shipped format a weight has. `own` is the storage of the model's
    precision, which a format of a user's needs.
    """

    def read(name: str) -> Weight:
        if f"{name}_scale" not in stored:
            return stored[name]()
        endings = (end for end in ("", "_scale", "_scale_2") if name + end in stored)
        tensors = {f"weight{end}": stored[name + end]() for end in endings}
        kind: type[PackedWeight] = NVFP4Tensor if "weight_scale_2" in tensors else FP8Tensor
        kind = Int8Tensor if tensors["weight"].dtype == torch.int8 else kind
        return kind.from_tensors(tensors, layout).as_loaded()

    def read_own(layer: str) -> Weight:
        if own is None or own.formats != Storage.formats:
            raise UserError(f"{layer} is packed in its run's own format: keep that precision")
        names = (name for name in stored if name.startswith(f"{layer}.weight."))
        tensors = {name.removeprefix(f"{layer}."): stored[name]() for name in names}
        return own.packed_type.from_tensors(tensors, layout)

    weights: dict[str, Callable[[], Weight]] = {}
    for name in stored:
        layer, is_own, _ = name.partition(".weight.")
        if is_own:
            weights[f"{layer}.weight"] = partial(read_own, layer)
        elif not (name.endswith(_SCALES) or name.startswith(OWN_STATE)):
            weights[name] = partial(read, name)
    return weights


def read_input_amax(stored: Lazy[Tensor]) -> dict[str, Tensor]:
    """Return each layer's input amax. It is a bf16 value, so rounding recovers it exactly."""
    amax = {}
    for layer in (n.removesuffix(".input_scale") for n in stored if n.endswith(".input_scale")):
        largest = UNIT_AMAX if f"{layer}.weight_scale_2" in stored else E4M3_MAX
        amax[layer] = (stored[f"{layer}.input_scale"]() * largest).bfloat16().float()
    return amax


class LazyPacked(NamedTuple):
    """A weight that is stored packed already, and is read only when it is needed."""

    name: str
    read: Callable[[], Weight]


class PackedLayer(nn.Linear):
    """A linear whose weight is a few packed tensors. They are buffers that no checkpoint holds."""

    def hold(self, parts: Iterable[Tensor | None]) -> None:
        for number, part in enumerate(parts):
            self.register_buffer(f"part_{number}", part, persistent=False)

    @property
    def parts(self) -> list[Any]:
        return list(self._buffers.values())


class PackedLinear(PackedLayer, GemmLinear):
    """A layer with fixed codes. Its parts are the fields of its Gemm's `PackedWeight`.

    Its bias, a `branch` and a `lora` can train, and gradients pass straight through its rounding.
    """

    def dense_product(self, x: Tensor, bias: Tensor | None) -> Tensor:
        assert self.gemm.enabled, "a packed layer has no dense forward"
        return x.new_empty(*x.shape[:-1], self.out_features)  # so `x` is empty

    def effective_weight(self) -> Any:
        assert self.gemm.storage is not None
        return self.gemm.storage.packed_type(*self.parts)

    def quantized_product(self, x: Tensor, quantized: Any, bias: Tensor | None) -> Tensor:
        weight = self.effective_weight()
        with torch.no_grad():
            y = self.gemm.run_packed(x, quantized, weight, bias)
        if not torch.is_grad_enabled():
            return y
        return _DecodingBackward.apply(y, x, bias, type(weight), *self.parts)


class _DecodingBackward(torch.autograd.Function):
    """Gives a packed product a linear's gradients. No dense weight is saved for them."""

    @staticmethod
    def forward(ctx: Any, y: Tensor, x: Tensor, bias: Any, kind: Any, *parts: Tensor) -> Tensor:
        ctx.kind = kind
        ctx.save_for_backward(*parts)
        return y.clone() if torch.compiler.is_compiling() else y.detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        parts, (_, needs_x_grad, needs_bias_grad) = ctx.saved_tensors, ctx.needs_input_grad[:3]
        x_grad = grad @ ctx.kind(*parts).dequantize().to(grad.dtype) if needs_x_grad else None
        bias_grad = grad.reshape(-1, grad.shape[-1]).sum(dim=0) if needs_bias_grad else None
        return None, x_grad, bias_grad, None, *[None] * len(parts)


def runs_packed(gemm: Gemm, has_codes: bool) -> bool:
    """Return whether a served layer holds its weight packed, given whether that comes packed.

    A user's Gemm is not packed on loading, so that it runs the very code that it trained with.
    """
    if gemm.storage is None or gemm.storage.packed_type is FP8Tensor:
        return False
    return has_codes or not gemm.overridden


def swap_for_packed(layer: Any) -> None:
    """Make a layer on the meta device a `PackedLinear`, which runs once it holds parts."""
    layer.__class__ = PackedLinear
    del layer.weight
    layer.hold([None] * len(fields(layer.gemm.storage.packed_type)))
