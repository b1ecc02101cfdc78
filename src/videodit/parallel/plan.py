"""The Plan seam: what a choice of `strategy` does."""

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
from videodit.parallel.holdings import Holding, holdings_of
from videodit.parallel.learner import Learner
from videodit.parallel.mesh import Mesh, MeshShape

MakeOptimizer = Callable[[list[dict[str, Any]]], Optimizer]
"""From groups of parameters."""


class Plan(Component):
    label: ClassVar[str]
    """Its name in the banner."""
    holds_whole_weights: ClassVar[bool] = True
    holds_bf16: ClassVar[bool] = True
    """Whether frozen parameters may be in the compute dtype."""

    @abstractmethod
    def mesh_shape(self, devices: int, num_nodes: int) -> MeshShape:
        """Refuses a layout that it cannot run."""

    def splits_weights(self, shape: MeshShape) -> bool:
        """Whether an optimizer is given parts of weights."""
        return shape.shard * shape.context * shape.tensor > 1

    def check(self, compute: Compute, *, trained_roles: int, experts: int) -> None:
        """Refuse anything else that it cannot run, before any weights load."""

    def describe(self, shape: MeshShape) -> str:
        return f"{self.label}: {shape}"

    def distribute(
        self, model: nn.Module, blocks: Sequence[nn.Module], compute: Compute, mesh: Mesh
    ) -> None:
        """Give this rank's part of the meta parameters its storage, and move the buffers."""
        allocate(model, compute.device)

    @contextmanager
    def borrowing(self, model: nn.Module, tensors: Mapping[str, Tensor]) -> Iterator[set[str]]:
        """Around `distribute`: have these frozen parameters use the storage of another model's,
        which this plan has distributed alike. It gives the names of those that do.
        """
        for name, tensor in tensors.items():
            path, _, leaf = name.rpartition(".")
            setattr(model.get_submodule(path), leaf, nn.Parameter(tensor.detach(), False))
        yield set(tensors)

    def holdings(self, model: nn.Module, mesh: Mesh) -> list[Holding]:
        return holdings_of(model, mesh)

    @abstractmethod
    def learner(
        self, model: nn.Module, make_optimizer: MakeOptimizer, mesh: Mesh, micro_batches: int
    ) -> Learner:
        """`model` holds its experts as children, each sharded and loaded."""

    def _trainable(self, model: nn.Module, mesh: Mesh) -> list[Holding]:
        return [holding for holding in self.holdings(model, mesh) if holding.tensor.requires_grad]


class DistributedPlan(Plan):
    """A strategy with a process for each device."""

    backend: Literal["auto", "nccl", "gloo"] = "auto"

    def backend_on(self, device: torch.device) -> str:
        if self.backend == "nccl" and device.type != "cuda":
            raise UserError("strategy.backend=nccl needs CUDA GPUs: use auto or gloo")
        return "nccl" if device.type == "cuda" and self.backend != "gloo" else "gloo"


def allocate(model: nn.Module, device: torch.device) -> None:
    """`to_empty` would also wipe the buffers, which no weights file refills."""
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
