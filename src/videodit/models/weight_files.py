"""Other people's weights: safetensors, ComfyUI's scaled FP8 ones, and torch's own format."""

import pickle
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from videodit.core.errors import UserError, first_line

_SCALES = ("scale_weight", "weight_scale")
_BOOKKEEPING = (*_SCALES, "scale_input", "input_scale", "scaled_fp8", "comfy_quant")


def read_shapes(
    files: Sequence[Path], wanted: Callable[[str], bool] = bool
) -> dict[str, tuple[int, ...]]:
    shapes = {n: tuple(t.shape) for file in files for n, t in _mapped(file).items() if wanted(n)}
    if any(name.endswith(".weight_scale_2") for name in shapes):
        raise UserError(f"{files[0]} holds packed FP4 weights: use the bf16, fp16 or FP8 file")
    return {name: shape for name, shape in shapes.items() if not _is_bookkeeping(name)}


def read_weights(
    files: Sequence[Path], wanted: Callable[[str], bool] = bool
) -> Iterator[tuple[str, Tensor]]:
    """Mapped from disk, so each is read only where it is used. FP8 ones come decoded."""
    for file in files:
        tensors = _mapped(file)
        for name, tensor in tensors.items():
            if _is_bookkeeping(name) or not wanted(name):
                continue
            if tensor.is_floating_point() and tensor.itemsize == 1:
                layer = name.removesuffix("weight")
                scales = [tensors[layer + scale] for scale in _SCALES if layer + scale in tensors]
                tensor = tensor.float() * scales[0].view(-1, 1) if scales else tensor.float()
            yield name, tensor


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
            f"{file} is no whole file of weights ({reason}): download it again"
        ) from None
    if not isinstance(tensors, dict) or not all(isinstance(t, Tensor) for t in tensors.values()):
        raise UserError(f"{file} holds more than tensors, so it is not loaded: use safetensors")
    return tensors
