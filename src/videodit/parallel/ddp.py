"""A whole copy of the model on one device, or on every device with averaged gradients."""

import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any, ClassVar, TypeVar

from torch import nn
from torch.optim import Optimizer

from videodit.core.errors import UserError
from videodit.parallel.local_shards import LocalShard
from videodit.parallel.mesh import Mesh, MeshShape
from videodit.parallel.strategy import (
    DistributedStrategy,
    LossModule,
    MakeOptimizer,
    StepEngine,
    Strategy,
)

T = TypeVar("T")


class SingleDevice(Strategy):
    """`strategy=single`: one process on one device."""

    label: ClassVar[str] = "single"

    def mesh_shape(self, devices: int, num_nodes: int) -> MeshShape:
        if devices != 1 or num_nodes != 1:
            raise UserError(
                "strategy=single runs on one device: use strategy=fsdp or strategy=ddp, or "
                "trainer.devices=1 trainer.num_nodes=1"
            )
        return MeshShape()

    def step_engine(
        self, model: nn.Module, make_optimizer: MakeOptimizer, mesh: Mesh, micro_batches: int
    ) -> StepEngine:
        updated = self._trainable(model, mesh)
        optimizer = make_optimizer([{"params": [shard.tensor for shard in updated]}])
        return StepEngine(optimizer, updated, mesh)


class DataParallel(DistributedStrategy):
    """`strategy=ddp`: torch's DistributedDataParallel."""

    label: ClassVar[str] = "ddp"

    def mesh_shape(self, devices: int, num_nodes: int) -> MeshShape:
        return MeshShape(replicate=devices * num_nodes)

    def step_engine(
        self, model: nn.Module, make_optimizer: MakeOptimizer, mesh: Mesh, micro_batches: int
    ) -> StepEngine:
        updated = self._trainable(model, mesh)
        optimizer = make_optimizer([{"params": [shard.tensor for shard in updated]}])
        return _Replicated(optimizer, updated, mesh, model)


class _Replicated(StepEngine):
    def __init__(
        self, optimizer: Optimizer, updated: Sequence[LocalShard], mesh: Mesh, model: nn.Module
    ) -> None:
        super().__init__(optimizer, updated, mesh)
        # The option that replaces it is missing from torch 2.11.
        warnings.filterwarnings("ignore", "`broadcast_buffers` is deprecated")
        wrapped = LossModule(model)
        frozen = [name for name, p in wrapped.named_parameters() if not p.requires_grad]
        # Frozen weights may be on the host.
        wrapped._ddp_params_and_buffers_to_ignore = frozen  # type: ignore[assignment]
        self._ddp = nn.parallel.DistributedDataParallel(
            wrapped,
            broadcast_buffers=False,
            init_sync=False,  # every rank has loaded the same weights
            gradient_as_bucket_view=True,
            find_unused_parameters=len(list(model.children())) > 1,  # the idle expert's
        )

    @contextmanager
    def micro_batch(self, last: bool) -> Iterator[None]:
        with nullcontext() if last else self._ddp.no_sync():
            yield

    def forward(self, loss_function: Callable[..., T], *arguments: Any) -> T:
        return self._ddp(partial(loss_function, *arguments))
