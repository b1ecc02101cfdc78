"""Which source fills each position of the stream."""

import math
from collections.abc import Sequence
from fractions import Fraction

from videodit.core.seeding import uniform


class Mixer:
    """Deals positions to sources in proportion to their weights, evenly spread.

    The first source takes every position at which its running share passes a whole number, the
    second does the same among those left, and so on. Unlike independent draws, this tells in closed
    form how many samples a source has given, so any step is found without replaying the stream.
    """

    def __init__(self, weights: Sequence[float], seed: int) -> None:
        exact = [Fraction(weight) for weight in weights]
        self._shares = [w / sum(exact[n:]) if w else w for n, w in enumerate(exact)]
        self._phases = [Fraction(uniform(seed, "mixing", n)) for n in range(len(exact))]

    def locate(self, position: int) -> tuple[int, int]:
        """The source at this position, and how many earlier positions it has filled."""
        for source, (share, phase) in enumerate(zip(self._shares, self._phases, strict=True)):
            taken = math.floor(position * share + phase)
            if math.floor((position + 1) * share + phase) > taken:
                return source, taken
            position -= taken
        raise ValueError("no weight is positive")
