"""Where this process stands among a run's ranks, by what its launcher put in the environment."""

import os
from dataclasses import dataclass

from videodit.cluster import slurm
from videodit.core.errors import UserError


@dataclass(frozen=True)
class Launcher:
    """torchrun or srun, which has started this process as one of `tasks`."""

    name: str
    task: int
    tasks: int
    local_task: int
    tasks_per_node: int | None

    @classmethod
    def detect(cls) -> "Launcher | None":
        if "RANK" in os.environ and "WORLD_SIZE" in os.environ:
            ids = (_number(name) or 0 for name in ("RANK", "WORLD_SIZE", "LOCAL_RANK"))
            return cls("torchrun", next(ids), next(ids), next(ids), _number("LOCAL_WORLD_SIZE"))
        # SLURM_NTASKS would not do: a batch script has it too, and starts no other task by itself.
        if tasks := _number("SLURM_STEP_NUM_TASKS"):
            task, local = _number("SLURM_PROCID") or 0, _number("SLURM_LOCALID") or 0
            return cls("srun", task, tasks, local, tasks // (_number("SLURM_STEP_NUM_NODES") or 1))
        return None

    @property
    def starts_ranks(self) -> bool:
        """If not, it has started one process on each node, and that one starts the node's ranks."""
        return self.name == "torchrun" or self.tasks_per_node != 1


@dataclass(frozen=True)
class Placement:
    devices: int
    """Ranks on each node."""
    nodes: int
    first_rank: int
    """This process's own rank or, if it has to start the node's ranks, the first of those."""
    local_rank: int | None
    """None if this process has to start the node's ranks."""
    meeting_point: str | None
    """A torch.distributed `init_method`. None if any will do, since all ranks start here."""

    @property
    def world_size(self) -> int:
        return self.devices * self.nodes

    @classmethod
    def detect(cls, devices: int, nodes: int) -> "Placement":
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
    """What was left open follows the launcher, and without one it is every GPU of this node."""
    launcher = Launcher.detect()
    if launcher and launcher.starts_ranks:
        devices = devices or launcher.tasks_per_node or max(1, launcher.tasks // (nodes or 1))
        return devices, nodes or max(1, launcher.tasks // devices)
    return devices or max(1, gpus), nodes or (launcher.tasks if launcher else 1)


def _meeting_point(nodes: int) -> str:
    host = os.environ.get("MASTER_ADDR") or ("127.0.0.1" if nodes == 1 else slurm.first_host())
    host = f"[{host}]" if ":" in host else host
    return f"tcp://{host}:{_number('MASTER_PORT') or slurm.port()}"


def _number(variable: str) -> int | None:
    text = os.environ.get(variable, "")
    if text and not text.isdecimal():
        raise UserError(f"{variable}={text} in the environment should be a whole number")
    return int(text) if text else None
