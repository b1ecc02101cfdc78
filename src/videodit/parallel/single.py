"""One process on one device, with gradient accumulation."""

from typing import ClassVar

from torch import nn

from videodit.core.errors import UserError
from videodit.parallel.learner import Learner
from videodit.parallel.mesh import Mesh, MeshShape
from videodit.parallel.strategy import MakeOptimizer, Strategy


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

    def learner(
        self, model: nn.Module, make_optimizer: MakeOptimizer, mesh: Mesh, micro_batches: int
    ) -> Learner:
        updated = self._trainable(model, mesh)
        optimizer = make_optimizer([{"params": [shard.tensor for shard in updated]}])
        return Learner(optimizer, updated, mesh)
