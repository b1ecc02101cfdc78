"""How a linear's operands are split over ranks, so that a scale can be that of the whole."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal, TypeAlias

from torch import Tensor

Axis = Literal["tokens", "inputs", "outputs"]
SharedMax: TypeAlias = Callable[[Tensor], Tensor] | None
"""The elementwise maximum of what each rank of a group passes. None if there is no group."""


@dataclass(frozen=True)
class Spread:
    """For each axis of `y[tokens, outputs] = x[tokens, inputs] @ weight[outputs, inputs].T`."""

    tokens: SharedMax = None
    inputs: SharedMax = None
    outputs: SharedMax = None

    def splits(self, *axes: Axis) -> bool:
        return any(getattr(self, axis) is not None for axis in axes)

    def max(self, amax: Tensor, *axes: Axis) -> Tensor:
        """From a maximum over this rank's part of these axes to that over all of them."""
        for axis in axes:
            if (shared := getattr(self, axis)) is not None:
                amax = shared(amax)
        return amax
