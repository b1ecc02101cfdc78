"""The Plan seam: what a choice of `strategy` does.

Under manual optimisation Lightning neither accumulates, clips nor steps, so a Plan does.
"""

from abc import abstractmethod
from collections.abc import Iterable, Iterator, Sequence

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from videodit.core.spec import Component


class Plan(Component):
    @abstractmethod
    def world_size(self, devices: int, num_nodes: int) -> int:
        """How many ranks take samples of their own. Refuses a layout that it cannot run."""

    @abstractmethod
    def slots(self, global_batch_size: int) -> Sequence[int]:
        """This rank's places in the global batch."""

    @abstractmethod
    def shard(self, model: nn.Module, blocks: Sequence[nn.Module], device: torch.device) -> None:
        """Give the meta parameters their storage, uninitialised, and move the buffers."""

    @abstractmethod
    def load(self, model: nn.Module, weights: Iterable[tuple[str, Tensor]]) -> None:
        """Fill every parameter from whole tensors of any float dtype."""

    @abstractmethod
    def gather(self, model: nn.Module) -> Iterator[tuple[str, Tensor]]:
        """The state dict's tensors, whole and on the CPU."""

    @abstractmethod
    def load_optimizer(
        self, model: nn.Module, optimizer: Optimizer, state: Iterable[tuple[str, Tensor]]
    ) -> None:
        """The inverse of `gather_optimizer`."""

    @abstractmethod
    def gather_optimizer(
        self, model: nn.Module, optimizer: Optimizer
    ) -> Iterator[tuple[str, Tensor]]:
        """Whole CPU tensors named `PARAMETER.FIELD`, so that any layout can load them."""

    @abstractmethod
    def accumulate(self, losses: Iterable[Tensor], count: int) -> Tensor:
        """Run each micro-batch's backward before asking for the next, and return the mean loss."""

    @abstractmethod
    def clip(self, model: nn.Module, max_norm: float) -> tuple[Tensor, Tensor]:
        """Return the gradient's norm and largest magnitude from before. At 0 it only measures."""

    @abstractmethod
    def step(self, optimizer: Optimizer) -> None:
        """Update the weights and clear the gradients."""
