"""What a run asks of Slurm."""

import os
import subprocess

from videodit.core.errors import RunError


def job_id() -> str | None:
    """In an array, that of the one task: the plain id of its last task stands for all of them."""
    if array := os.environ.get("SLURM_ARRAY_JOB_ID"):
        return f"{array}_{os.environ['SLURM_ARRAY_TASK_ID']}"
    return os.environ.get("SLURM_JOB_ID")


def was_requeued() -> bool:
    return os.environ.get("SLURM_RESTART_COUNT", "0") != "0"


def first_host() -> str:
    return _run("scontrol", "show", "hostnames", os.environ["SLURM_STEP_NODELIST"]).split()[0]


def port() -> int:
    """Differs between jobs that share a node, and lies below the ports that Linux hands out."""
    job, step = (int(os.environ.get(name, 0)) for name in ("SLURM_JOB_ID", "SLURM_STEP_ID"))
    return 20000 + (job + 1009 * step) % 12000


def state(job: str) -> str | None:
    """Such as RUNNING; empty if the job has left the queue, and None if Slurm does not answer."""
    try:
        return _run("squeue", "--noheader", "--format=%T", f"--jobs={job}").strip()
    except RunError as error:
        return "" if "Invalid job id" in str(error) else None


def requeue(job: str) -> None:
    _run("scontrol", "requeue", job)


def _run(*command: str) -> str:
    try:
        done = subprocess.run(command, capture_output=True, text=True, timeout=60, check=False)
    except (OSError, subprocess.TimeoutExpired) as error:
        raise RunError(f"`{' '.join(command)}` failed ({error})") from None
    if done.returncode:
        raise RunError(f"`{' '.join(command)}` failed ({done.stderr.strip() or done.returncode})")
    return done.stdout
