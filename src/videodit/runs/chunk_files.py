"""Chunks of tensors in safetensors files, read by byte range so that a rank fetches only its own.

A whole tensor is stored under its name. A part is stored as a matrix, and the file's metadata says
where it belongs: `pieces` maps its key to the whole's name and shape, and its first row and column.
"""

import json
import math
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from videodit.core.chunks import Chunk, LazyChunk, Region
from videodit.core.errors import RunError
from videodit.core.tensor_files import DTYPES, save_tensors
from videodit.runs.store import Store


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
    """Yield a file's chunks, having read only its header."""
    if (found := _header(store, name)) is None:
        raise RunError(f"{store}/{name} is missing or cut short: restore it")
    header, start = found
    places = json.loads(header.pop("__metadata__", {}).get("pieces", "{}"))
    read = store.range_reader(name)
    for key, entry in header.items():
        region = Region.whole(key, entry["shape"])
        if key in places:
            (whole, shape, row, column), (height, width) = places[key], entry["shape"]
            rows, columns = range(row, row + height), range(column, column + width)
            region = Region(whole, tuple(shape), rows, columns)
        offset, dtype = start + entry["data_offsets"][0], DTYPES[entry["dtype"]]
        yield LazyChunk(region, partial(_read_rows, read, offset, dtype, region))


def open_folder(store: Store) -> Iterator[LazyChunk]:
    """Yield the chunks of all the safetensors files in a folder."""
    for name in store.names():
        if name.endswith(".safetensors"):
            yield from open_chunks(store, name)


def read_metadata(store: Store, name: str) -> dict[str, str]:
    return found[0].get("__metadata__", {}) if (found := _header(store, name)) else {}


def is_whole(store: Store, name: str) -> bool:
    """Return whether the file is there, with every byte that its header promises."""
    return _header(store, name) is not None


def _header(store: Store, name: str) -> tuple[dict[str, Any], int] | None:
    """Return a file's header and the offset of its data, or None if it is missing or cut short."""
    if (size := store.size(name) or 0) <= 8:
        return None
    if (start := 8 + int.from_bytes(store.read_range(name, 0, 8), "little")) > min(size, 10**8):
        return None
    try:
        header = json.loads(store.read_range(name, 8, start))
    except ValueError:
        return None
    ends = [entry["data_offsets"][1] for key, entry in header.items() if key != "__metadata__"]
    return (header, start) if start + max(ends, default=0) == size else None


def _read_rows(
    read: Callable[[int, int], bytearray],
    offset: int,
    dtype: torch.dtype,
    region: Region,
    rows: slice,
) -> Tensor:
    first, last, _ = rows.indices(len(region.rows))
    shape = (last - first, len(region.columns))
    if not math.prod(shape):
        return torch.empty(shape, dtype=dtype)
    row_bytes = shape[1] * dtype.itemsize
    data = read(offset + first * row_bytes, offset + last * row_bytes)
    return torch.frombuffer(data, dtype=dtype).view(shape)
