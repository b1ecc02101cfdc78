"""One trained model under one strategy: its backward passes, clipping and optimizer.

Under manual optimisation Lightning neither accumulates, clips nor steps, so a Learner does.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.profiler import record_function

from videodit.parallel.holdings import Holding, local
from videodit.parallel.mesh import Mesh

T = TypeVar("T")


class Update(NamedTuple):
    """Over the global batch, before clipping, and the same on every rank."""

    loss: float
    grad_norm: float
    max_abs_grad: float

    @property
    def is_finite(self) -> bool:
        return all(map(math.isfinite, self))


class Limits(NamedTuple):
    """Of a gradient: each value is clipped, and then the norm. 0 is no limit."""

    value: float
    norm: float


class Learner:
    """As it stands, for one device. The other strategies override the steps that they change."""

    def __init__(self, optimizer: Optimizer, updated: Sequence[Holding], mesh: Mesh) -> None:
        """`updated` are the tensors that the optimizer was given."""
        self.optimizer, self.updated, self.mesh = optimizer, updated, mesh

    def run(self, forward: Callable[[], T]) -> T:
        """Every forward pass of the model goes through here."""
        return forward()

    def accumulate(self, losses: Iterator[Tensor], count: int) -> Tensor:
        """Run each micro-batch's backward before asking for the next, and return the mean loss."""
        shares = []
        for number in range(1, count + 1):
            with self._micro_batch(last=number == count):
                with record_function("forward"):
                    share = next(losses) / count
                with record_function("backward"):
                    self._backward(share, last=number == count)
            shares.append(share.detach())
        return torch.stack(shares).sum()

    def update(self, loss: Tensor, limits: Limits, step: Callable[[], Any]) -> Update:
        """Clip and call `step`, unless a rank met something not finite."""
        with record_function("clip and step"):
            update = self._clip_and_step(loss, limits, step)
        self.optimizer.zero_grad()
        return update

    def weights_changed(self) -> None:
        """To be called when something other than the optimizer has written to the weights."""

    def _micro_batch(self, last: bool) -> AbstractContextManager[Any]:
        return nullcontext()

    def _backward(self, loss: Tensor, last: bool) -> None:
        loss.backward()

    def _clip_and_step(self, loss: Tensor, limits: Limits, step: Callable[[], Any]) -> Update:
        gradients = {h: local(h.tensor.grad) for h in self.updated if h.tensor.grad is not None}
        # Piece by piece, since the CPU's norm of one long flat buffer loses digits.
        pieces = (p for h, gradient in gradients.items() if h.owned for p in h.pieces(gradient))
        owned = [piece.values for piece in pieces if piece.region.size]
        sizes = [nn.utils.get_total_norm(owned), _largest_magnitude(owned)]
        if limits.value and gradients:
            torch._foreach_clamp_min_(list(gradients.values()), -limits.value)
            torch._foreach_clamp_max_(list(gradients.values()), limits.value)
        sizes.append(nn.utils.get_total_norm(owned) if limits.value else sizes[0])
        # The step's one wait for the device.
        own = torch.stack([loss, *(size.to(loss.device) for size in sizes)]).tolist()
        losses, norms, largest, left = zip(*self.mesh.world.share(own), strict=True)
        update = Update(sum(losses) / len(losses), math.hypot(*norms), max(largest))
        if update.is_finite:
            if limits.norm and (factor := limits.norm / (math.hypot(*left) + 1e-6)) < 1:
                torch._foreach_mul_(list(gradients.values()), factor)
            step()
        return update


class Through(nn.Module):
    """Lets a library that wraps a module see every forward pass, whatever its arguments."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, forward: Callable[[], T]) -> T:
        return forward()


def _largest_magnitude(tensors: list[Tensor]) -> Tensor:
    if not tensors or any(tensor.is_cuda for tensor in tensors):
        return nn.utils.get_total_norm(tensors, torch.inf)
    # On the CPU the infinity norm is not vectorised, and would take a tenth of nano's step.
    return torch.stack([end for tensor in tensors for end in tensor.aminmax()]).abs().max()
