"""Simulating rank 0 of a run of any size in this process, with collectives that send nothing."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TypeVar

import torch
import torch.distributed as dist
from torch import Tensor, nn

from videodit.cluster.world import World
from videodit.config.specs import Config
from videodit.core.errors import UserError
from videodit.parallel import DataParallel, DeepSpeed, FullySharded, SingleDevice, Strategy
from videodit.parallel.mesh import Mesh
from videodit.planning.tally import Bytes

T = TypeVar("T")


@contextmanager
def first_rank(config: Config) -> Iterator[tuple[Strategy, Mesh]]:
    """Yield the strategy and the mesh with which to rehearse rank 0.

    FSDP itself runs. DDP and DeepSpeed cannot, so `unseen_state` stands in for them.
    """
    if not isinstance(strategy := config.strategy, FullySharded):
        yield _AsDeepSpeed() if isinstance(strategy, DeepSpeed) else SingleDevice(), Mesh()
        return
    if dist.is_initialized():
        raise UserError("plan makes ranks of its own: run it in one process, without a launcher")
    from torch.testing._internal.distributed.fake_pg import FakeStore

    size = config.trainer.devices * config.trainer.num_nodes
    hook = sys.excepthook  # which it wraps
    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=size)
    try:
        mesh = Mesh(config.mesh_shape, _Echo(dist.group.WORLD))
        mesh.for_fsdp(torch.device("cpu"))  # from real tensors
        yield strategy, mesh
    finally:
        dist.destroy_process_group()
        sys.excepthook = hook


def unseen_state(config: Config, models: list[nn.Module], optimizer_bytes: int) -> Bytes | None:
    """Return what DDP or DeepSpeed holds of a role that trains, less what one device would.

    Both take each gradient into buffers of their own as it arrives. Other strategies give None.
    """
    strategy, ranks = config.strategy, config.mesh_shape.data
    parameters = [parameter for model in models for parameter in model.parameters()]
    trained = _size([parameter for parameter in parameters if parameter.requires_grad])
    if not isinstance(strategy, DeepSpeed):
        return Bytes(trained) if isinstance(strategy, DataParallel) else None
    stepped = (2 * trained + optimizer_bytes) // ranks  # a copy of the weights, and the gradients
    found = Bytes(stepped) if strategy.offload == "none" else Bytes(0, stepped)
    found += Bytes(4 * strategy.bucket_size - optimizer_bytes)
    if strategy.stage == 2:
        return found
    blocks = (block for model in models for block in config.model.blocks(model))
    gathered = max(_size(list(block.parameters())) for block in blocks) + 4 * strategy.bucket_size
    share = _size(parameters) // ranks
    found += Bytes(0, share) if strategy.offload == "all" else Bytes(share)
    return found + Bytes(gathered - _size(parameters))


def _size(tensors: "list[Tensor] | list[nn.Parameter]") -> int:
    return sum(tensor.nbytes for tensor in tensors)


class _AsDeepSpeed(SingleDevice):
    holds_bf16 = DeepSpeed.holds_bf16


class _Echo(World):
    """A world in which every rank sends what this one does."""

    def all_gather(self, value: T) -> list[T]:
        return [value] * self.size
