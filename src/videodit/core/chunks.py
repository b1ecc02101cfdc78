"""Chunks of named tensors, so that what one layout of ranks saved loads under any other.

Every tensor is seen as a matrix, its first axis by all the others. FSDP holds some of its rows,
tensor parallelism rows or columns, and a stretch of ZeRO's flat buffer is up to three rectangles.

Weights travel in two forms: as `LazyChunk`s into a model that may be sharded (`fill`), and as
`Lazy` whole tensors into an export (`lazily`).
"""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple, TypeAlias, TypeVar

import torch
from torch import Tensor

from videodit.core.errors import UserError

T = TypeVar("T")
Lazy: TypeAlias = Mapping[str, Callable[[], T]]
"""Named values, each read when it is called."""


@dataclass(frozen=True)
class Region:
    """A rectangle of a named tensor, seen as a matrix."""

    name: str
    shape: tuple[int, ...]
    """The shape of the whole tensor."""
    rows: range
    columns: range

    @classmethod
    def whole(cls, name: str, shape: Sequence[int]) -> "Region":
        return cls(name, tuple(shape), range(math.prod(shape[:1])), range(math.prod(shape[1:])))

    @classmethod
    def stretch(cls, name: str, shape: Sequence[int], start: int, stop: int) -> list["Region"]:
        """Return the regions that cover elements `start` to `stop` of the flattened tensor.

        They are in order, and there is always at least one.
        """
        width, stop = math.prod(shape[1:]), min(stop, math.prod(shape))
        regions = []
        while start < stop:
            row, column = divmod(start, width)
            height = 1 if column else max(1, (stop - start) // width)
            columns = range(column, min(width, column + stop - start))
            regions.append(cls(name, tuple(shape), range(row, row + height), columns))
            start += regions[-1].size
        return regions or [cls(name, tuple(shape), range(0), range(0))]

    @property
    def size(self) -> int:
        return len(self.rows) * len(self.columns)

    @property
    def is_whole(self) -> bool:
        return self.size == math.prod(self.shape)

    @property
    def is_first(self) -> bool:
        """Whether it holds the tensor's first element, as exactly one of its regions does."""
        return 0 in self.rows and 0 in self.columns


class LazyChunk(NamedTuple):
    """A region whose values are read only if they are needed."""

    region: Region
    read: Callable[[slice], Tensor]
    """Reads some of its rows, counted from the region's first."""


class Chunk(NamedTuple):
    """A region with its values, which are usually a view of a rank's own tensor."""

    region: Region
    values: Tensor
    """[rows, columns]"""

    @classmethod
    def whole(cls, name: str, tensor: Tensor) -> "Chunk":
        region = Region.whole(name, tensor.shape)
        return cls(region, tensor.reshape(len(region.rows), len(region.columns)))

    def stored(self) -> LazyChunk:
        """Return it as a `LazyChunk`, which `fill` and `join` take."""
        return LazyChunk(self.region, self.values.__getitem__)


def as_chunks(tensors: Iterable[tuple[str, Tensor]]) -> Iterator[LazyChunk]:
    """Wrap whole tensors as chunks. A memory-mapped one is read only where it is used."""
    return (Chunk.whole(name, tensor).stored() for name, tensor in tensors)


def overlay(under: Iterable[LazyChunk], over: Iterable[LazyChunk]) -> Iterator[LazyChunk]:
    """Yield all of `over`, and then the chunks of the tensors that only `under` has."""
    names = set()
    for stored in over:
        names.add(stored.region.name)
        yield stored
    yield from (stored for stored in under if stored.region.name not in names)


def fill(targets: Iterable[Chunk], sources: Iterable[LazyChunk]) -> None:
    """Copy `sources` into `targets` where they overlap.

    Raise UserError unless every target is filled, and every source belongs to a target's tensor.
    """
    by_name: dict[str, list[Chunk]] = defaultdict(list)
    unfilled: Counter[str] = Counter()
    for target in targets:
        by_name[target.region.name].append(target)
        unfilled[target.region.name] += target.region.size
    for have, read in sources:
        if have.name not in by_name or by_name[have.name][0].region.shape != have.shape:
            raise UserError(
                f"the weights hold {have.name} of shape {have.shape}, which the model's "
                "config has no place for: check that both come from one model"
            )
        for want, values in by_name[have.name]:
            rows, columns = _overlap(want.rows, have.rows), _overlap(want.columns, have.columns)
            if rows and columns:
                part = read(_within(rows, have.rows))[:, _within(columns, have.columns)]
                values[_within(rows, want.rows), _within(columns, want.columns)] = part
                unfilled[have.name] -= part.numel()
    if lacking := [name for name, count in unfilled.items() if count]:
        raise UserError(
            f"the weights lack {len(lacking)} of the model's tensors, such as {lacking[0]}: "
            "check that they are complete"
        )


def join(sources: Iterable[LazyChunk]) -> Iterator[tuple[str, Tensor]]:
    """Yield the whole tensors that the chunks make up, reading one at a time."""
    yield from read_each(lazily(sources))


def read_each(values: Lazy[T]) -> Iterator[tuple[str, T]]:
    """Yield each name with its value, reading one at a time."""
    for name, read in values.items():
        yield name, read()


def lazily(sources: Iterable[LazyChunk]) -> Lazy[Tensor]:
    """Group chunks by tensor, in the order of the names. Each is joined when it is called."""
    by_name: dict[str, list[LazyChunk]] = defaultdict(list)
    for source in sources:
        by_name[source.region.name].append(source)
    return {name: partial(_joined, name, parts) for name, parts in sorted(by_name.items())}


def _joined(name: str, parts: list[LazyChunk]) -> Tensor:
    tensor = torch.empty(parts[0].region.shape, dtype=parts[0].read(slice(0)).dtype)
    fill([Chunk.whole(name, tensor)], parts)
    return tensor


def _overlap(a: range, b: range) -> range:
    return range(max(a.start, b.start), min(a.stop, b.stop))


def _within(inner: range, outer: range) -> slice:
    return slice(inner.start - outer.start, inner.stop - outer.start)
