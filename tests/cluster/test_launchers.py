import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from lightning.pytorch import Callback

import videodit
from tests.support.layouts import assert_same_training, free_port
from tests.support.runs import ROOT, SMALL, callback, exit_code, listing, start_in_child, train
from videodit import UserError
from videodit.cluster import world
from videodit.cluster.placement import Placement

SRUN = {"SLURM_STEP_NUM_TASKS": "8", "SLURM_STEP_NUM_NODES": "2", "SLURM_PROCID": "5"}
SRUN |= {"SLURM_LOCALID": "1", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "1234"}
TORCHRUN = {"RANK": "5", "WORLD_SIZE": "8", "LOCAL_RANK": "1", "LOCAL_WORLD_SIZE": "4"}
ONE_TASK_A_NODE = SRUN | {"SLURM_STEP_NUM_TASKS": "2", "SLURM_PROCID": "1"}


def placement(monkeypatch, environment, *overrides):
    for name, value in environment.items():
        monkeypatch.setenv(name, value)
    trainer = videodit.compose(["strategy=fsdp", "trainer.accelerator=cpu", *overrides]).trainer
    return Placement.detect(trainer.devices, trainer.num_nodes)


@pytest.mark.parametrize(
    ("environment", "overrides", "expected"),
    [
        (SRUN, [], Placement(4, 2, 5, 1, "tcp://127.0.0.1:1234")),
        (SRUN | TORCHRUN | {"RANK": "6"}, [], Placement(4, 2, 6, 1, "env://")),
        (ONE_TASK_A_NODE, ["trainer.devices=4"], Placement(4, 2, 4, None, "tcp://127.0.0.1:1234")),
        ({"SLURM_NTASKS": "8", "SLURM_PROCID": "0"}, [], Placement(1, 1, 0, None, None)),
    ],
)
def test_ranks_follow_the_launcher(monkeypatch, environment, overrides, expected):
    assert placement(monkeypatch, environment, *overrides) == expected


@pytest.mark.parametrize(
    ("environment", "override", "message"),
    [
        (TORCHRUN, "trainer.devices=3", "torchrun started 8 ranks"),
        (ONE_TASK_A_NODE, "trainer.num_nodes=3", "srun started this on 2 nodes"),
        ({}, "trainer.num_nodes=2", "MASTER_ADDR, MASTER_PORT and NODE_RANK"),
    ],
)
def test_counts_that_would_leave_ranks_waiting_are_refused(
    monkeypatch, environment, override, message
):
    with pytest.raises(UserError, match=message):
        placement(monkeypatch, environment, override)


@pytest.mark.parametrize(("rank", "to_first"), [(0, "127.0.0.1"), (1, "192.0.2.2")])
def test_gloo_takes_the_interface_that_reaches_the_other_nodes(monkeypatch, rank, to_first):
    """The first node's name resolves to loopback on that node. No socket is opened here."""
    own = f"192.0.2.{rank + 1}"
    routes = {"first": to_first, "192.0.2.2": own}
    addresses = {"lo": "127.0.0.1", "docker0": "198.51.100.1", "ib0": own}
    listed = {name: [SimpleNamespace(address=address)] for name, address in addresses.items()}
    monkeypatch.setattr(world, "_own_address_towards", routes.get)
    monkeypatch.setattr("psutil.net_if_addrs", lambda: listed)
    store, found = torch.distributed.HashStore(), Placement(1, 2, rank, 0, "tcp://first:1")
    if rank == 0:
        store.set(world._LAST_ADDRESS, "192.0.2.2")
    assert world.interface_to_others(found, store) == "ib0"
    assert store.get(world._LAST_ADDRESS) == b"192.0.2.2"


def test_strategy_single_is_refused_under_a_launcher(monkeypatch):
    for name, value in TORCHRUN.items():
        monkeypatch.setenv(name, value)
    with pytest.raises(UserError, match="would train alone on each"):
        train("run")


class RunOutOfMemory(Callback):
    def on_train_batch_start(self, trainer, module, batch, index):
        if trainer.is_global_zero and module.config.optim.lr == 1:
            raise torch.OutOfMemoryError


@pytest.mark.ci
def test_a_sweep_under_srun_goes_on_after_a_shared_failure_but_not_after_one_ranks():
    sweep = [
        *SMALL,
        "-m",
        "strategy=ddp",
        "run.dir=s",
        "optim.lr=1e15,1,2",
        callback(RunOutOfMemory),
    ]
    srun = SRUN | {
        "SLURM_STEP_NUM_TASKS": "2",
        "SLURM_STEP_NUM_NODES": "1",
        "MASTER_PORT": free_port(),
    }
    ranks = [start_in_child(*sweep, **srun | {"SLURM_PROCID": n, "SLURM_LOCALID": n}) for n in "01"]
    assert [exit_code(rank) for rank in ranks] == [1, 1]
    assert listing("s") == ["optim.lr-1", "optim.lr-1000000000000000.0"]


@pytest.mark.ci
def test_two_nodes_of_two_ranks_equal_one_process(shared, one_process):
    layout = ["strategy=hsdp", "trainer.num_nodes=2", "trainer.devices=2", "run.dir=run"]
    meeting = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port()}
    nodes = [start_in_child(*shared, *layout, NODE_RANK=node, **meeting) for node in "01"]
    assert [exit_code(node) for node in nodes] == [0, 0]
    assert_same_training("run", one_process)


@pytest.mark.long
def test_torchrun_runs_a_sweep_that_equals_one_process(shared, one_process):
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    meeting = ["--master-addr=127.0.0.1", f"--master-port={free_port()}"]
    command = [*torchrun, *meeting, ROOT / "train.py", *shared, "--multirun", "strategy=ddp,fsdp"]
    done = subprocess.run(
        [*command, "run.dir=sweep"],
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert done.returncode == 0, done.stderr
    assert done.stdout.count("Finished step 6") == 2
    for name in ("ddp", "fsdp"):
        assert_same_training(Path(f"sweep/strategy-{name}"), one_process)
