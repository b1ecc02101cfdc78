"""The base classes of a `strategy`, and of the engine that runs its forward, backward and step.

`VideoModule.training_step` calls them in that order. Under manual optimization Lightning neither
accumulates, clips nor steps.
"""

import math
from abc import abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, ClassVar, Literal, NamedTuple, TypeVar

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from videodit.core.device import Compute
from videodit.core.errors import UserError
from videodit.core.spec import Component
from videodit.parallel.local_shards import LocalShard, local, local_shards_of
from videodit.parallel.mesh import Mesh, MeshShape

T = TypeVar("T")

Losses = Mapping[str, Tensor]
"""One micro-batch's scalars: `loss`, and any more terms to log. None has a graph."""
MakeOptimizer = Callable[[list[dict[str, Any]]], Optimizer]
"""A function that builds an optimizer from groups of parameters."""


class Update(NamedTuple):
    """One optimizer step's figures: over the global batch, before clipping, alike on all ranks."""

    loss: float
    grad_norm: float
    max_abs_grad: float
    terms: Mapping[str, float] = {}

    @property
    def is_finite(self) -> bool:
        return all(map(math.isfinite, (self.loss, self.grad_norm, self.max_abs_grad)))


class Limits(NamedTuple):
    """The limits of a gradient. Each value is clipped first, and then the norm. 0 is no limit."""

    value: float
    norm: float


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
    def step_engine(
        self, model: nn.Module, make_optimizer: MakeOptimizer, mesh: Mesh, micro_batches: int
    ) -> "StepEngine":
        """Return the StepEngine that trains `model`, whose children are the loaded experts."""

    def _trainable(self, model: nn.Module, mesh: Mesh) -> list[LocalShard]:
        return [shard for shard in self.local_shards(model, mesh) if shard.tensor.requires_grad]


class DistributedStrategy(Strategy):
    """A strategy with a process for each device."""

    backend: Literal["auto", "nccl", "gloo"] = "auto"

    def backend_on(self, device: torch.device) -> str:
        if self.backend == "nccl" and device.type != "cuda":
            raise UserError("strategy.backend=nccl needs CUDA GPUs: use auto or gloo")
        return "nccl" if device.type == "cuda" and self.backend != "gloo" else "gloo"


class StepEngine:
    """Trains one model on one device. Each other strategy overrides the parts that it changes."""

    def __init__(self, optimizer: Optimizer, updated: Sequence[LocalShard], mesh: Mesh) -> None:
        """`updated` lists the tensors that the optimizer was given."""
        self.optimizer, self.updated, self.mesh = optimizer, updated, mesh
        self._is_last = True

    @contextmanager
    def micro_batch(self, last: bool) -> Iterator[None]:
        """Enclose one forward and backward pass. Replicas share gradients only after the last."""
        self._is_last = last
        yield

    def forward(self, loss_function: Callable[..., T], *arguments: Any) -> T:
        """Call the function that runs the model, inside whatever wraps the model."""
        return loss_function(*arguments)

    def backward(self, loss: Tensor) -> None:
        loss.backward()

    def clip_gradients(self, losses: Sequence[Losses], limits: Limits) -> None:
        """Measure the gradient over all ranks, and clip it. `losses` has one entry a pass."""
        gradients = {s: local(s.tensor.grad) for s in self.updated if s.tensor.grad is not None}
        # Chunk by chunk, since the CPU's norm of one long flat buffer loses digits.
        chunks = (c for s, gradient in gradients.items() if s.owned for c in s.chunks(gradient))
        owned = [chunk.values for chunk in chunks if chunk.region.size]
        sizes = [nn.utils.get_total_norm(owned), _largest_magnitude(owned)]
        if limits.value and gradients:
            torch._foreach_clamp_min_(list(gradients.values()), -limits.value)
            torch._foreach_clamp_max_(list(gradients.values()), limits.value)
        sizes.append(nn.utils.get_total_norm(owned) if limits.value else sizes[0])

        means, (norms, largest, clipped_norms) = self._all_gather(losses, sizes)
        self._update = Update(means.pop("loss"), math.hypot(*norms), max(largest), means)
        if self._update.is_finite and limits.norm:
            factor = limits.norm / (math.hypot(*clipped_norms) + 1e-6)
            if factor < 1:
                torch._foreach_mul_(list(gradients.values()), factor)

    def step(self, optimizer_step: Callable[[], Any]) -> Update:
        """Call `optimizer_step`, unless a loss or a gradient is not finite on some rank."""
        if self._update.is_finite:
            optimizer_step()
        return self._update

    def zero_grad(self) -> None:
        self.optimizer.zero_grad()

    def weights_changed(self) -> None:
        """Take note that something other than the optimizer has written to the weights."""

    def _all_gather(
        self, losses: Sequence[Losses], scalars: Sequence[Tensor]
    ) -> tuple[dict[str, float], list[tuple[float, ...]]]:
        """Return each term's mean over passes and ranks, and each scalar's value on every rank."""
        names = list(dict.fromkeys(name for each in losses for name in each))
        terms = ([each[name] for each in losses if name in each] for name in names)
        means = [torch.stack([term / len(own) for term in own]).sum() for own in terms]
        device = losses[0]["loss"].device
        # The step's one wait for the device.
        values = torch.stack([x.to(device) for x in (*means, *scalars)]).tolist()
        own = dict(zip(names, values, strict=False)), values[len(names) :]
        by_rank, sizes = zip(*self.mesh.world.all_gather(own), strict=True)
        found = {n: [each[n] for each in by_rank if n in each] for rank in by_rank for n in rank}
        return {n: sum(v) / len(v) for n, v in found.items()}, list(zip(*sizes, strict=True))


class LossModule(nn.Module):
    """The module that DDP and DeepSpeed wrap. Its forward pass is the method's whole loss."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, loss_function: Callable[[], T]) -> T:
        return loss_function()


def _largest_magnitude(tensors: list[Tensor]) -> Tensor:
    if not tensors or any(tensor.is_cuda for tensor in tensors):
        return nn.utils.get_total_norm(tensors, torch.inf)
    # On the CPU the infinity norm is not vectorised, and would take a tenth of nano's step.
    return torch.stack([end for tensor in tensors for end in tensor.aminmax()]).abs().max()


def allocate(model: nn.Module, device: torch.device) -> None:
    """Give meta parameters their storage. `to_empty` would also wipe buffers that no file holds."""
    for module in model.modules():
        for name, meta in module.named_parameters(recurse=False):
            if meta.is_meta:
                storage = torch.zeros(meta.shape, dtype=meta.dtype, device=device)
                setattr(module, name, nn.Parameter(storage, meta.requires_grad))
        for name, buffer in module.named_buffers(recurse=False):
            setattr(module, name, buffer.to(device))
