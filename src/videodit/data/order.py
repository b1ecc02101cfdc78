"""The order of one source's samples."""

import functools
from bisect import bisect_right
from collections.abc import Sequence
from itertools import accumulate

from videodit.core.seeding import derive_seed


class ShuffledOrder:
    """Endless passes, each with every sample once.

    A pass permutes the shards, then the samples inside each run of `window` of them, so that reads
    stay nearly sequential.
    """

    def __init__(self, counts: Sequence[int], window: int, seed: int) -> None:
        self._counts, self._total = counts, sum(counts)
        self._window, self._seed = window, seed
        self._pass, self._shards, self._starts = -1, [0], [0]

    def locate(self, position: int) -> tuple[int, int]:
        """The shard at this position, and the sample's number in it."""
        pass_number, offset = divmod(position, self._total)
        if pass_number != self._pass:
            self._pass = pass_number
            self._shards = _permutation(len(self._counts), self._seed, "shards", pass_number)
            self._starts = [0, *accumulate(self._counts[shard] for shard in self._shards)]
        first = offset - offset % self._window
        size = min(self._window, self._total - first)
        offset = (
            first + _permutation(size, self._seed, "window", pass_number, first)[offset - first]
        )
        place = bisect_right(self._starts, offset) - 1
        return self._shards[place], offset - self._starts[place]


@functools.lru_cache(maxsize=64)
def _permutation(size: int, *key: int | str) -> list[int]:
    """By sorting hashes, which no upgrade of a library's generator can change."""
    return sorted(range(size), key=lambda n: derive_seed(*key, n))
