"""Parts of named tensors, so that what one layout of ranks saved loads under any other.

Every tensor is seen as a matrix, its first axis by all the others. FSDP holds some of its rows,
tensor parallelism rows or columns, and a stretch of ZeRO's flat buffer is up to three rectangles.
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
    name: str
    shape: tuple[int, ...]
    """Of the whole tensor."""
    rows: range
    columns: range

    @classmethod
    def whole(cls, name: str, shape: Sequence[int]) -> "Region":
        return cls(name, tuple(shape), range(math.prod(shape[:1])), range(math.prod(shape[1:])))

    @classmethod
    def stretch(cls, name: str, shape: Sequence[int], start: int, stop: int) -> list["Region"]:
        """Elements `start` to `stop` of the flattened tensor, in order. Never an empty list."""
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


class Stored(NamedTuple):
    """A region that is read only if it is needed."""

    region: Region
    read: Callable[[slice], Tensor]
    """Some of its rows, counted from its own first."""


class Piece(NamedTuple):
    region: Region
    values: Tensor
    """[rows, columns]"""

    @classmethod
    def whole(cls, name: str, tensor: Tensor) -> "Piece":
        region = Region.whole(name, tensor.shape)
        return cls(region, tensor.reshape(len(region.rows), len(region.columns)))

    def stored(self) -> Stored:
        return Stored(self.region, self.values.__getitem__)


def as_stored(tensors: Iterable[tuple[str, Tensor]]) -> Iterator[Stored]:
    """A tensor that safetensors has mapped is read from disk only where it is used."""
    return (Piece.whole(name, tensor).stored() for name, tensor in tensors)


def overlay(under: Iterable[Stored], over: Iterable[Stored]) -> Iterator[Stored]:
    """All of `over`, and the tensors of `under` that it lacks."""
    names = set()
    for stored in over:
        names.add(stored.region.name)
        yield stored
    yield from (stored for stored in under if stored.region.name not in names)


def fill(targets: Iterable[Piece], sources: Iterable[Stored]) -> None:
    """Copy what overlaps. Every target must be filled, and every source belong to some tensor."""
    by_name: dict[str, list[Piece]] = defaultdict(list)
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


def join(sources: Iterable[Stored]) -> Iterator[tuple[str, Tensor]]:
    """Whole tensors, read one at a time."""
    for name, read in lazily(sources).items():
        yield name, read()


def lazily(sources: Iterable[Stored]) -> Lazy[Tensor]:
    by_name: dict[str, list[Stored]] = defaultdict(list)
    for source in sources:
        by_name[source.region.name].append(source)
    return {name: partial(_joined, name, parts) for name, parts in sorted(by_name.items())}


def _joined(name: str, parts: list[Stored]) -> Tensor:
    tensor = torch.empty(parts[0].region.shape, dtype=parts[0].read(slice(0)).dtype)
    fill([Piece.whole(name, tensor)], parts)
    return tensor


def _overlap(a: range, b: range) -> range:
    return range(max(a.start, b.start), min(a.stop, b.stop))


def _within(inner: range, outer: range) -> slice:
    return slice(inner.start - outer.start, inner.stop - outer.start)
