"""How a quantized layer's weight is stored, for diffusers (ModelOpt's layout) and for ComfyUI.

`export.packed` encodes with this, and `inference.saved` decodes. The two layouts have the same
keys, dtypes and often shapes, so a reader cannot tell them apart.
"""

from collections.abc import Iterator
from functools import partial
from typing import Literal

import torch
from torch import Tensor

from videodit.core.chunks import Lazy
from videodit.core.errors import UserError
from videodit.quant.int8 import Int8Tensor
from videodit.quant.nvfp4 import (
    BLOCK,
    E4M3_MAX,
    UNIT_AMAX,
    NVFP4Tensor,
    encode_scale,
    swizzle,
    unswizzle,
)
from videodit.quant.products import Scaled

Layout = Literal["modelopt", "comfyui"]
PackedWeight = NVFP4Tensor | Int8Tensor
Weight = Tensor | PackedWeight
_E4M3 = torch.float8_e4m3fn
_SCALES = ("weight_scale", "weight_scale_2", "input_scale", "comfy_quant")


def nvfp4_tensors(
    layer: str, weight: NVFP4Tensor, input_amax: Tensor | None, layout: Layout
) -> Iterator[tuple[str, Tensor]]:
    """Yield the tensors that store an NVFP4 layer's weight, and any static input scale."""
    codes, scales = weight.codes, weight.scales
    if layout == "comfyui":
        if len(codes) % BLOCK:
            raise UserError(
                f"{layer} has {len(codes)} outputs, which ComfyUI would pad: exclude it"
            )
        codes, scales = _swap_nibbles(codes), swizzle(scales.view(torch.uint8)).view(_E4M3)
    yield f"{layer}.weight", codes
    yield f"{layer}.weight_scale", scales
    yield f"{layer}.weight_scale_2", weight.global_scale
    if input_amax is not None:
        yield f"{layer}.input_scale", encode_scale(input_amax.float().reshape(())).reciprocal()


def fp8_tensors(
    layer: str, weight: Scaled, input_amax: Tensor | None, layout: Layout
) -> Iterator[tuple[str, Tensor]]:
    """Yield the tensors that store an FP8 layer.

    With a static input scale its weight has one scale too, and otherwise one for each row.
    """
    if layout == "comfyui" and len(weight.scale) > 1:
        raise UserError("ComfyUI has one FP8 scale for a weight: add precision.scaling=tensor")
    yield f"{layer}.weight", weight.values
    if input_amax is None:
        yield f"{layer}.weight_scale", weight.scale[:, 0].expand(len(weight.values))
    else:
        yield f"{layer}.weight_scale", weight.scale.reshape(())
        yield f"{layer}.input_scale", input_amax.float().reshape(()) / E4M3_MAX


def int8_tensors(layer: str, weight: Int8Tensor) -> Iterator[tuple[str, Tensor]]:
    """Yield the two tensors that store a rotated INT8 layer's weight, which only ComfyUI reads."""
    yield f"{layer}.weight", weight.codes
    yield f"{layer}.weight_scale", weight.scale


def read_weights(stored: Lazy[Tensor], layout: Layout) -> Lazy[Weight]:
    """Return the stored parameters by name, with NVFP4 and INT8 weights still packed.

    An FP8 weight is decoded, since quantizing that again gives the same codes.
    """

    def read(name: str) -> Weight:
        tensor = stored[name]()
        if f"{name}_scale" not in stored:
            return tensor
        scales = stored[f"{name}_scale"]()
        if tensor.dtype == torch.int8:
            return Int8Tensor(tensor, scales)
        if f"{name}_scale_2" not in stored:
            return tensor.float() * scales.view(-1, 1)
        if layout == "comfyui":
            rows, blocks = len(tensor), 2 * tensor.shape[1] // BLOCK
            scales = unswizzle(scales.view(torch.uint8))[:rows, :blocks].contiguous().view(_E4M3)
            tensor = _swap_nibbles(tensor)
        return NVFP4Tensor(tensor, scales, stored[f"{name}_scale_2"]())

    return {name: partial(read, name) for name in stored if not name.endswith(_SCALES)}


def read_input_amax(stored: Lazy[Tensor]) -> dict[str, Tensor]:
    """Return each layer's input amax. It is a bf16 value, so rounding recovers it exactly."""
    amax = {}
    for layer in (n.removesuffix(".input_scale") for n in stored if n.endswith(".input_scale")):
        largest = UNIT_AMAX if f"{layer}.weight_scale_2" in stored else E4M3_MAX
        amax[layer] = (stored[f"{layer}.input_scale"]() * largest).bfloat16().float()
    return amax


def values_of(weight: Weight) -> Tensor:
    """Return a weight as an ordinary tensor, decoding it if it is packed."""
    return weight if isinstance(weight, Tensor) else weight.dequantize()


def _swap_nibbles(codes: Tensor) -> Tensor:
    return (codes << 4) | (codes >> 4)
