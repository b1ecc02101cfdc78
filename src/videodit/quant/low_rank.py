"""A low-rank branch beside a linear: `y = Q(x) Q(W)^T + scale * x A^T B^T`.

It takes the input unrounded and is never added to the weight, where rounding would erase it.
"""

from collections.abc import Callable
from typing import Self

from torch import Tensor, nn
from torch.nn import functional as F


class Factors(nn.Module):
    """A layer's A [rank, in] and B [out, rank].

    They are a module so that FSDP leaves them whole and in fp32.
    """

    def __init__(self, down: Tensor, up: Tensor, scale: float = 1.0) -> None:
        super().__init__()
        self.down, self.up, self.scale = down, up, scale
        self.shared: dict[str, Callable[[Tensor], Tensor]] = {}
        """Tensor parallelism splits one factor, and passes the other through its entry here."""

    @classmethod
    def to_train(cls, weight: Tensor, rank: int, scale: float = 1.0) -> Self:
        """Return parameters for a layer with this weight, which are still to be filled."""
        down, up = weight.new_empty(rank, weight.shape[1]), weight.new_empty(len(weight), rank)
        return cls(nn.Parameter(down), nn.Parameter(up), scale)

    @classmethod
    def fixed(cls, down: Tensor, up: Tensor) -> Self:
        """Return these values as buffers, which no checkpoint holds."""
        return cls(nn.Buffer(down, persistent=False), nn.Buffer(up, persistent=False))

    def forward(self) -> list[Tensor]:
        factors = {"down": self.down, "up": self.up}.items()
        return [self.shared[name](f) if name in self.shared else f for name, f in factors]

    def added_to(self, y: Tensor, x: Tensor) -> Tensor:
        """Return a layer's output `y` with the branch on its input `x` added, in y's dtype."""
        down, up = (factor.to(y.dtype) for factor in self())
        return y.add(F.linear(F.linear(x.to(y.dtype), down), up), alpha=self.scale)


def is_branch(name: str) -> bool:
    """Return whether a parameter is a factor of a calibration's branch that trains."""
    return name.endswith((".branch.down", ".branch.up"))
