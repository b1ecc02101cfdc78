"""An exponential moving average of a model's weights, sharded as they are."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager

import torch

from videodit.core.pieces import Piece
from videodit.parallel.holdings import Holding, local


class Average:
    def __init__(self, holdings: Mapping[str, Sequence[Holding]], decay: float) -> None:
        """`holdings` are those that train, by expert. It starts at the weights as they are."""
        self._holdings, self._decay = holdings, decay
        self._values = {h: local(h.tensor).clone() for own in holdings.values() for h in own}

    def update(self, experts: Iterable[str]) -> None:
        for holdings in (self._holdings[expert] for expert in experts):
            averages, weights = (
                [self._values[h] for h in holdings],
                [local(h.tensor) for h in holdings],
            )
            torch._foreach_lerp_(averages, weights, 1 - self._decay)

    def pieces(self, expert: str, *, only_owned: bool) -> list[Piece]:
        holdings = (h for h in self._holdings[expert] if h.owned or not only_owned)
        return [piece for h in holdings for piece in h.pieces(self._values[h])]

    @contextmanager
    def swapped_in(self) -> Iterator[None]:
        self._swap()
        try:
            yield
        finally:
            self._swap()

    def _swap(self) -> None:
        for holding, value in self._values.items():
            weight = local(holding.tensor)
            before = weight.clone()
            weight.copy_(value)
            value.copy_(before)
