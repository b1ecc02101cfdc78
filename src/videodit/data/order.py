"""Shuffling: the order of one source's samples, and the view that each is seen in."""

from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Literal

from videodit.core.seeding import Slot, derive_seed
from videodit.media.frames import View

OrderName = Literal["one_pass", "resampled", "unshuffled"]
Crop = Literal["center", "random"]
Window = Literal["start", "center", "random", "all"]


class Unshuffled:
    """The stored order, repeated. `counts` has the number of samples in each shard."""

    def __init__(self, counts: Sequence[int], window: int, seed: int) -> None:
        self._counts, self._total = counts, sum(counts)
        self._window, self._seed = min(window, self._total), seed
        self._arrange(range(len(counts)))

    def locate(self, position: int) -> tuple[int, int]:
        """Return the shard of the sample at this position, and the sample's number in it."""
        return self._at(position % self._total)

    def _arrange(self, shards: Sequence[int]) -> None:
        self._shards = shards
        self._starts = [0, *accumulate(self._counts[shard] for shard in shards)]

    def _at(self, offset: int) -> tuple[int, int]:
        place = bisect_right(self._starts, offset) - 1
        return self._shards[place], offset - self._starts[place]


class OnePass(Unshuffled):
    """Shuffled epochs, each of which has every sample once.

    An epoch permutes the shards, then the samples inside each run of `window` of them, so that
    reads stay nearly sequential.
    """

    _pass, _run = -1, (-1, -1)

    def locate(self, position: int) -> tuple[int, int]:
        number, offset = divmod(position, self._total)
        if number != self._pass:
            self._pass = number
            self._arrange(_permutation(len(self._counts), self._seed, "shards", number))
        first = offset - offset % self._window
        if (number, first) != self._run:
            self._run, size = (number, first), min(self._window, self._total - first)
            self._inside = _permutation(size, self._seed, "window", number, first)
        return self._at(first + self._inside[offset - first])


class Resampled(Unshuffled):
    """Draws with replacement, each `window` of them from one random stretch of that length."""

    def locate(self, position: int) -> tuple[int, int]:
        start = derive_seed(self._seed, "stretch", position // self._window)
        inside = derive_seed(self._seed, "draw", position) % self._window
        return self._at((start + inside) % self._total)


ORDERS: dict[OrderName, type[Unshuffled]] = {
    "one_pass": OnePass,
    "resampled": Resampled,
    "unshuffled": Unshuffled,
}


def _permutation(size: int, *key: int | str) -> list[int]:
    """Permute `range(size)` by sorting hashes, which no upgrade of a library's RNG can change."""
    return sorted(range(size), key=lambda n: derive_seed(*key, n))


@dataclass(frozen=True)
class Views:
    """The settings `data.crop`, `data.window` and `data.flip`, from which a `View` is drawn."""

    crop: Crop = "center"
    window: Window = "start"
    flip: bool = False

    @property
    def is_random(self) -> bool:
        return self.flip or "random" in (self.crop, self.window)

    @property
    def fixed(self) -> View:
        """The view that validation takes, and training too if nothing is random."""
        return View(start=0.5 if self.window == "center" else 0.0)

    def draw(self, slot: Slot) -> View:
        """Return the view of the sample in this slot."""
        fixed = self.fixed
        return View(
            across=slot.uniform("crop across") if self.crop == "random" else fixed.across,
            down=slot.uniform("crop down") if self.crop == "random" else fixed.down,
            start=slot.uniform("window") if self.window == "random" else fixed.start,
            flip=self.flip and slot.uniform("flip") < 0.5,
        )
