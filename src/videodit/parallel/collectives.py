"""A group of ranks, and exchanges of tensors inside it that autograd can see through."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor


@dataclass(frozen=True, eq=False)
class Group:
    """A process group, with this rank's place in it. The default is one rank alone."""

    size: int = 1
    rank: int = 0
    handle: Any = None

    def max(self, x: Tensor) -> Tensor:
        """All-reduce by maximum, outside autograd."""
        return self._reduce(x, dist.ReduceOp.MAX)

    def sum(self, x: Tensor) -> Tensor:
        """All-reduce by sum, outside autograd."""
        return self._reduce(x, dist.ReduceOp.SUM)

    def sum_parts(self, x: Tensor) -> Tensor:
        """All-reduce a sum that every rank then uses alike, so its gradient needs no exchange."""
        return exchange(x, self.sum, _unchanged)

    def fan_out(self, x: Tensor) -> Tensor:
        """Return a replicated tensor unchanged, and all-reduce its gradient."""
        return exchange(x, _unchanged, self.sum)

    def all_to_all(self, parts: Sequence[Tensor], shapes: Sequence[Sequence[int]]) -> list[Tensor]:
        """Send part n to rank n, and get from each rank a tensor of the shape given for it."""
        sizes = [torch.Size(shape).numel() for shape in shapes]
        sent = torch.cat([part.reshape(-1) for part in parts])
        got = sent.new_empty(sum(sizes))
        dist.all_to_all_single(got, sent, sizes, [part.numel() for part in parts], self.handle)
        return [flat.view(shape) for flat, shape in zip(got.split(sizes), shapes, strict=True)]

    def pass_on(self, x: Tensor, shape: Sequence[int]) -> Callable[[], Tensor]:
        """Start sending `x` to the next rank. The result waits for the previous rank's tensor."""
        x, got = x.contiguous(), x.new_empty(shape)
        ranks = dist.get_process_group_ranks(self.handle)
        requests = dist.batch_isend_irecv(
            [
                dist.P2POp(dist.isend, x, ranks[(self.rank + 1) % self.size], self.handle),
                dist.P2POp(dist.irecv, got, ranks[self.rank - 1], self.handle),
            ]
        )

        def wait() -> Tensor:
            for request in requests:
                request.wait()
            return got

        return wait

    def _reduce(self, x: Tensor, operation: Any) -> Tensor:
        if self.size > 1:
            x = x.clone(memory_format=torch.contiguous_format)
            dist.all_reduce(x, operation, self.handle)
        return x


def exchange(
    x: Tensor, forward: Callable[[Tensor], Tensor], backward: Callable[[Tensor], Tensor]
) -> Tensor:
    """Return `forward(x)`, and in the backward pass apply `backward` to its gradient."""
    return _Exchange.apply(x, forward, backward)


class _Exchange(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, forward: Any, backward: Any) -> Tensor:
        ctx.on_gradient = backward
        return forward(x)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return ctx.on_gradient(grad), None, None


def _unchanged(x: Tensor) -> Tensor:
    return x.view_as(x)
