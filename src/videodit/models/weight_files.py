"""Reading other people's weights, from safetensors or from torch's own format."""

import pickle
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from videodit.core.errors import UserError, first_line
from videodit.files.inventory import check_contents
from videodit.lora.files import NEEDED_BRANCH
from videodit.models.quantized_files import check_readable, decoded, is_bookkeeping, listed_layers

_TORCH_SUFFIXES = (".pth", ".pt")


def read_shapes(
    files: Sequence[Path], wanted: Callable[[str], bool] = bool
) -> dict[str, tuple[int, ...]]:
    """Return the shape of each wanted tensor, without reading its values."""
    tensors = {n: t for file in files for n, t in _mapped(file).items() if wanted(n)}
    check_readable(files[0], tensors)
    return {name: tuple(t.shape) for name, t in tensors.items() if not is_bookkeeping(name)}


def read_weights(
    files: Sequence[Path], wanted: Callable[[str], bool] = bool
) -> Iterator[tuple[str, Tensor]]:
    """Yield the wanted tensors, memory-mapped so that each is read on use. 8 bits are decoded."""
    by_file = {file: _mapped(file) for file in files}
    # A weight's scale may be in the next shard.
    tensors = {n: t for own in by_file.values() for n, t in own.items() if wanted(n)}
    check_readable(files[0], tensors)
    for file, own in by_file.items():
        check_contents(file)
        if NEEDED_BRANCH in (metadata := read_metadata(file)):
            raise UserError(
                f"{file} is wrong without its low-rank branch: give its export as the model itself "
                "or as init_from, or merge the two with `videodit export EXPORT OUT`"
            )
        listed = listed_layers(file, metadata)
        for name in own:
            if name in tensors and not is_bookkeeping(name):
                yield name, decoded(file, name, tensors, listed)


def read_metadata(file: Path) -> dict[str, str]:
    """Return the texts in a file's header. torch's own format has none."""
    if file.suffix in _TORCH_SUFFIXES:
        return {}
    with _opened(file) as opened:
        return dict(opened.metadata() or {})


def _mapped(file: Path) -> dict[str, Tensor]:
    if file.suffix not in _TORCH_SUFFIXES:
        with _opened(file) as opened:
            names = opened.keys()
            return {name: opened.get_tensor(name) for name in names}
    try:
        tensors = torch.load(file, map_location="cpu", weights_only=True, mmap=True)
    except pickle.UnpicklingError:
        tensors = None
    except RuntimeError as error:
        raise _not_whole(file, error) from None
    if not isinstance(tensors, dict) or not all(isinstance(t, Tensor) for t in tensors.values()):
        raise UserError(f"{file} holds more than tensors, so it is not loaded: use safetensors")
    return tensors


@contextmanager
def _opened(file: Path) -> Iterator[Any]:
    if file.suffix == ".gguf":
        raise UserError(f"{file} is GGUF, which is not read: use the bf16, fp16 or FP8 file")
    try:
        with safe_open(file, "pt") as opened:
            yield opened
    except (SafetensorError, RuntimeError) as error:
        raise _not_whole(file, error) from None


def _not_whole(file: Path, error: Exception) -> UserError:
    reason = first_line(error)
    return UserError(f"{file} is not a whole file of weights ({reason}): download it again")
