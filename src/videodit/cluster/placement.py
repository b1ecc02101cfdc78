"""Where this process stands among a run's ranks, and what it asks of Slurm."""

import os
import re
import subprocess
from dataclasses import dataclass

from videodit.core.errors import RunError, UserError


@dataclass(frozen=True)
class Launcher:
    """The torchrun or srun command that has started this process as one of `tasks`."""

    name: str
    task: int
    tasks: int
    local_task: int
    tasks_per_node: int | None

    @classmethod
    def detect(cls) -> "Launcher | None":
        """Return the launcher that the environment describes, or None if there is none."""
        if "RANK" in os.environ and "WORLD_SIZE" in os.environ:
            rank, size, local = (_number(key) or 0 for key in ("RANK", "WORLD_SIZE", "LOCAL_RANK"))
            return cls("torchrun", rank, size, local, _number("LOCAL_WORLD_SIZE"))
        # SLURM_NTASKS would not do: a batch script has it too, and starts no other task by itself.
        if (tasks := _number("SLURM_STEP_NUM_TASKS")) and not _in_interactive_shell():
            task, local = _number("SLURM_PROCID") or 0, _number("SLURM_LOCALID") or 0
            return cls("srun", task, tasks, local, tasks // (_number("SLURM_STEP_NUM_NODES") or 1))
        return None

    @property
    def starts_ranks(self) -> bool:
        """Whether each task is a rank. If not, each is a node, and starts that node's ranks."""
        return self.name == "torchrun" or self.tasks_per_node != 1


@dataclass(frozen=True)
class Placement:
    """The number of a run's ranks, this process's place among them, and where they meet."""

    devices: int
    """The number of ranks on each node."""
    nodes: int
    first_rank: int
    """This process's own rank or, if it has to start the node's ranks, the first of those."""
    local_rank: int | None
    """This process's rank on its node, or None if it has to start the node's ranks."""
    meeting_point: str | None
    """A torch.distributed `init_method`. None if any will do, since all ranks start here."""

    @property
    def world_size(self) -> int:
        return self.devices * self.nodes

    @classmethod
    def detect(cls, devices: int, nodes: int) -> "Placement":
        """Return this process's placement. Raise UserError if the launcher's counts differ."""
        launcher = Launcher.detect()
        if launcher and launcher.starts_ranks:
            if launcher.tasks != devices * nodes:
                raise UserError(
                    f"{launcher.name} started {launcher.tasks} ranks, but "
                    f"trainer.devices={devices} on trainer.num_nodes={nodes} makes "
                    f"{devices * nodes}: change either, or leave both keys at auto"
                )
            meeting = "env://" if launcher.name == "torchrun" else _meeting_point(nodes)
            return cls(devices, nodes, launcher.task, launcher.local_task, meeting)
        if launcher and launcher.tasks != nodes:
            raise UserError(
                f"srun started this on {launcher.tasks} nodes, and trainer.num_nodes={nodes}: "
                "change either, or leave the key at auto"
            )
        if nodes == 1:
            return cls(devices, nodes, 0, None, None)
        node = launcher.task if launcher else _number("NODE_RANK")
        given = launcher or {"MASTER_ADDR", "MASTER_PORT"} <= os.environ.keys()
        if node is None or node not in range(nodes) or not given:
            raise UserError(
                f"trainer.num_nodes={nodes} needs this command on every node: use slurm/launch.sh "
                f"or torchrun, or set MASTER_ADDR, MASTER_PORT and NODE_RANK (0 to {nodes - 1})"
            )
        return cls(devices, nodes, node * devices, None, _meeting_point(nodes))


def is_first_task() -> bool:
    """Return False in all but one of the processes that torchrun or srun has started."""
    launcher = Launcher.detect()
    return launcher is None or launcher.task == 0


def fill_counts(devices: int | None, nodes: int | None, gpus: int) -> tuple[int, int]:
    """Return the devices on each node and the nodes, filling in a count that is None.

    Such a count follows the launcher. Without one, the run has every GPU of this one node.
    """
    launcher = Launcher.detect()
    if launcher and launcher.starts_ranks:
        devices = devices or launcher.tasks_per_node or max(1, launcher.tasks // (nodes or 1))
        return devices, nodes or max(1, launcher.tasks // devices)
    return devices or max(1, gpus), nodes or (launcher.tasks if launcher else 1)


def _in_interactive_shell() -> bool:
    """Return whether this was typed into `srun --pty bash`, whose other tasks do not run it.

    The tasks of an srun from that shell inherit the variable, but have no terminal.
    """
    if "SLURM_PTY_PORT" not in os.environ or _number("SLURM_TASK_PID") == os.getpid():
        return False
    import psutil

    return psutil.Process().terminal() is not None


def _meeting_point(nodes: int) -> str:
    host = os.environ.get("MASTER_ADDR") or ("127.0.0.1" if nodes == 1 else None)
    if host is None:
        host = _run("scontrol", "show", "hostnames", os.environ["SLURM_STEP_NODELIST"]).split()[0]
    if not (port := _number("MASTER_PORT")):
        # One that differs between the jobs on a node, below those that Linux hands out.
        job, step = (int(os.environ.get(name, 0)) for name in ("SLURM_JOB_ID", "SLURM_STEP_ID"))
        port = 20000 + (job + 1009 * step) % 12000
    return f"tcp://[{host}]:{port}" if ":" in host else f"tcp://{host}:{port}"


def _number(variable: str) -> int | None:
    text = os.environ.get(variable, "")
    if text and not text.isdecimal():
        raise UserError(f"{variable}={text} in the environment should be a whole number")
    return int(text) if text else None


def job_id() -> str | None:
    """Return the id of this Slurm job, or None outside one.

    In an array it is the id of this one task, since the last task's plain id stands for them all.
    """
    if array := os.environ.get("SLURM_ARRAY_JOB_ID"):
        return f"{array}_{os.environ['SLURM_ARRAY_TASK_ID']}"
    return os.environ.get("SLURM_JOB_ID")


def was_requeued() -> bool:
    return os.environ.get("SLURM_RESTART_COUNT", "0") != "0"


def job_state(job: str) -> str | None:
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
