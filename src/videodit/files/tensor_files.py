"""Named tensors on disk. Always safetensors, with checksums: nothing is pickled.

The files are written here, since the library could not add checksums while it writes, and orders
its metadata at random.
"""

import io
import shutil
import zlib
from collections.abc import Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path
from tempfile import TemporaryFile
from typing import BinaryIO

import safetensors.torch
import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from videodit.core.errors import Damaged, RunError
from videodit.files.atomic import naming
from videodit.files.tensor_header import (
    Entry,
    Header,
    block_checksums,
    check_tensor_file,
    header_bytes,
)

DTYPES = {
    "F64": torch.float64, "F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16,
    "I64": torch.int64, "I32": torch.int32, "I16": torch.int16, "I8": torch.int8,
    "U64": torch.uint64, "U32": torch.uint32, "U16": torch.uint16, "U8": torch.uint8,
    "BOOL": torch.bool, "C64": torch.complex64,
    "F8_E4M3": torch.float8_e4m3fn, "F8_E5M2": torch.float8_e5m2,
}  # fmt: skip
_NAMES = {dtype: name for name, dtype in DTYPES.items()}


def save_tensors(path: Path, tensors: Iterable[tuple[str, Tensor]], **metadata: str) -> None:
    with naming(path), path.open("wb") as file:
        _write(file, dict(tensors), metadata)


def tensors_to_bytes(tensors: Mapping[str, Tensor]) -> bytes:
    _write(file := io.BytesIO(), tensors, {})
    return file.getvalue()


def tensors_from_bytes(raw: bytes, location: str) -> dict[str, Tensor]:
    """Undo `tensors_to_bytes`, or raise `Damaged` with the name of the file that they came from."""

    def read(start: int, stop: int) -> bytearray:
        return bytearray(raw[start:stop])

    Header.read(read, len(raw), location).check(read)
    try:
        return safetensors.torch.load(raw)
    except SafetensorError:
        raise Damaged.file(location) from None


def _write(file: BinaryIO, tensors: Mapping[str, Tensor], metadata: Mapping[str, str]) -> None:
    """Write the tensors while a thread makes their checksums, and then go back for the header."""
    entries, offset = {}, 0
    # Wider dtypes go first, which aligns them all.
    for name in sorted(tensors, key=lambda name: (-tensors[name].itemsize, name)):
        entries[name] = _entry(tensors[name], offset)
        offset += tensors[name].nbytes
    data = [bytes_of(tensors[name]) for name in entries]
    with ThreadPoolExecutor(1, "checksums") as thread:
        checksums = thread.submit(lambda: [block_checksums(each) for each in data])
        file.write(header_bytes(entries, metadata))
        file.writelines(data)
    for name, own in zip(entries, checksums.result(), strict=True):
        entries[name] = entries[name]._replace(checksums=own)
    file.seek(0)
    file.write(header_bytes(entries, metadata))


def stream_tensors(
    path: Path, tensors: Iterable[tuple[str, Tensor]], metadata: Mapping[str, str]
) -> None:
    """Write a safetensors file one tensor at a time, where `save_tensors` holds them all."""
    with naming(path), ExitStack() as stack:
        # The header comes first and is known last. Wider dtypes go first, which aligns them all.
        spools = {n: stack.enter_context(TemporaryFile(dir=path.parent)) for n in (8, 4, 2, 1)}
        entries = {}
        for name, tensor in tensors:
            spool, data = spools[tensor.itemsize], bytes_of(tensor)
            entries[name] = _entry(tensor, spool.tell())._replace(checksums=block_checksums(data))
            spool.write(data)
        for name, entry in entries.items():
            wider = sum(s.tell() for n, s in spools.items() if n > DTYPES[entry.dtype].itemsize)
            entries[name] = entry._replace(offset=wider + entry.offset)
        with path.open("wb") as file:
            file.write(header_bytes(entries, metadata))
            for spool in spools.values():
                spool.seek(0)
                shutil.copyfileobj(spool, file, 2**24)
                spool.close()


def _entry(tensor: Tensor, offset: int) -> Entry:
    if tensor.dtype not in _NAMES:
        raise TypeError(f"a tensor of {tensor.dtype} cannot be saved")
    return Entry(_NAMES[tensor.dtype], list(tensor.shape), offset, tensor.nbytes)


def bytes_of(tensor: Tensor) -> memoryview:
    if not tensor.numel():
        return memoryview(b"")
    flat = tensor.detach().cpu().contiguous().as_strided((tensor.numel(),), (1,))
    return flat.view(torch.uint8).numpy().data


def load_tensors(path: Path) -> Iterator[tuple[str, Tensor]]:
    """Yield a file's tensors, having checked any checksums that it has."""
    check_tensor_file(path)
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
