"""What follows the save when a signal has stopped a run: requeueing the job, or exiting."""

from signal import Signals

from videodit.cluster import placement
from videodit.cluster.world import World
from videodit.core import signals
from videodit.core.console import console, warn
from videodit.core.errors import RunError
from videodit.training.module import VideoModule

MAX_IDLE_LAUNCHES = 3
_IDLE = ".idle-launches"


def check_progress(module: VideoModule, cause: Signals) -> None:
    """Fail a job whose start-up outlasts its time limit, which would requeue for ever."""
    store, step = module.launch.folder.store, module.step
    if cause in signals.REQUEUEING and placement.job_id() and step == module.launch.start.step:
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
    cause = signals.strongest({cause}.union(*world.all_gather(signals.received()))) or cause
    if cause == Signals.SIGINT:
        return KeyboardInterrupt()
    return signals.Stopped(cause, requeued=world.on_rank_zero(lambda: _requeue(cause, requeue)))


def _requeue(cause: Signals, wanted: bool) -> bool:
    job = placement.job_id()
    if job is None or placement.state(job) in ("CANCELLED", "COMPLETING"):
        return False
    # Before 24.05, Slurm takes a preempted job that exits in its grace time to have just ended.
    if cause not in signals.REQUEUEING and not placement.is_preempted(job):
        return False
    try:
        if wanted:
            console.print(f"Requeueing job {job}.")
            placement.requeue(job)
        elif cause not in signals.REQUEUEING:  # or the batch script would requeue it
            placement.forbid_requeue(job)
    except RunError as error:
        warn(f"{error}: submit the same command again to resume")
        return False
    return wanted
