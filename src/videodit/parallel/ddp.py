"""A whole copy of the model on every device, with averaged gradients."""

import warnings
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, ClassVar, TypeVar

import torch
from torch import nn
from torch.optim import Optimizer

from videodit.parallel.holdings import Holding
from videodit.parallel.learner import Learner, Through
from videodit.parallel.mesh import Mesh, MeshShape
from videodit.parallel.plan import DistributedPlan, MakeOptimizer

T = TypeVar("T")


class DataParallel(DistributedPlan):
    label: ClassVar[str] = "ddp"

    def mesh_shape(self, devices: int, num_nodes: int) -> MeshShape:
        return MeshShape(replicate=devices * num_nodes)

    def learner(
        self, model: nn.Module, make_optimizer: MakeOptimizer, mesh: Mesh, micro_batches: int
    ) -> Learner:
        updated = self._trainable(model, mesh)
        optimizer = make_optimizer([{"params": [holding.tensor for holding in updated]}])
        return _Replicated(optimizer, updated, mesh, model)


class _Replicated(Learner):
    def __init__(
        self, optimizer: Optimizer, updated: Sequence[Holding], mesh: Mesh, model: nn.Module
    ) -> None:
        super().__init__(optimizer, updated, mesh)
        # The option that replaces it is missing from torch 2.11.
        warnings.filterwarnings("ignore", "`broadcast_buffers` is deprecated")
        through = Through(model)
        frozen = [name for name, p in through.named_parameters() if not p.requires_grad]
        through._ddp_params_and_buffers_to_ignore = frozen  # type: ignore[assignment]  # they may be on the host
        self._wrapper = nn.parallel.DistributedDataParallel(
            through,
            broadcast_buffers=False,
            init_sync=False,  # every rank has loaded the same weights
            gradient_as_bucket_view=True,
            find_unused_parameters=len(list(model.children())) > 1,  # the idle expert's
        )

    def run(self, forward: Callable[[], T]) -> T:
        return self._wrapper(forward) if torch.is_grad_enabled() else forward()

    def _micro_batch(self, last: bool) -> AbstractContextManager[Any]:
        return nullcontext() if last else self._wrapper.no_sync()
