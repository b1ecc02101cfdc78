"""Indexing MaxDiffusion's TFRecord files, without TensorFlow.

A record is its length, that length's checksum, a `tf.train.Example` and the example's checksum. The
index points at each tensor's raw bytes, so reading a sample parses nothing.
"""

import math
import struct
from collections.abc import Iterator
from typing import BinaryIO, NamedTuple

import google_crc32c

from videodit.core.errors import Unusable, UserError
from videodit.core.limits import MAX_TENSOR_BYTES, in_mib
from videodit.data.shards.index import Entry, Member, ShardIndex, Skip
from videodit.files.checksums import digest_of
from videodit.files.read import File
from videodit.files.tensor_files import DTYPES

_PARTS = {"latents": "latents", "encoder_hidden_states": "text", "conditioning_latents": "control"}
_DTYPES = {1: "F32", 14: "BF16", 19: "F16"}  # TensorFlow's numbers


class _Span(NamedTuple):
    """A range of bytes in a record's payload."""

    start: int
    end: int


class _TensorSpan(NamedTuple):
    """A serialised tensor's dtype and shape, and where its values lie."""

    dtype: str
    shape: list[int]
    data: _Span


def index_tfrecord(shard: File) -> ShardIndex:
    entries, skipped = [], []
    with shard.open() as file:
        for number, (offset, payload, intact) in enumerate(_records(shard, file)):
            name = f"{shard.name}/{number}"
            try:
                if not intact:
                    raise Unusable("its checksum is wrong")
                entries.append(_entry(name, file, offset, payload))
            except Unusable as reason:
                skipped.append(Skip(name, str(reason)))
    return ShardIndex(shard.size, "MaxDiffusion TFRecords", entries, skipped)


def parse_example(data: bytes) -> dict[str, _TensorSpan]:
    """Return where an Example's known tensors lie."""
    tensors = {}
    for features in _messages(data, _Span(0, len(data)), 1):
        for pair in _messages(data, features, 1):
            name = data[slice(*_only(data, pair, 1))].decode(errors="replace")
            feature = _only(data, pair, 2)
            if name not in _PARTS:
                continue
            proto = _only(data, _only(data, feature, 1), 1)
            dtype = _DTYPES.get(_integer(data, proto, 1))
            shape = [_integer(data, axis, 1) for axis in _messages(data, _only(data, proto, 2), 2)]
            content = _only(data, proto, 4)
            size = content.end - content.start
            if dtype is None or size != math.prod(shape) * DTYPES[dtype].itemsize:
                raise Unusable(
                    "it holds a tensor that is not floating-point, or not as long as its shape"
                )
            tensors[name] = _TensorSpan(dtype, shape, content)
    return tensors


def _records(shard: File, file: BinaryIO) -> Iterator[tuple[int, bytes, bool]]:
    """Yield each payload's offset, its bytes and whether its checksum holds."""
    position = 0
    while position < shard.size:
        file.seek(position)
        header = file.read(12).ljust(12, b"\0")
        length, checksum = struct.unpack("<QI", header)
        if checksum != _checksum(header[:8]) or position + 16 + length > shard.size:
            raise UserError(
                f"{shard.location} is truncated, compressed or not a TFRecord file, from byte "
                f"{position:,} on: copy it again"
            )
        if length > MAX_TENSOR_BYTES:
            raise UserError(f"{shard.location} has a record of {in_mib(length)}, over the limit")
        payload = file.read(length)
        yield position + 12, payload, struct.unpack("<I", file.read(4))[0] == _checksum(payload)
        position += 16 + length


def _checksum(data: bytes) -> int:
    crc = google_crc32c.value(data)
    return ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF


def _entry(name: str, file: BinaryIO, offset: int, payload: bytes) -> Entry:
    tensors = parse_example(payload)
    for needed in ("latents", "encoder_hidden_states"):
        if needed not in tensors:
            raise Unusable(f"it has no {needed}")
    members, shapes = {}, {}
    for feature, (dtype, shape, (start, end)) in tensors.items():
        members[_PARTS[feature]] = Member.at(file, offset + start, end - start, dtype)
        shapes[_PARTS[feature]] = shape
    digest = digest_of(len(payload), _checksum(payload))
    return Entry(name, "tfrecord", members, digest, "", None, {"shapes": shapes})


def _fields(data: bytes, message: _Span) -> Iterator[tuple[int, int | _Span]]:
    """Yield each field of a protobuf message: its number, and its integer or its bytes' span."""
    position, end = message
    while position < end:
        tag, position = _varint(data, position, end)
        if tag & 7 in (0, 2):
            value, position = _varint(data, position, end)
            if tag & 7 == 0:
                yield tag >> 3, value
                continue
        else:
            value = {1: 8, 5: 4}.get(tag & 7, end)
        if position + value > end:
            raise Unusable("it is not a tf.train.Example")
        yield tag >> 3, _Span(position, position + value)
        position += value


def _varint(data: bytes, start: int, end: int) -> tuple[int, int]:
    value = 0
    for position in range(start, min(end, start + 10)):
        value |= (data[position] & 0x7F) << 7 * (position - start)
        if data[position] < 0x80:
            return value, position + 1
    raise Unusable("it is not a tf.train.Example")


def _messages(data: bytes, message: _Span, number: int) -> list[_Span]:
    return [v for n, v in _fields(data, message) if n == number and isinstance(v, _Span)]


def _only(data: bytes, message: _Span, number: int) -> _Span:
    if len(found := _messages(data, message, number)) != 1:
        raise Unusable("it is not a tf.train.Example of serialised tensors")
    return found[0]


def _integer(data: bytes, message: _Span, number: int) -> int:
    return next((v for n, v in _fields(data, message) if n == number and isinstance(v, int)), 0)
