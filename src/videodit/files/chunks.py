"""Chunks of tensors in safetensors files, read by byte range so that a rank fetches only its own.

A whole tensor is stored under its name. A part is stored as a matrix, and the file's metadata says
where it belongs: `pieces` maps its key to the whole's name and shape, and its first row and column.
"""

import json
import math
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from pathlib import Path

import torch
from torch import Tensor

from videodit.core.chunks import Chunk, LazyChunk, Region
from videodit.core.errors import Damaged
from videodit.files.store import Store
from videodit.files.tensor_files import DTYPES, save_tensors
from videodit.files.tensor_header import Header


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
        dtypes = {key: DTYPES[entry.dtype] for key, entry in header.entries.items()}
    except (ValueError, KeyError):
        raise Damaged.file(header.location) from None
    for key, entry in header.entries.items():
        region = Region.whole(key, entry.shape)
        if key in places:
            (whole, shape, row, column), (height, width) = places[key], entry.shape
            rows, columns = range(row, row + height), range(column, column + width)
            region = Region(whole, tuple(shape), rows, columns)
        yield LazyChunk(
            region, partial(_read_rows, partial(header.data, read, key), dtypes[key], region)
        )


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


def _read_rows(
    read: Callable[[int, int], memoryview], dtype: torch.dtype, region: Region, rows: slice
) -> Tensor:
    first, last, _ = rows.indices(len(region.rows))
    shape = (last - first, len(region.columns))
    if not math.prod(shape):
        return torch.empty(shape, dtype=dtype)
    row_bytes = shape[1] * dtype.itemsize
    return torch.frombuffer(read(first * row_bytes, last * row_bytes), dtype=dtype).view(shape)
