"""The Method seam: which models take part, which of them learn at a step, and from what loss."""

from abc import abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from torch import Tensor

from videodit.core.batch import Batch
from videodit.core.spec import Component
from videodit.models.denoiser import Denoiser
from videodit.models.family import SigmaWindow
from videodit.tasks.task import Task

STUDENT = "student"
"""The role that is validated and exported. Every method has it."""


@dataclass(frozen=True)
class Role:
    trains: bool
    quantized: bool


class Method(Component):
    def roles(self) -> dict[str, Role]:
        """Each role gets a denoiser of its own and, if it trains, an optimizer."""
        return {STUDENT: Role(trains=True, quantized=True)}

    def check(self, windows: Mapping[str, SigmaWindow]) -> None:
        """Refuse settings that do not fit these, which are those of the experts that train."""

    def updates(self, step: int) -> Sequence[str]:
        """The roles whose optimizers step at this step, in order."""
        return [STUDENT]

    @abstractmethod
    def loss(
        self, role: str, denoisers: Mapping[str, Denoiser], task: Task, batch: Batch
    ) -> Tensor:
        """A micro-batch's mean. The Plan calls `backward`. Draw only from `batch.slots`."""
