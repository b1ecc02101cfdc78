"""Weighted mixing: which source, or which bucket, fills each position of a sequence."""

from collections.abc import Sequence
from fractions import Fraction

from videodit.core.seeding import uniform


class Mixer:
    """A sequence that deals positions to choices in proportion to their weights, evenly spread.

    The first choice takes every position at which its running share passes a whole number, the
    second does the same among those left, and so on. Unlike independent draws, this tells in closed
    form how many positions each has had, so any step is found without replaying the stream.
    """

    def __init__(self, weights: Sequence[float | Fraction], seed: int) -> None:
        exact = [Fraction(weight) for weight in weights]
        self._lines = []
        for number, weight in enumerate(exact):
            share, phase = weight and weight / sum(exact[number:]), uniform(seed, "mixing", number)
            self._lines.append(
                (share.numerator, int(Fraction(phase) * share.denominator), share.denominator)
            )

    def locate(self, position: int) -> tuple[int, int]:
        """Return the choice at this position, and how many earlier positions it has had."""
        for choice, (slope, phase, scale) in enumerate(self._lines):
            taken = (position * slope + phase) // scale
            if ((position + 1) * slope + phase) // scale > taken:
                return choice, taken
            position -= taken
        raise ValueError("no weight is positive")

    def counts(self, positions: int) -> list[int]:
        """Return how many of the first `positions` each choice has had."""
        counts = []
        for slope, phase, scale in self._lines:
            counts.append((positions * slope + phase) // scale)
            positions -= counts[-1]
        return counts
