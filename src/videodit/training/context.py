"""What one start of a run has to work with. Callbacks find it at `pl_module.context`."""

from dataclasses import dataclass, field
from signal import Signals
from typing import Any

from videodit.cluster import placement
from videodit.cluster.world import World
from videodit.config.specs import Config
from videodit.core import signals
from videodit.core.device import Compute
from videodit.core.errors import RunError
from videodit.parallel.mesh import Mesh
from videodit.runs.folder import RunFolder
from videodit.runs.resume import StartPoint
from videodit.training.loggers import JsonlLogger

_MAX_IDLE_LAUNCHES = 3
_IDLE = ".idle-launches"


@dataclass(frozen=True)
class RunContext:
    """The device, the ranks, the folder and the starting point of one start of a run."""

    config: Config
    compute: Compute
    mesh: Mesh
    folder: RunFolder
    logger: JsonlLogger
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

    def check_progress(self, step: int, cause: Signals) -> None:
        """Fail a job whose start-up outlasts its time limit, which would requeue for ever."""
        store = self.folder.store
        if cause in signals.REQUEUEING and placement.job_id() and step == self.start.step:
            idle = [*(store.read(_IDLE) or b"").split(), b"%d" % step][-_MAX_IDLE_LAUNCHES:]
            stuck = idle.count(idle[-1]) == _MAX_IDLE_LAUNCHES
            store.write(_IDLE, b"" if stuck else b" ".join(idle))
            if stuck:
                raise RunError(
                    f"{_MAX_IDLE_LAUNCHES} launches in a row were stopped before they got past "
                    f"step {step}, so the job is not requeued: submit it with a longer time limit"
                )
