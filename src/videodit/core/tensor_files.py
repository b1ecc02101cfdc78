"""Named tensors on disk. Always safetensors: nothing is pickled."""

import json
import shutil
import zlib
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack
from pathlib import Path
from tempfile import TemporaryFile

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from videodit.core.errors import RunError

DTYPES = {
    "F64": torch.float64, "F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16,
    "I64": torch.int64, "I32": torch.int32, "I8": torch.int8, "U8": torch.uint8, "BOOL": torch.bool,
    "F8_E4M3": torch.float8_e4m3fn,
}  # fmt: skip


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


def stream_tensors(
    path: Path, tensors: Iterable[tuple[str, Tensor]], metadata: Mapping[str, str]
) -> None:
    """Write a safetensors file one tensor at a time. The library needs all of them at once."""
    with ExitStack() as stack:
        # The header comes first and is known last. Wider dtypes go first, which aligns them all.
        spools = {n: stack.enter_context(TemporaryFile(dir=path.parent)) for n in (8, 4, 2, 1)}
        placed = []
        for name, tensor in tensors:
            spool = spools[tensor.itemsize]
            placed.append((name, tensor.dtype, list(tensor.shape), spool.tell(), tensor.nbytes))
            spool.write(tensor.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy().data)
        header: dict[str, object] = {"__metadata__": {"format": "pt", **metadata}}
        names = {dtype: name for name, dtype in DTYPES.items()}
        for name, dtype, shape, start, size in placed:
            start += sum(spool.tell() for n, spool in spools.items() if n > dtype.itemsize)
            header[name] = {
                "dtype": names[dtype],
                "shape": shape,
                "data_offsets": [start, start + size],
            }
        text = json.dumps(header, separators=(",", ":")).encode()
        text += b" " * (-len(text) % 8)
        with path.open("wb") as file:
            file.write(len(text).to_bytes(8, "little") + text)
            for spool in spools.values():
                spool.seek(0)
                shutil.copyfileobj(spool, file, 2**24)
                spool.close()


def load_tensors(path: Path) -> Iterator[tuple[str, Tensor]]:
    with safe_open(path, "pt") as file:
        names = file.keys()
        yield from ((name, file.get_tensor(name)) for name in names)


def is_whole(path: Path) -> bool:
    """Return whether the file is there, with every byte that its header promises."""
    try:
        with safe_open(path, "pt"):
            return True
    except (OSError, SafetensorError):
        return False


def checksum(tensor: Tensor) -> tuple[tuple[int, ...], int]:
    """Return a tensor's shape and a CRC of its values, whatever its dtype."""
    values = (tensor.detach().cpu().float() + 0.0).contiguous().view(-1)  # adding 0 turns -0 into 0
    return tuple(tensor.shape), zlib.crc32(values.numpy().data)


def check_finite(tensors: Iterable[tuple[str, Tensor]], step: int) -> None:
    """Raise RunError if a tensor is not finite. Even a finite gradient can overflow an update."""
    for name, tensor in tensors:
        if not tensor.isfinite().all():
            raise RunError(
                f"{name} is not finite at step {step}, so nothing was saved: try a lower optim.lr"
            )
