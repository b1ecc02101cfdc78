"""What a run asks of Slurm."""

import os
import re
import subprocess

from videodit.core.errors import RunError


def job_id() -> str | None:
    """Return the id of this Slurm job, or None outside one.

    In an array it is the id of this one task, since the last task's plain id stands for them all.
    """
    if array := os.environ.get("SLURM_ARRAY_JOB_ID"):
        return f"{array}_{os.environ['SLURM_ARRAY_TASK_ID']}"
    return os.environ.get("SLURM_JOB_ID")


def was_requeued() -> bool:
    return os.environ.get("SLURM_RESTART_COUNT", "0") != "0"


def first_host() -> str:
    return _run("scontrol", "show", "hostnames", os.environ["SLURM_STEP_NODELIST"]).split()[0]


def port() -> int:
    """Return a port that differs between jobs on a node, below those that Linux hands out."""
    job, step = (int(os.environ.get(name, 0)) for name in ("SLURM_JOB_ID", "SLURM_STEP_ID"))
    return 20000 + (job + 1009 * step) % 12000


def state(job: str) -> str | None:
    """Return a job's state, such as RUNNING.

    It is empty if the job has left the queue, and None if Slurm does not answer.
    """
    try:
        return _run("squeue", "--noheader", "--format=%T", f"--jobs={job}").strip()
    except RunError as error:
        return "" if "Invalid job id" in str(error) else None


def is_preempted(job: str) -> bool:
    """Return whether Slurm has chosen this launch of the job for preemption."""
    try:
        return bool(re.search(r"\sPreemptTime=\d", _run("scontrol", "show", "job", job)))
    except RunError:
        return False


def requeue(job: str) -> None:
    _run("scontrol", "requeue", job)


def forbid_requeue(job: str) -> None:
    _run("scontrol", "update", f"JobId={job}", "Requeue=0")


def _run(*command: str) -> str:
    try:
        done = subprocess.run(command, capture_output=True, text=True, timeout=60, check=False)
    except (OSError, subprocess.TimeoutExpired) as error:
        raise RunError(f"`{' '.join(command)}` failed ({error})") from None
    if done.returncode:
        raise RunError(f"`{' '.join(command)}` failed ({done.stderr.strip() or done.returncode})")
    return done.stdout
