"""The guard against a Slurm job that never gets further, and so would requeue for ever."""

from signal import Signals

from videodit.cluster import placement
from videodit.core import signals
from videodit.core.errors import RunError
from videodit.files.store import Store

IDLE = ".idle-launches"
_MOST = 3


def count_idle_launch(folder: Store, cause: Signals, position: str, lacking: str) -> None:
    """Note that a launch was stopped at the `position` where it began, which is one word.

    Raise RunError if that has happened too often in a row. `lacking` says what they did not do.
    """
    if cause in signals.REQUEUEING and placement.job_id():
        idle = [*(folder.read(IDLE) or b"").split(), position.encode()][-_MOST:]
        is_stuck = idle.count(idle[-1]) == _MOST
        folder.write(IDLE, b"" if is_stuck else b" ".join(idle))
        if is_stuck:
            raise RunError(
                f"{_MOST} launches in a row were stopped before they {lacking}, so the job is not "
                "requeued: submit it with a longer time limit"
            )
