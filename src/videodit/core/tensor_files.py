"""Named tensors on disk. Always safetensors: nothing is pickled."""

import zlib
from collections.abc import Iterable, Iterator
from pathlib import Path

from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from videodit.core.errors import RunError


def save_tensors(path: Path, tensors: Iterable[tuple[str, Tensor]], **metadata: str) -> None:
    # safetensors makes its file private to the owner; give it the mode of any other new file.
    path.touch()
    mode = path.stat().st_mode
    try:
        contiguous = {name: tensor.contiguous() for name, tensor in tensors}
        save_file(contiguous, path, metadata={"format": "pt"} | metadata)
    except SafetensorError as error:
        raise OSError(f"could not write {path}: {error}") from error
    path.chmod(mode)


def load_tensors(path: Path) -> Iterator[tuple[str, Tensor]]:
    with safe_open(path, "pt") as file:
        names = file.keys()
        yield from ((name, file.get_tensor(name)) for name in names)


def is_whole(path: Path) -> bool:
    """Whether the file is there, with every byte that its header promises."""
    try:
        with safe_open(path, "pt"):
            return True
    except (OSError, SafetensorError):
        return False


def checksum(tensor: Tensor) -> tuple[tuple[int, ...], int]:
    """Of its shape and values, whatever its dtype. Adding 0 turns -0 into 0."""
    values = (tensor.detach().cpu().float() + 0.0).contiguous().view(-1)
    return tuple(tensor.shape), zlib.crc32(values.numpy().data)


def check_finite(tensors: Iterable[tuple[str, Tensor]], step: int) -> None:
    """A finite gradient can still make an update overflow."""
    for name, tensor in tensors:
        if not tensor.isfinite().all():
            raise RunError(
                f"{name} is not finite at step {step}, so nothing was saved: try a lower optim.lr"
            )
