"""One process on one device, with gradient accumulation."""

from typing import ClassVar

from torch import nn

from videodit.core.errors import UserError
from videodit.parallel.learner import Learner
from videodit.parallel.mesh import Mesh, MeshShape
from videodit.parallel.plan import MakeOptimizer, Plan


class SingleDevice(Plan):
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
        return Learner(make_optimizer([{"params": [h.tensor for h in updated]}]), updated, mesh)
