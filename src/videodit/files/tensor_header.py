"""The header of a safetensors file, with the checksums that videodit adds. It needs no torch.

Each tensor has one for every block, an eighth of it or 4 MiB at most, so a rank that reads a few
rows checks only those. They are stored as one string, in the order of the tensors' names, after a
checksum of the header itself and its length. Other programs ignore it. One that rewrites the file
may copy it, but then the length seldom stays, and the file counts as theirs.
"""

import json
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import NamedTuple

from videodit.core.errors import Damaged
from videodit.files.atomic import read_range
from videodit.files.checksums import checksum_of

_SMALLEST_BLOCK, _LARGEST_BLOCK = 1024, 4 * 2**20
_DIGITS = 8
_KEY = "videodit_checksums"
_MOST_BYTES = 10**8

Read = Callable[[int, int], bytearray | memoryview]
"""Returns a file's bytes from a start to a stop."""


class TensorEntry(NamedTuple):
    """One tensor of a safetensors header: its dtype, shape, byte range and block checksums."""

    dtype: str
    shape: list[int]
    offset: int
    size: int
    checksums: str = ""


def block_checksums(data: memoryview, block: int | None = None) -> str:
    """Return the checksums of a whole tensor's bytes, or of some of its blocks of this size."""
    block = block or _block_of(len(data))
    starts = range(0, len(data), block)
    return "".join(checksum_of(data[at : at + block])[:_DIGITS] for at in starts)


def header_bytes(entries: Mapping[str, TensorEntry], metadata: Mapping[str, str]) -> bytes:
    """Return all that precedes the data. It is as long whether or not the checksums are known."""
    metadata = {"format": "pt", **metadata}
    blocks = "".join(e.checksums.ljust(_digits(e.size), "0") for _, e in sorted(entries.items()))
    tensors = {
        name: {"dtype": dtype, "shape": shape, "data_offsets": [offset, offset + size]}
        for name, (dtype, shape, offset, size, _) in entries.items()
    }
    checksum = _own_checksum(entries, metadata, blocks)

    def with_length(length: int) -> bytes:
        header = {"__metadata__": metadata | {_KEY: f"{length:08x} {checksum} {blocks}"}} | tensors
        text = json.dumps(header, separators=(",", ":")).encode()
        text += b" " * (-len(text) % 8)
        return len(text).to_bytes(8, "little") + text

    return with_length(len(with_length(0)))


@dataclass(frozen=True)
class Header:
    """What a safetensors file holds, and the way to read it checked."""

    location: str
    entries: dict[str, TensorEntry]
    metadata: dict[str, str]
    start: int
    checksum: str
    """A checksum of the header and its block checksums, or empty if the file has none of ours."""

    @classmethod
    def read(cls, read: Read, size: int, location: str) -> "Header":
        """Read and check the header of a file of `size` bytes, or raise `Damaged`."""
        start = 8 + int.from_bytes(read(0, 8), "little") if size > 8 else _MOST_BYTES
        if start > size or start >= _MOST_BYTES:
            raise Damaged.file(location)
        text = bytes(read(8, start))
        try:
            stored = json.loads(text)
            metadata = stored.pop("__metadata__", None) or {}
            entries = {}
            for name, fields in stored.items():
                first, stop = map(int, fields["data_offsets"])
                entries[name] = TensorEntry(fields["dtype"], fields["shape"], first, stop - first)
            length, _, sums = metadata.pop(_KEY, "").partition(" ")
        except (ValueError, TypeError, KeyError, AttributeError, RecursionError):
            raise Damaged.file(location) from None
        checksum, _, blocks = (sums if length == f"{start:08x}" else "").partition(" ")
        is_whole = start + max((e.offset + e.size for e in entries.values()), default=0) == size
        if not is_whole or (checksum and checksum != _own_checksum(entries, metadata, blocks)):
            raise Damaged.file(location)
        at = 0
        for name, entry in sorted(entries.items()):
            entries[name] = entry._replace(checksums=blocks[at : (at := at + _digits(entry.size))])
        return cls(location, entries, metadata, start, checksum)

    @classmethod
    def of(cls, path: Path) -> "Header":
        return cls.read(partial(read_range, path), path.stat().st_size, str(path))

    def data(self, read: Read, name: str, start: int, stop: int) -> memoryview:
        """Return a stretch of a tensor's bytes, having checked the blocks that it lies in."""
        entry, first, last = self.entries[name], start, stop
        block = _block_of(entry.size)
        if entry.checksums:
            first, last = start - start % block, min(entry.size, stop + -stop % block)
        data = memoryview(read(self.start + entry.offset + first, self.start + entry.offset + last))
        expected = entry.checksums[_DIGITS * (first // block) : _DIGITS * math.ceil(last / block)]
        if len(data) != last - first or (expected and expected != block_checksums(data, block)):
            fix = f"restore it. If you changed its values, save it without the metadata {_KEY}"
            raise Damaged.file(self.location, fix)
        return data[start - first : stop - first]

    def check(self, read: Read) -> None:
        """Read all that has a checksum, and raise `Damaged` if any of it differs."""
        step = 8 * _LARGEST_BLOCK
        for name, entry in self.entries.items():
            for start in range(0, entry.size if entry.checksums else 0, step):
                self.data(read, name, start, min(start + step, entry.size))


def check_tensor_file(path: Path) -> None:
    """Read a safetensors file on disk, and raise `Damaged` if it differs from its checksums."""
    Header.of(path).check(partial(read_range, path))


def _block_of(size: int) -> int:
    return min(max(_SMALLEST_BLOCK, math.ceil(size / 8)), _LARGEST_BLOCK)


def _digits(size: int) -> int:
    return _DIGITS * math.ceil(size / _block_of(size))


def _own_checksum(
    entries: Mapping[str, TensorEntry], metadata: Mapping[str, str], blocks: str
) -> str:
    """Return a header's checksum, without the offsets: a wrong one shows in its tensor's data."""
    tensors = sorted((name, e.dtype, e.shape, e.size) for name, e in entries.items())
    return checksum_of(json.dumps([tensors, sorted(metadata.items()), blocks]).encode())
