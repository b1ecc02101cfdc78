"""Saving at one step on all ranks when a signal has reached any of them, and asking to go on."""

from signal import Signals
from typing import Any

from videodit.cluster import slurm
from videodit.cluster.world import World
from videodit.core import signals
from videodit.core.batch import Batch
from videodit.core.console import console, warn
from videodit.core.errors import RunError
from videodit.training.callbacks.base import RunCallback
from videodit.training.callbacks.checkpoint import Checkpointing
from videodit.training.module import VideoModule


class Preemption(RunCallback):
    """Runs after the other callbacks, so that the step is complete."""

    def __init__(self, saving: Checkpointing) -> None:
        self._saving = saving

    def before_training(self, module: VideoModule) -> None:
        self._stop_if_asked(module)

    def after_step(
        self, module: VideoModule, metrics: dict[str, Any], batches: list[Batch]
    ) -> None:
        self._stop_if_asked(module)

    def _stop_if_asked(self, module: VideoModule) -> None:
        if cause := module.launch.stop_signal():
            console.print(f"{cause.name}: saving and stopping at step {module.step}.")
            self._saving.save(module)
            self._saving.wait()
            raise signals.Stopped(cause)


def conclude(cause: Signals, requeue: bool, world: World) -> BaseException:
    """Requeue the job if that is what the signal means, and return what ends the process."""
    # A cancellation may have come while the run was saving.
    cause = signals.strongest({cause}.union(*world.share(signals.received()))) or cause
    if cause == Signals.SIGINT:
        return KeyboardInterrupt()
    wanted = requeue and cause in signals.REQUEUEING
    return signals.Stopped(cause, requeued=world.on_first(lambda: wanted and _requeue()))


def _requeue() -> bool:
    job = slurm.job_id()
    if job is None or slurm.state(job) in ("CANCELLED", "COMPLETING"):
        return False
    try:
        console.print(f"Requeueing job {job}.")
        slurm.requeue(job)
    except RunError as error:
        warn(f"{error}: submit the same command again to resume")
        return False
    return True
