"""What one start of a run has to work with. Callbacks find it at `pl_module.launch`."""

from dataclasses import dataclass, field
from typing import Any

from videodit.cluster.world import World
from videodit.config.specs import Config
from videodit.core import signals
from videodit.core.device import Compute
from videodit.parallel.mesh import Mesh
from videodit.runs.folder import RunFolder
from videodit.runs.resume import StartPoint
from videodit.training.loggers import Journal


@dataclass(frozen=True)
class RunContext:
    """The device, the ranks, the folder and the starting point of one start of a run."""

    config: Config
    compute: Compute
    mesh: Mesh
    folder: RunFolder
    journal: Journal
    start: StartPoint
    samples: int
    data_fingerprint: list[str]
    models: dict[str, dict[str, Any]]
    """Each expert's diffusers config."""
    code: dict[str, str] = field(default_factory=dict)
    """The digests of the user's own classes."""
    callbacks: list[str] = field(default_factory=list)
    """The names of the callbacks that the user has added."""
    checkpointing_level: float | None = None
    """What `trainer.activation_checkpointing=auto` has chosen, or None under another mode."""
    under_own_trainer: bool = False
    """Whether the Trainer is the user's, and not that of `videodit.train`."""

    @property
    def world(self) -> World:
        return self.mesh.world

    def stop_if_asked(self) -> None:
        """Raise `Stopped` on all ranks if a signal has reached any. All ranks must call it."""
        if cause := signals.strongest(set().union(*self.world.all_gather(signals.received()))):
            raise signals.Stopped(cause)
