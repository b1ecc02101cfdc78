"""Signals, with stand-ins for Slurm's commands."""

import os
import signal
from pathlib import Path

import pytest
import torch
from lightning.pytorch import Callback

from tests.support.layouts import LAYOUTS
from tests.support.runs import (
    QAT,
    SMALL,
    Gate,
    callback,
    exit_code,
    exported_weights,
    listing,
    series,
    signal_at,
    start_in_child,
    train,
    train_in_child,
    wait_for,
)
from tests.support.videos import write_clips
from videodit.core.errors import RunError
from videodit.core.signals import Stopped
from videodit.export import dense

pytestmark = pytest.mark.ci


@pytest.fixture
def calls(monkeypatch, tmp_path):
    """Makes this a task of a job array, and returns what `scontrol` has been asked."""
    scripts = {
        "scontrol": 'echo "$@" >> calls; exit ${REFUSE:-0}',
        "squeue": "echo ${STATE:-RUNNING}",
    }
    for name, script in scripts.items():
        Path(name).write_text(f"#!/bin/sh\n{script}\n")
        Path(name).chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    for name, value in {"JOB_ID": "44", "ARRAY_JOB_ID": "41", "ARRAY_TASK_ID": "3"}.items():
        monkeypatch.setenv(f"SLURM_{name}", value)
    Path("calls").touch()
    return lambda: Path("calls").read_text().splitlines()


def stop(*overrides):
    with pytest.raises(Stopped) as stopped:
        train("run", *overrides)
    return stopped.value.code


def test_ranks_signalled_at_different_points_save_at_one_step_and_requeue_once(calls):
    signals = [signal_at(3, "SIGUSR1", "before_step", 0), signal_at(3, "SIGUSR1", "after_step", 1)]
    assert stop(*QAT, *LAYOUTS["fsdp"], "checkpoint.asynchronous=true", *signals) == 0
    assert calls() == ["requeue 41_3"]
    assert listing("run/checkpoints") == ["step-000002", "step-000003"]
    assert not Path("run/export").exists()


@pytest.mark.parametrize(
    ("overrides", "environment", "status", "asked"),
    [
        ([signal_at(3, "SIGTERM")], {}, 143, ["show job 41_3"]),
        (
            [signal_at(3, "SIGUSR1"), signal_at(3, "SIGTERM", "mid_save")],
            {},
            143,
            ["show job 41_3"],
        ),
        ([signal_at(3, "SIGUSR1")], {"STATE": "COMPLETING"}, 138, []),
        ([signal_at(3, "SIGUSR1"), "slurm.requeue=false"], {}, 138, []),
    ],
)
def test_a_cancelled_job_saves_and_stays_cancelled(
    calls, monkeypatch, overrides, environment, status, asked
):
    for name, value in environment.items():
        monkeypatch.setenv(name, value)
    assert stop(*overrides, "checkpoint.every=0") == status
    assert (calls(), listing("run/checkpoints")) == (asked, ["step-000003"])


def test_a_refused_requeue_does_not_pass_for_success(calls, monkeypatch, capsys):
    monkeypatch.setenv("REFUSE", "1")
    assert stop(signal_at(3, "SIGUSR1")) == 138
    assert "submit the same command again" in capsys.readouterr().out


def test_a_requeued_job_resumes_even_under_resume_never(calls, monkeypatch):
    assert stop("resume=never", signal_at(3, "SIGUSR1")) == 0
    monkeypatch.setenv("SLURM_RESTART_COUNT", "1")
    assert train("run", "resume=never").step == 6


@pytest.mark.parametrize("step", [3, 6])
def test_a_validation_cut_short_by_a_signal_is_made_up_for(step):
    train("unbroken", "validation.every=3")
    assert stop("validation.every=3", signal_at(step, "SIGTERM", "before_step")) == 143
    assert step not in series("run", "val/ms_ssim")
    train("run", "validation.every=3")
    assert series("run", "val/ms_ssim") == series("unbroken", "val/ms_ssim")
    assert Path("run/export").exists()


@pytest.mark.parametrize(("presses", "saved"), [(1, "step-000003"), (2, "step-000002")])
def test_ctrl_c_saves_and_a_second_one_does_not_wait(presses, saved):
    moments = ["before_step", "after_step"][:presses]
    signals = [signal_at(3, "SIGINT", moment) for moment in moments]
    assert train_in_child(*SMALL, "run.dir=run", *signals) == 130
    assert listing("run/checkpoints")[-1] == saved


class SignalEarly(Callback):
    def __init__(self):
        signal.raise_signal(signal.SIGUSR1)


def test_a_job_that_never_gets_to_a_step_is_not_requeued_for_ever(calls):
    assert [stop(callback(SignalEarly)) for _ in range(2)] == [0, 0]
    with pytest.raises(RunError, match="longer time limit"):
        train("run", callback(SignalEarly))
    assert len(calls()) == 2


def test_a_signal_during_the_export_saves_and_the_next_launch_exports(calls, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(dense, "check_finite", lambda *_: signal.raise_signal(signal.SIGUSR1))
        assert stop("checkpoint.every=0") == 0
    assert not Path("run/export").exists()
    train("run", "checkpoint.every=0")
    train("unbroken")
    assert torch.equal(exported_weights("run/export"), exported_weights("unbroken/export"))


class SignalEveryone(Callback):
    """As Slurm does, to the data workers too."""

    def on_train_batch_end(self, trainer, module, *_):
        if module.step == 1:
            workers = Path(f"/proc/self/task/{os.getpid()}/children").read_text().split()
            assert len(workers) == 2
            os.system(f"kill -TERM {' '.join(workers)}")
        if module.step == 5:
            signal.raise_signal(signal.SIGTERM)


def test_data_workers_outlive_a_signal_to_the_whole_job():
    data = [f"data.train={write_clips(Path('clips'), 3)}", "data.keep_encoded=0"]
    assert train_in_child(*SMALL, *data, "run.dir=run", callback(SignalEveryone)) == 143
    assert listing("run/checkpoints")[-1] == "step-000005"


@pytest.mark.parametrize("moment", ["after_step", "mid_save"])
def test_a_killed_rank_ends_the_others_and_blocks_no_restart(moment):
    with pytest.raises(RunError, match="rank 1 was killed by SIGKILL"):
        train(
            "run",
            *LAYOUTS["fsdp"],
            signal_at(4 if moment == "mid_save" else 3, moment=moment, rank=1),
        )
    assert train("run").step == 6
    assert listing("run/checkpoints") == ["step-000004", "step-000006"]


@pytest.mark.ci
@pytest.mark.parametrize(("name", "status"), [("SIGTERM", 143), ("SIGKILL", -9)])
def test_a_signal_to_the_command_reaches_its_ranks(name, status):
    child = start_in_child(*SMALL, *LAYOUTS["ddp"], "run.dir=run", callback(Gate, steps=[3]))
    rank = wait_for(lambda: Path("at-3").exists() and Path("at-3").read_text())
    os.kill(child.pid, signal.Signals[name])
    assert exit_code(child) == status
    wait_for(lambda: not is_running(rank), 20)
    assert listing("run/checkpoints")[-1] == f"step-00000{2 if name == 'SIGKILL' else 3}"


def is_running(pid):
    try:
        return "State:\tZ" not in Path(f"/proc/{pid}/status").read_text()
    except OSError:
        return False
