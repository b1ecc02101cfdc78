"""Stopping all ranks at one step when a signal has reached any of them, and asking to go on."""

from signal import Signals
from typing import Any

from videodit.cluster import slurm
from videodit.cluster.world import World
from videodit.core import signals
from videodit.core.batch import Batch
from videodit.core.console import console, warn
from videodit.core.errors import RunError
from videodit.training.callbacks.base import RunCallback
from videodit.training.module import VideoModule

MAX_IDLE_LAUNCHES = 3
_IDLE = ".idle-launches"


class Preemption(RunCallback):
    """Runs after the other callbacks, so that the step is complete."""

    def before_training(self, module: VideoModule) -> None:
        module.launch.stop_if_asked()

    def after_step(
        self, module: VideoModule, metrics: dict[str, Any], batches: list[Batch]
    ) -> None:
        module.launch.stop_if_asked()


def check_progress(module: VideoModule, cause: Signals) -> None:
    """A job whose start-up outlasts its time limit would otherwise requeue itself for ever."""
    store, step = module.launch.folder.store, module.step
    if cause in signals.REQUEUEING and slurm.job_id() and step == module.launch.start.step:
        idle = [*(store.read(_IDLE) or b"").split(), b"%d" % step][-MAX_IDLE_LAUNCHES:]
        stuck = idle.count(idle[-1]) == MAX_IDLE_LAUNCHES
        store.write(_IDLE, b"" if stuck else b" ".join(idle))
        if stuck:
            raise RunError(
                f"{MAX_IDLE_LAUNCHES} launches in a row were stopped before they got past step "
                f"{step}, so the job is not requeued: submit it with a longer time limit"
            )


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
