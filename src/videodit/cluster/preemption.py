"""What follows the save when a signal has stopped a job: requeueing it, or exiting."""

from collections.abc import Iterator
from contextlib import contextmanager
from signal import Signals

from videodit.cluster import placement
from videodit.cluster.world import World
from videodit.core import signals
from videodit.core.console import console, warn
from videodit.core.errors import RunError


def conclude(cause: Signals, requeue: bool, world: World) -> BaseException:
    """Requeue the job if that is what the signal means, and return what ends the process."""
    # A cancellation may have come while the run was saving.
    cause = signals.strongest({cause}.union(*world.all_gather(signals.received()))) or cause
    if cause == Signals.SIGINT:
        return KeyboardInterrupt()
    return signals.Stopped(cause, requeued=world.on_rank_zero(lambda: _requeue(cause, requeue)))


@contextmanager
def requeueing(requeue: bool) -> Iterator[None]:
    """Stop at once on a requeueing signal, and requeue the job.

    It is for work whose files appear whole or not at all, and that goes on from those.
    """
    with signals.catching(signals.REQUEUEING):
        try:
            with signals.interrupting():
                yield
        except signals.Stopped as stopped:
            raise conclude(stopped.cause, requeue, World()) from None


def requeue_alone(wanted: bool) -> bool:
    """Requeue any job from one rank, which ends the others, and return whether that was done."""
    return _requeue(Signals.SIGUSR1, wanted)


def _requeue(cause: Signals, wanted: bool) -> bool:
    job = placement.job_id()
    if job is None or placement.job_state(job) in ("CANCELLED", "COMPLETING"):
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
