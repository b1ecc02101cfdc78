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
TEACHER = "teacher"


@dataclass(frozen=True)
class Role:
    """A role's defaults, which the config's `roles` section changes."""

    trains: bool
    quantized: bool
    starts_as: str | None = None
    """The role whose model and initial weights it takes. None is the config's `model` as it is."""
    every_expert: bool | None = None
    """Whether it runs those that the run does not train. None is for true only if it is frozen."""


class Method(Component):
    def roles(self) -> dict[str, Role]:
        """Each role gets a denoiser of its own and, if it trains, an optimizer."""
        return {STUDENT: Role(trains=True, quantized=True)}

    @property
    def needs_videos(self) -> bool:
        """Otherwise `data.train` may be prompts, whose latents are zeros of the right shape."""
        return True

    @property
    def guidance_prompt(self) -> str | None:
        """If it guides a role: the text to steer away from, which arrives as `Batch.negative`."""
        return None

    @property
    def shortens_sampling(self) -> bool:
        """Whether the student is meant to sample in fewer steps than its teacher."""
        return False

    def check(self, windows: Mapping[str, SigmaWindow]) -> None:
        """Refuse settings that do not fit these, which are those of the experts that train."""

    def check_task(self, task: Task, with_sound: bool) -> None:
        """Likewise for the task."""

    def updates(self, step: int) -> Sequence[str]:
        """The roles whose optimizers step at this step, in order."""
        return [STUDENT]

    @abstractmethod
    def loss(
        self, role: str, denoisers: Mapping[str, Denoiser], task: Task, batch: Batch
    ) -> Tensor:
        """A micro-batch's mean. The Plan calls `backward`. Draw only from `batch.slots`."""
