"""One trained model under one strategy: its backward passes, clipping and optimizer.

Under manual optimisation Lightning neither accumulates, clips nor steps, so a Learner does.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from videodit.core.pieces import Piece, Stored, fill, join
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
                share = next(losses) / count
                self._backward(share, last=number == count)
            shares.append(share.detach())
        return torch.stack(shares).sum()

    def update(self, loss: Tensor, max_norm: float, step: Callable[[], Any]) -> Update:
        """Clip and call `step`, unless a rank met something not finite. At 0 nothing is clipped."""
        update = self._clip_and_step(loss, max_norm, step)
        self.optimizer.zero_grad()
        return update

    def weights_changed(self) -> None:
        """To be called when something other than the optimizer has written to the weights."""

    def state(self) -> Iterator[Piece]:
        """This rank's share of the optimizer's state, named `PARAMETER.FIELD`."""
        for holding in (holding for holding in self.updated if holding.owned):
            for field, value in self.optimizer.state.get(holding.tensor, {}).items():
                if value.shape == holding.tensor.shape:
                    yield from holding.pieces(value, f".{field}")
                else:  # such as the count of steps
                    names = (region.name for region, _ in holding.regions if region.is_first)
                    yield from (Piece.whole(f"{name}.{field}", value.clone()) for name in names)

    def load_state(self, stored: Iterable[Stored]) -> None:
        fields: dict[str, dict[str, list[Stored]]] = defaultdict(lambda: defaultdict(list))
        for part in stored:
            parameter, _, field = part.region.name.rpartition(".")
            fields[parameter][field].append(part)
        for holding in self.updated:
            first, names = holding.regions[0][0], {region.name for region, _ in holding.regions}
            for field, parts in fields[first.name].items():
                if parts[0].region.shape == first.shape:
                    value = torch.zeros_like(holding.tensor, requires_grad=False)
                    sources = (part for name in names for part in fields[name][field])
                    fill(holding.pieces(value, f".{field}"), sources)
                else:
                    value = next(join(parts))[1].to(local(holding.tensor).device)
                self.optimizer.state[holding.tensor][field] = value

    def _micro_batch(self, last: bool) -> AbstractContextManager[Any]:
        return nullcontext()

    def _backward(self, loss: Tensor, last: bool) -> None:
        loss.backward()

    def _clip_and_step(self, loss: Tensor, max_norm: float, step: Callable[[], Any]) -> Update:
        gradients = {h: local(h.tensor.grad) for h in self.updated if h.tensor.grad is not None}
        # Piece by piece, since the CPU's norm of one long flat buffer loses digits.
        pieces = (p for h, gradient in gradients.items() if h.owned for p in h.pieces(gradient))
        owned = [piece.values for piece in pieces if piece.region.size]
        sizes = [nn.utils.get_total_norm(owned), _largest_magnitude(owned)]
        # The step's one wait for the device.
        own = torch.stack([loss, *(size.to(loss.device) for size in sizes)]).tolist()
        losses, norms, largest = zip(*self.mesh.world.share(own), strict=True)
        update = Update(sum(losses) / len(losses), math.hypot(*norms), max(largest))
        if update.is_finite:
            if max_norm and (factor := max_norm / (update.grad_norm + 1e-6)) < 1:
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
