"""What one start of a run has to work with. Callbacks find it at `pl_module.launch`."""

from dataclasses import dataclass
from typing import Any

from videodit.cluster.world import World
from videodit.config.specs import Config
from videodit.core import signals
from videodit.core.device import Compute
from videodit.parallel.mesh import Mesh
from videodit.runs.folder import RunFolder
from videodit.runs.resume import Start
from videodit.training.journal import Journal


@dataclass(frozen=True)
class Launch:
    config: Config
    compute: Compute
    mesh: Mesh
    folder: RunFolder
    journal: Journal
    start: Start
    samples: int
    data_fingerprint: list[str]
    models: dict[str, dict[str, Any]]
    """Each expert's diffusers config."""

    @property
    def world(self) -> World:
        return self.mesh.world

    def stop_if_asked(self) -> None:
        """All ranks must call it, and all raise `Stopped` if a signal has reached any of them."""
        if cause := signals.strongest(set().union(*self.world.share(signals.received()))):
            raise signals.Stopped(cause)
