"""Where this process stands among a run's ranks, by what its launcher put in the environment."""

import os
from dataclasses import dataclass

from videodit.cluster import slurm
from videodit.core.errors import UserError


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
    host = os.environ.get("MASTER_ADDR") or ("127.0.0.1" if nodes == 1 else slurm.first_host())
    host = f"[{host}]" if ":" in host else host
    return f"tcp://{host}:{_number('MASTER_PORT') or slurm.port()}"


def _number(variable: str) -> int | None:
    text = os.environ.get(variable, "")
    if text and not text.isdecimal():
        raise UserError(f"{variable}={text} in the environment should be a whole number")
    return int(text) if text else None
