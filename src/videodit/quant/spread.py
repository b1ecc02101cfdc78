"""How a linear's operands are split over ranks, so that a scale can be that of the whole."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal, TypeAlias

from torch import Tensor

Axis = Literal["tokens", "inputs", "outputs"]
SharedMax: TypeAlias = Callable[[Tensor], Tensor] | None
"""A function that all-reduces by maximum over a group of ranks, or None if there is no group."""


@dataclass(frozen=True)
class Spread:
    """Which ranks split each axis of `y[tokens, outputs] = x[tokens, inputs] @ weight.T`."""

    tokens: SharedMax = None
    inputs: SharedMax = None
    outputs: SharedMax = None

    def splits(self, *axes: Axis) -> bool:
        """Return whether ranks split any of these axes."""
        return any(getattr(self, axis) is not None for axis in axes)

    def max(self, amax: Tensor, *axes: Axis) -> Tensor:
        """Turn a maximum over this rank's part of these axes into the maximum over all of them."""
        for axis in axes:
            if (shared := getattr(self, axis)) is not None:
                amax = shared(amax)
        return amax
