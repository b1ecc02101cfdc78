"""Decoding the 8-bit weights of other tools' files, and refusing every other quantized layout.

`weight_files` calls this. A scale is either applied or named in an error, and never dropped.
"""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from videodit.core.errors import UserError
from videodit.quant.int8 import LARGEST_GROUP, rotate_exact
from videodit.quant.nvfp4 import swizzled_shape, unswizzle

_SCALES = ("weight_scale", "scale_weight", "weight_scale_inv")
"""What a weight's multiplier is called. The last is the inverse of the one that encoded it."""
_NOT_OF_WEIGHTS = ("scale_input", "input_scale", "scaled_fp8", "comfy_quant")
_UNREAD = {
    "packed FP4 weights": ("weight_scale_2", "weight_global_scale"),
    "packed integer weights": ("qweight", "qzeros", "wscales", "weight_packed", "weight_g_idx"),
    "weights with a zero point": ("weight_zero_point",),
    "weights with smoothed inputs": ("pre_quant_scale",),
    "bitsandbytes' weights": ("SCB", "absmax", "quant_map"),
    "quanto's weights": ("_data", "_scale"),
    "torchao's weights": ("_weight_qdata", "_weight_scale"),
}
"""The layouts that are refused, each with the last parts of the tensor names that reveal it."""
_FP8_FORMATS = ("float8_e4m3fn", "float8_e5m2", "mxfp8")
_FIX = "use the bf16, fp16 or FP8 file"


def is_bookkeeping(name: str) -> bool:
    """Return whether a tensor only says how a layer is quantized."""
    return _leaf(name) in (*_SCALES, *_NOT_OF_WEIGHTS)


def is_scale(name: str) -> bool:
    return _leaf(name) in _SCALES


def check_readable(file: Path, tensors: Mapping[str, Tensor]) -> None:
    """Raise UserError if the names or dtypes show a layout that `decoded` does not know."""
    for layout, leaves in _UNREAD.items():
        if name := next((name for name in tensors if _leaf(name) in leaves), None):
            raise UserError(f"{file} holds {layout}, such as {name}: {_FIX}")
    for name, tensor in tensors.items():
        layer, leaf = name.rpartition(".")[0], _leaf(name)
        if is_scale(name) and f"{layer}.weight" not in tensors:
            raise UserError(f"{file} holds {name} without its weight: download it again")
        is_integer = not tensor.is_floating_point() and tensor.dtype != torch.int8
        if leaf == "weight" and is_integer:
            raise UserError(f"{file} holds {name} as {tensor.dtype}, in no known format: {_FIX}")
        is_unknown_scale = "scale" in leaf.split("_") and "table" not in leaf
        if is_unknown_scale and not is_bookkeeping(name):
            weight = tensors.get(f"{layer}.weight", tensors.get(layer))
            if weight is not None and weight.itemsize == 1:
                raise UserError(f"{file} holds {name}, a scale of no known kind: {_FIX}")


def listed_layers(file: Path, metadata: Mapping[str, str]) -> dict[str, Any]:
    """Return how each layer is quantized, from the list that ComfyUI keeps in a file's header."""
    try:
        return dict(json.loads(metadata.get("_quantization_metadata", '{"layers": {}}'))["layers"])
    except (LookupError, TypeError, ValueError):
        raise UserError(f"{file} has damaged settings: download it again") from None


def decoded(
    file: Path, name: str, tensors: Mapping[str, Tensor], listed: Mapping[str, Any]
) -> Tensor:
    """Return the values of one of `tensors`: itself, or else in fp32 with its scale applied."""
    tensor, layer = tensors[name], name.removesuffix(".weight")
    scales = [tensors[key] for leaf in _SCALES if (key := f"{layer}.{leaf}") in tensors]
    if not scales and tensor.dtype != torch.int8:
        return tensor.float() if tensor.is_floating_point() and tensor.itemsize == 1 else tensor
    try:  # ComfyUI is told of a layer by a tensor of its own, or by the header
        if (own := tensors.get(f"{layer}.comfy_quant")) is not None:
            details = json.loads(own.numpy().tobytes())
        else:
            details = listed.get(
                layer, listed.get(layer.removeprefix("model.diffusion_model."), {})
            )
        details = dict(details.get("params", {}) | details)
    except (TypeError, ValueError, AttributeError):
        raise UserError(f"{file} has damaged settings for {layer}: download it again") from None
    form, group = details.get("format"), 1
    if details.get("convrot"):
        group = details.get("convrot_groupsize", LARGEST_GROUP)
    if tensor.dtype == torch.int8:
        # An unlabelled one may be rotated, or hold two values in a byte, and nothing would show it.
        is_known = form == "int8_tensorwise" and scales and group in [4**n for n in range(7)]
        if not is_known or tensor[0].numel() % group:
            raise UserError(
                f"{file} holds {layer} in an integer format other than ComfyUI's int8_tensorwise: "
                f"{_FIX}"
            )
    elif form not in (None, *_FP8_FORMATS) or group != 1:
        raise UserError(f"{file} holds {layer} as {json.dumps(details)}, which is not read: {_FIX}")

    scale = scales[0]
    if scale.dtype in (torch.uint8, torch.float8_e8m0fnu):
        # MXFP8 has one E8M0 scale for each 32 values of a row.
        exponents = scale.view(torch.uint8)
        rows, blocks = len(tensor), -(-tensor[0].numel() // 32)
        if form == "mxfp8" and exponents.shape == swizzled_shape(rows, blocks):
            exponents = unswizzle(exponents)[:rows, :blocks]
        scale = torch.exp2(exponents.float() - 127)
    spread = _over_the_weight(scale.float(), tensor) if len(scales) == 1 else None
    if spread is None or (group > 1 and spread.shape[1] > 1):
        raise UserError(
            f"{file} holds {layer} of shape {list(tensor.shape)} with scales of shape "
            f"{list(scales[0].shape)}, in no known layout: {_FIX}"
        )
    return (rotate_exact(tensor.reshape(len(tensor), -1), group) * spread).view(tensor.shape)


def _over_the_weight(scale: Tensor, weight: Tensor) -> Tensor | None:
    """Return scales that broadcast over the weight as a matrix, or None if they fit in no way.

    There may be one in all, one for each row, or a grid of them over blocks whose sides are powers
    of two. Tools differ in the axes of length 1 that they put between the grid's two.
    """
    if scale.ndim > 2:
        scale = scale.reshape(len(scale), *(n for n in scale.shape[1:] if n > 1))
    if scale.ndim > 2 or (scale.ndim == 1 and len(scale) not in (1, len(weight))):
        return None
    scale = scale if scale.ndim == 2 else scale.reshape(-1, 1)
    for axis, length in enumerate((len(weight), weight[0].numel())):
        if (count := scale.shape[axis]) > 1:
            side = next((2**n for n in range(12) if -(-length // 2**n) == count), None)
            if side is None:
                return None
            scale = scale.repeat_interleave(side, dim=axis).narrow(axis, 0, length)
    return scale


def _leaf(name: str) -> str:
    return name.rpartition(".")[2]
