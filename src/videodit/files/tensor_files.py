"""Named tensors on disk. Always safetensors, with checksums: nothing is pickled.

The files are written here, since the library could not add checksums while it writes, and orders
its metadata at random. It only maps whole files into memory.

Chunks are read by byte range, so that a rank fetches only its own. A whole tensor is stored under
its name. A part is stored as a matrix, and the file's metadata says where it belongs: `pieces` maps
its key to the whole's name and shape, and its first row and column.
"""

import io
import json
import shutil
import zlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from tempfile import TemporaryFile
from typing import BinaryIO

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from videodit.core.chunks import Chunk, LazyChunk, Region
from videodit.core.errors import Damaged, RunError
from videodit.files.atomic import naming
from videodit.files.store import Store
from videodit.files.tensor_header import (
    Header,
    Read,
    TensorEntry,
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


def tensors_from_bytes(raw: bytes | memoryview, location: str) -> dict[str, Tensor]:
    """Return the tensors of a whole file, or raise `Damaged` with its `location`.

    They are views of `raw` if that is writable, and otherwise of a copy.
    """
    buffer = memoryview(bytearray(raw) if memoryview(raw).readonly else raw)

    def read(start: int, stop: int) -> memoryview:
        return buffer[start:stop]

    header = Header.read(read, len(buffer), location)
    try:
        return {
            name: tensor_of(header.data(read, name, 0, entry.size), entry.dtype, entry.shape)
            for name, entry in header.entries.items()
        }
    except Damaged:
        raise
    except (ValueError, KeyError, TypeError, RuntimeError):  # a dtype or a shape that does not fit
        raise Damaged.file(location) from None


def tensor_of(data: memoryview, dtype: str, shape: Sequence[int]) -> Tensor:
    """Return writable bytes as a tensor, without a copy. `dtype` is its name in safetensors."""
    if not data:  # which `frombuffer` refuses
        return torch.empty(0, dtype=DTYPES[dtype]).view(shape)
    return torch.frombuffer(data, dtype=DTYPES[dtype]).view(shape)


def _write(file: BinaryIO, tensors: Mapping[str, Tensor], metadata: Mapping[str, str]) -> None:
    """Write the tensors while a thread makes their checksums, and then go back for the header."""
    entries, offset = {}, 0
    # Wider dtypes go first, which aligns them all.
    for name in sorted(tensors, key=lambda name: (-tensors[name].itemsize, name)):
        entries[name] = _entry(tensors[name], offset)
        offset += tensors[name].nbytes
    data = [_bytes_of(tensors[name]) for name in entries]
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
            spool, data = spools[tensor.itemsize], _bytes_of(tensor)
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


def _entry(tensor: Tensor, offset: int) -> TensorEntry:
    if tensor.dtype not in _NAMES:
        raise TypeError(f"a tensor of {tensor.dtype} cannot be saved")
    return TensorEntry(_NAMES[tensor.dtype], list(tensor.shape), offset, tensor.nbytes)


def _bytes_of(tensor: Tensor) -> memoryview:
    if not tensor.numel():
        return memoryview(b"")
    flat = tensor.detach().cpu().contiguous().as_strided((tensor.numel(),), (1,))
    return flat.view(torch.uint8).numpy().data


def load_tensors(path: Path) -> Iterator[tuple[str, Tensor]]:
    """Yield a file's tensors, memory-mapped, having checked any checksums that it has."""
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


def save_chunks(path: Path, chunks: Iterable[Chunk]) -> None:
    tensors, places = {}, {}
    for region, values in chunks:
        if not region.size:
            continue
        if region.is_whole:
            tensors[region.name] = values.view(region.shape)
        else:
            corner = (region.rows.start, region.columns.start)
            tensors[key := f"{region.name}@{corner[0]},{corner[1]}"] = values
            places[key] = (region.name, region.shape, *corner)
    save_tensors(path, tensors.items(), **({"pieces": json.dumps(places)} if places else {}))


def open_chunks(store: Store, name: str) -> Iterator[LazyChunk]:
    """Yield a file's chunks, having read only its header. Each is checked when it is read."""
    header, read = read_header(store, name), store.range_reader(name)
    try:
        places = json.loads(header.metadata.get("pieces", "{}"))
    except ValueError:
        raise Damaged.file(header.location) from None
    if any(entry.dtype not in DTYPES for entry in header.entries.values()):
        raise Damaged.file(header.location)
    for key, entry in header.entries.items():
        region = Region.whole(key, entry.shape)
        if key in places:
            (whole, shape, row, column), (height, width) = places[key], entry.shape
            rows, columns = range(row, row + height), range(column, column + width)
            region = Region(whole, tuple(shape), rows, columns)
        yield LazyChunk(region, partial(_read_rows, header, read, key, region))


def open_folder(store: Store) -> Iterator[LazyChunk]:
    """Yield the chunks of all the safetensors files in a folder."""
    for name in store.names():
        if name.endswith(".safetensors"):
            yield from open_chunks(store, name)


def read_header(store: Store, name: str) -> Header:
    """Return a file's header, or raise `Damaged` if it is not whole."""
    return Header.read(partial(store.read_range, name), store.size(name) or 0, f"{store}/{name}")


def check_whole(store: Store, name: str) -> None:
    """Read all of a file, and raise `Damaged` if it differs from its checksums."""
    read_header(store, name).check(store.range_reader(name))


def _read_rows(header: Header, read: Read, key: str, region: Region, rows: slice) -> Tensor:
    first, last, _ = rows.indices(len(region.rows))
    dtype, shape = header.entries[key].dtype, (last - first, len(region.columns))
    if 0 in shape:
        return torch.empty(shape, dtype=DTYPES[dtype])
    row_bytes = shape[1] * DTYPES[dtype].itemsize
    return tensor_of(header.data(read, key, first * row_bytes, last * row_bytes), dtype, shape)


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
