"""The base classes of a choice of `strategy`."""

from abc import abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, ClassVar, Literal

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from videodit.core.device import Compute
from videodit.core.errors import UserError
from videodit.core.spec import Component
from videodit.parallel.learner import Learner
from videodit.parallel.local_shards import LocalShard, local_shards_of
from videodit.parallel.mesh import Mesh, MeshShape

MakeOptimizer = Callable[[list[dict[str, Any]]], Optimizer]
"""A function that builds an optimizer from groups of parameters."""


class Strategy(Component):
    """How a run is spread over devices: the mesh, the sharding, and what each rank holds."""

    label: ClassVar[str]
    """The strategy's name in the banner."""
    holds_whole_weights: ClassVar[bool] = True
    holds_bf16: ClassVar[bool] = True
    """Whether frozen parameters may be in the compute dtype."""

    @abstractmethod
    def mesh_shape(self, devices: int, num_nodes: int) -> MeshShape:
        """Return the sizes of the device mesh, or raise UserError if it cannot use these counts."""

    def splits_weights(self, shape: MeshShape) -> bool:
        """Return whether an optimizer is given parts of weights, and not whole ones."""
        return shape.shard * shape.context * shape.tensor > 1

    def check(self, compute: Compute, *, trained_roles: int, experts: int) -> None:
        """Raise UserError for a run that this strategy cannot train, before any weights load."""

    def describe(self, shape: MeshShape) -> str:
        return f"{self.label}: {shape}"

    def distribute(
        self, model: nn.Module, blocks: Sequence[nn.Module], compute: Compute, mesh: Mesh
    ) -> None:
        """Give this rank's part of the meta parameters its storage, and move the buffers."""
        allocate(model, compute.device)

    @contextmanager
    def borrowing(self, model: nn.Module, tensors: Mapping[str, Tensor]) -> Iterator[set[str]]:
        """Enclose `distribute`, and make frozen parameters share the storage of `tensors`.

        Those belong to a model that was distributed alike. It yields the names that are shared.
        """
        for name, tensor in tensors.items():
            path, _, leaf = name.rpartition(".")
            setattr(model.get_submodule(path), leaf, nn.Parameter(tensor.detach(), False))
        yield set(tensors)

    def local_shards(self, model: nn.Module, mesh: Mesh) -> list[LocalShard]:
        return local_shards_of(model, mesh)

    @abstractmethod
    def learner(
        self, model: nn.Module, make_optimizer: MakeOptimizer, mesh: Mesh, micro_batches: int
    ) -> Learner:
        """Return the Learner that trains `model`, whose children are the loaded experts."""

    def _trainable(self, model: nn.Module, mesh: Mesh) -> list[LocalShard]:
        return [shard for shard in self.local_shards(model, mesh) if shard.tensor.requires_grad]


class DistributedStrategy(Strategy):
    """A strategy with a process for each device."""

    backend: Literal["auto", "nccl", "gloo"] = "auto"

    def backend_on(self, device: torch.device) -> str:
        if self.backend == "nccl" and device.type != "cuda":
            raise UserError("strategy.backend=nccl needs CUDA GPUs: use auto or gloo")
        return "nccl" if device.type == "cuda" and self.backend != "gloo" else "gloo"


def allocate(model: nn.Module, device: torch.device) -> None:
    """Give meta parameters their storage. `to_empty` would also wipe buffers that no file holds."""
    for module in model.modules():
        for name, meta in module.named_parameters(recurse=False):
            if meta.is_meta:
                storage = torch.zeros(meta.shape, dtype=meta.dtype, device=device)
                setattr(module, name, nn.Parameter(storage, meta.requires_grad))
    move_buffers(model, device)


def move_buffers(model: nn.Module, device: torch.device) -> None:
    for module in model.modules():
        for name, buffer in module.named_buffers(recurse=False):
            setattr(module, name, buffer.to(device))
