"""The one mesh of ranks that all parallelism shares, and the exchanges inside its groups."""

import math
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass
from functools import cache
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import init_device_mesh

from videodit.cluster.world import World
from videodit.core.errors import UserError


@dataclass(frozen=True)
class MeshShape:
    """The size of each axis, outermost first. The last talk most, and so fall inside a node."""

    replicate: int = 1
    shard: int = 1
    ring: int = 1
    ulysses: int = 1
    tensor: int = 1

    @classmethod
    def fit(cls, ranks: int, **sizes: int) -> "MeshShape":
        """Return the shape for this many ranks. One size may be -1, which takes what is left."""
        free = [axis for axis, size in sizes.items() if size == -1]
        if len(free) > 1:
            keys = " and ".join(f"strategy.{axis}" for axis in free)
            raise UserError(f"{keys} are each -1: only one size can be left open")
        fixed = math.prod(size for size in sizes.values() if size != -1)
        if ranks % fixed or (not free and fixed != ranks):
            keys = " x ".join(f"strategy.{axis}={n}" for axis, n in sizes.items() if n > 1)
            raise UserError(
                f"{keys or 'the mesh'} takes {'a multiple of ' if free else ''}{fixed} ranks, and "
                f"the run has {ranks}: change the sizes, trainer.devices or trainer.num_nodes"
            )
        return cls(**sizes | dict.fromkeys(free, ranks // fixed))

    @property
    def data(self) -> int:
        """How many groups of ranks take samples of their own."""
        return self.replicate * self.shard

    @property
    def context(self) -> int:
        """How many ranks split a sample's tokens."""
        return self.ring * self.ulysses

    def __str__(self) -> str:
        return " x ".join(f"{axis} {n}" for axis, n in asdict(self).items() if n > 1) or "one rank"


class Mesh:
    """This rank's process groups. Every rank must construct it at the same point."""

    def __init__(self, shape: MeshShape | None = None, world: World | None = None) -> None:
        self.shape, self.world = shape or MeshShape(), world or World()
        self.ring = self._group("ring")
        self.ulysses = self._group("ulysses")
        self.context = self._group("ring", "ulysses")
        self.tensor = self._group("tensor")
        self.sample = self._group("ring", "ulysses", "tensor")
        """The ranks that work on the same samples."""
        self.same_weights = self._group("replicate", "shard", "ring", "ulysses")
        """The ranks that compute with the same part of each weight, and average its gradient."""
        self.data_rank = self.world.rank // self.sample.size

    def slots(self, global_batch_size: int) -> range:
        """Return the indices of this rank's samples in the global batch."""
        each = global_batch_size // self.shape.data
        return range(self.data_rank * each, (self.data_rank + 1) * each)

    def _group(self, *axes: str) -> "Group":
        sizes = asdict(self.shape)
        size = math.prod(sizes[axis] for axis in axes)
        if size == 1:
            return Group()
        inner = [list(sizes).index(axis) for axis in axes]
        ranks = torch.arange(self.world.size).view(*sizes.values())
        rows = ranks.movedim(inner, list(range(-len(inner), 0))).reshape(-1, size).tolist()
        return _own_group(dist.group.WORLD, tuple(map(tuple, rows)))

    def for_fsdp(self, device: torch.device) -> Any:
        """Return FSDP's DeviceMesh, in which context-parallel ranks shard the weights as well."""
        shape = self.shape
        sizes = (shape.replicate, shape.shard * shape.context, shape.tensor)
        ranks = _device_mesh(dist.group.WORLD, device.type, sizes)
        return ranks["replicate", "shard"] if shape.replicate > 1 else ranks["shard"]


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


# Groups hold GPU buffers for as long as the world lasts, so the jobs of a sweep reuse them.
@cache
def _own_group(world: Any, groups: tuple[tuple[int, ...], ...]) -> Group:
    own, _ = dist.new_subgroups_by_enumeration([list(ranks) for ranks in groups])
    return Group(len(groups[0]), dist.get_rank(own), own)


@cache
def _device_mesh(world: Any, device: str, sizes: tuple[int, ...]) -> Any:
    return init_device_mesh(device, sizes, mesh_dim_names=("replicate", "shard", "tensor"))
