"""Running a sweep's jobs through submitit.

Nothing heavy is imported here, so that a job listens for signals as soon as it starts.
"""

import os
import signal
import time
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from videodit.cluster import placement
from videodit.config.compose import compose
from videodit.core import signals
from videodit.core.console import console, counted
from videodit.core.errors import RunError
from videodit.sweeps.parse import Submitit

if TYPE_CHECKING:
    from videodit.training.train import TrainResult

_POLL_SECONDS = 5.0
_FOR_ANY_CLUSTER = {
    "cpus_per_task", "gpus_per_node", "mem_gb", "name", "nodes", "stderr_to_stdout",
    "tasks_per_node", "timeout_min",
}  # fmt: skip


def submit_and_wait(
    jobs: list[list[str]], launcher: Submitit, root: Path
) -> Iterator["TrainResult | str"]:
    """Submit the jobs, and yield each one's result or what went wrong.

    The jobs go on if this process ends.
    """
    import submitit
    from submitit.core.utils import FailedJobError, UncompletedJobError

    settings = dict(launcher.settings)
    logs = Path(settings.pop("submitit_folder") or root / ".submitit" / "%j")
    settings = {k if k in _FOR_ANY_CLUSTER else f"slurm_{k}": v for k, v in settings.items()}
    try:
        executor = submitit.AutoExecutor(logs, cluster=launcher.cluster)
        executor.update_parameters(**settings, slurm_srun_args=["--kill-on-bad-exit=1"])
        submitted = executor.map_array(_run_job, jobs, [Path.cwd()] * len(jobs))
    except RuntimeError as error:
        raise RunError(f"the sweep could not be submitted: {error}") from None
    ids = " ".join(job.job_id for job in submitted)
    console.print(f"Submitted {counted(len(jobs), 'job')} ({ids}), with logs in {logs.parent}")
    for job in submitted:
        first = job.task(0) if job.num_tasks > 1 else job
        while not first.paths.result_pickle.exists():
            # submitit would ask Slurm's accounting, which may be off.
            is_slurm = launcher.cluster == "slurm"
            has_ended = placement.job_state(job.job_id) == "" if is_slurm else job.done()
            if has_ended:
                break
            time.sleep(_POLL_SECONDS)
        try:
            if not first.paths.result_pickle.exists():
                time.sleep(_POLL_SECONDS)  # a shared file system may show it late
            if not first.paths.result_pickle.exists():
                raise UncompletedJobError
            result = first.result()
            first.paths.submitted_pickle.unlink(missing_ok=True)  # its overrides may be signed
            yield result
        except (FailedJobError, UncompletedJobError):
            yield f"job {job.job_id} did not finish: see {first.paths.stderr}"


def _run_job(overrides: list[str], folder: Path) -> "TrainResult":
    """Train inside a submitit job.

    It replaces submitit's signal handlers, which would requeue without saving and ignore SIGTERM.
    """
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    with signals.catching(signals.REQUEUEING):
        os.chdir(folder)
        config = compose(overrides)
        from videodit.training.train import train

        return train(config)
