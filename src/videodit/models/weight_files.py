"""Reading other people's weights: safetensors, ComfyUI's FP8 and INT8, and torch's own format."""

import json
import pickle
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from videodit.core.errors import UserError, first_line
from videodit.core.inventory import check_contents
from videodit.quant.rotated_int8 import LARGEST_GROUP, rotate_exact

_SCALES = ("scale_weight", "weight_scale")
_BOOKKEEPING = (*_SCALES, "scale_input", "input_scale", "scaled_fp8", "comfy_quant")


def read_shapes(
    files: Sequence[Path], wanted: Callable[[str], bool] = bool
) -> dict[str, tuple[int, ...]]:
    """Return the shape of each wanted tensor, without reading its values."""
    shapes = {n: tuple(t.shape) for file in files for n, t in _mapped(file).items() if wanted(n)}
    if any(name.endswith(".weight_scale_2") for name in shapes):
        raise UserError(f"{files[0]} holds packed FP4 weights: use the bf16, fp16 or FP8 file")
    return {name: shape for name, shape in shapes.items() if not _is_bookkeeping(name)}


def read_weights(
    files: Sequence[Path], wanted: Callable[[str], bool] = bool
) -> Iterator[tuple[str, Tensor]]:
    """Yield the wanted tensors, memory-mapped so that each is read on use. 8 bits are decoded."""
    for file in files:
        tensors = _mapped(file)
        check_contents(file)
        for name, tensor in tensors.items():
            if _is_bookkeeping(name) or not wanted(name):
                continue
            if tensor.is_floating_point() and tensor.itemsize == 1:
                layer = name.removesuffix("weight")
                scales = [tensors[layer + scale] for scale in _SCALES if layer + scale in tensors]
                tensor = tensor.float() * scales[0].view(-1, 1) if scales else tensor.float()
            elif tensor.dtype == torch.int8:
                tensor = _decode_int8(file, tensors, name.removesuffix(".weight"))
            yield name, tensor


def _decode_int8(file: Path, tensors: dict[str, Tensor], layer: str) -> Tensor:
    """Decode a layer of a ComfyUI file. A tensor or the header says how it is rotated."""
    try:
        if (own := tensors.get(f"{layer}.comfy_quant")) is not None:
            details = json.loads(own.numpy().tobytes())
        else:
            with safe_open(file, "pt") as opened:
                listed = json.loads(opened.metadata()["_quantization_metadata"])["layers"]
            details = listed.get(layer) or listed[layer.removeprefix("model.diffusion_model.")]
        details = details.get("params", {}) | details
        group = details.get("convrot_groupsize", LARGEST_GROUP) if details.get("convrot") else 1
        codes, scale = tensors[f"{layer}.weight"], tensors[f"{layer}.weight_scale"]
        if details["format"] == "int8_tensorwise" and codes.shape[1] % group == 0:
            return rotate_exact(codes, group) * scale.float().view(-1, 1)
    except (LookupError, TypeError, ValueError, AttributeError, RuntimeError, SafetensorError):
        pass
    raise UserError(
        f"{file} holds {layer} in an integer format other than ComfyUI's int8_tensorwise: use the "
        "bf16, fp16 or FP8 file"
    )


def _is_bookkeeping(name: str) -> bool:
    return name.rpartition(".")[2] in _BOOKKEEPING


def _mapped(file: Path) -> dict[str, Tensor]:
    if file.suffix == ".gguf":
        raise UserError(f"{file} is GGUF, which is not read: use the bf16, fp16 or FP8 file")
    try:
        if file.suffix not in (".pth", ".pt"):
            with safe_open(file, "pt") as opened:
                names = opened.keys()
                return {name: opened.get_tensor(name) for name in names}
        tensors = torch.load(file, map_location="cpu", weights_only=True, mmap=True)
    except pickle.UnpicklingError:
        tensors = None
    except (SafetensorError, RuntimeError) as error:
        reason = first_line(error)
        raise UserError(
            f"{file} is not a whole file of weights ({reason}): download it again"
        ) from None
    if not isinstance(tensors, dict) or not all(isinstance(t, Tensor) for t in tensors.values()):
        raise UserError(f"{file} holds more than tensors, so it is not loaded: use safetensors")
    return tensors
