"""Whatever ends a run saves it first, and no wait outlasts a signal."""

import multiprocessing
import os
import pty
import signal
import subprocess
import sys
import time
from functools import partial
from pathlib import Path

import pytest
import torch
from lightning.pytorch import Callback
from lightning.pytorch.loggers.logger import DummyLogger

import videodit
from tests.support.layouts import LAYOUTS
from tests.support.runs import (
    ROOT,
    SMALL,
    Gate,
    callback,
    exit_code,
    exported_weights,
    listing,
    series,
    signal_at,
    start_command,
    train,
    wait_for,
)
from tests.support.videos import write_clips
from videodit.cli import memory
from videodit.cli.main import main
from videodit.core import waiting
from videodit.core.errors import RunError
from videodit.core.signals import Stopped
from videodit.data.encode import EncodedFolder
from videodit.data.stream import Stream

UNSAVED = [*SMALL, "checkpoint.every=0", "run.dir=run"]
STREAMED = ["data.keep_encoded=0", "data.num_workers=2"]


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    return train(tmp_path_factory.mktemp("unbroken")).dir


def saved():
    return [int(path.name[5:]) for path in Path("run/checkpoints").glob("step-*")]


def assert_resumes_like(unbroken, *settings, base=SMALL):
    train("run", *settings, base=base)
    assert series("run") == series(unbroken)
    assert torch.equal(exported_weights("run/export"), exported_weights(unbroken / "export"))


class Fails(Callback):
    """Raises in one of Lightning's hooks, or in the middle of the model, at step 4."""

    def __init__(self, hook, error="ValueError", ranks=(0, 1)):
        self.hook, self.error, self.ranks = hook, error, ranks
        setattr(self, hook, lambda trainer, module, *more: self.fail(module))

    def on_train_start(self, trainer, module):
        if self.hook == "forward":
            block = module.student.transformer.blocks[1]
            block.ffn.register_forward_hook(lambda *_: self.fail(module))

    def fail(self, module):
        if module.step == 3 and module.trainer.global_rank in self.ranks:
            if self.error == "host":
                torch.empty(2**60, dtype=torch.uint8)
            if self.error == "gpu":
                raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2 GiB")
            raise ValueError("a bug")


@pytest.mark.parametrize("hook", ["on_train_batch_start", "forward", "on_after_backward"])
def test_an_error_saves_the_steps_taken(unbroken, hook):
    with pytest.raises(ValueError, match="a bug"):
        train("run", callback(Fails, hook=hook), base=UNSAVED)
    assert saved() == [3]
    assert_resumes_like(unbroken)


def test_an_error_between_an_update_and_its_count_saves_nothing_and_says_so():
    with pytest.raises(ValueError, match=r"a bug\nThe last 3 steps.* goes on from step 0"):
        train("run", callback(Fails, hook="on_before_zero_grad"), base=UNSAVED)
    assert saved() == []


@pytest.mark.ci
@pytest.mark.parametrize("ranks", [[0, 1], [1]])
def test_sharded_ranks_save_if_all_of_them_fail_and_otherwise_end(shared, ranks):
    settings = [*shared, *LAYOUTS["fsdp"], "checkpoint.every=0", "trainer.max_steps=5"]
    with pytest.raises(RunError, match=r"rank \d failed") as raised:
        train("run", callback(Fails, hook="forward", ranks=ranks), base=settings)
    assert saved() == ([3] if len(ranks) == 2 else [])
    assert ("3 steps, up to step 3, could not be saved" in str(raised.value)) == (len(ranks) == 1)
    assert_resumes_like(train("unbroken", base=settings).dir, base=settings)


@pytest.mark.parametrize("name", ["SIGHUP", "SIGQUIT", "SIGXCPU"])
def test_other_signals_save_too(name):
    with pytest.raises(Stopped) as stop:
        train("run", signal_at(3, name), base=UNSAVED)
    assert (stop.value.code, saved()) == (128 + signal.Signals[name], [3])


def test_under_nohup_a_hangup_is_ignored():
    before = signal.signal(signal.SIGHUP, signal.SIG_IGN)
    try:
        assert train("run", signal_at(3, "SIGHUP"), base=UNSAVED).step == 6
    finally:
        signal.signal(signal.SIGHUP, before)


class Prints(Callback):
    def __init__(self, size):
        self.size = size

    def on_train_batch_start(self, trainer, module, *more):
        if module.step == 2:
            Path("printing").touch()
            print("." * self.size, flush=True)


def into_a_pipe(is_closed):
    reader, writer = os.pipe()
    for descriptor in (1, 2):
        os.dup2(writer, descriptor)
    if is_closed:
        os.close(reader)


@pytest.mark.ci
def test_a_closed_pipe_and_a_stalled_one_keep_no_run_from_saving():
    words = ["train", *UNSAVED, callback(Prints, size=10), signal_at(3, "SIGINT")]
    assert exit_code(start_command(*words, prepare=partial(into_a_pipe, True))) == 130
    assert saved() == [3]

    Path("run").rename("closed")
    Path("printing").unlink()
    words = ["train", *UNSAVED, callback(Prints, size=2**21)]
    child = start_command(*words, prepare=partial(into_a_pipe, False))
    wait_for(Path("printing").exists)
    os.kill(child.pid, signal.SIGTERM)
    assert (exit_code(child), saved()) == (143, [3])


@pytest.mark.ci
@pytest.mark.parametrize("ending", ["tee", "terminal"])
def test_ctrl_c_through_tee_and_a_closed_terminal_save_two_ranks(ending):
    command = [sys.executable, "-m", "videodit", "train", *UNSAVED, callback(Gate, steps=[3])]
    command += ["strategy=ddp", "trainer.devices=2"]
    environment = os.environ | {"PYTHONPATH": f"{ROOT}:{ROOT}/src"}
    reader, writer = os.pipe() if ending == "tee" else pty.openpty()
    options = {"stdout": writer, "stderr": writer, "env": environment, "start_new_session": True}
    with subprocess.Popen(command, **options) as child:
        os.close(writer)
        wait_for(Path("at-3").exists)
        os.close(reader)
        os.killpg(child.pid, number := signal.SIGINT if ending == "tee" else signal.SIGHUP)
        assert (child.wait(120), saved()) == (128 + number, [3])


class Hangs(DummyLogger):
    def log_metrics(self, metrics, step=None):
        if step == 3:
            signal.raise_signal(signal.SIGTERM)
            time.sleep(600)


def test_a_logger_that_hangs_is_left_behind(monkeypatch, capsys):
    monkeypatch.setattr("videodit.training.loggers.PATIENCE_SECONDS", 0)
    with pytest.raises(Stopped):
        videodit.train(videodit.compose(UNSAVED), logger=Hangs())
    assert saved() == [3]
    assert "SIGTERM ended the wait for the logger" in capsys.readouterr().out


def at_step_4(monkeypatch, act):
    read = Stream.read_step
    monkeypatch.setattr(
        Stream,
        "read_step",
        lambda self, step, *more: (step == 4 and act()) or read(self, step, *more),
    )


@pytest.mark.ci
def test_a_dead_worker_gives_one_line_and_a_save(unbroken, monkeypatch, capsys):
    with monkeypatch.context() as patched:
        at_step_4(patched, lambda: time.sleep(2) or os.kill(os.getpid(), signal.SIGKILL))
        assert main(["train", *UNSAVED, *STREAMED]) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert "a data worker has died" in line
    assert saved() == [3]
    assert_resumes_like(unbroken, *STREAMED)


@pytest.mark.ci
@pytest.mark.parametrize("workers", [0, 2])
def test_a_long_wait_for_data_is_named_and_a_signal_ends_it(workers, monkeypatch, capsys):
    def hang():
        time.sleep(3)
        os.kill(own, signal.SIGTERM)
        time.sleep(600)

    own, children = os.getpid(), multiprocessing.active_children()
    monkeypatch.setattr(waiting, "LONG_SECONDS", 1)
    at_step_4(monkeypatch, hang)
    with pytest.raises(Stopped):
        train("run", *STREAMED, f"data.num_workers={workers}", base=UNSAVED)
    assert saved() == [3]
    assert "Still waiting for the next step's data." in capsys.readouterr().err
    assert multiprocessing.active_children() == children


def test_a_run_trains_alike_without_room_in_shared_memory(unbroken, monkeypatch, capsys):
    def full(*arguments, **options):
        raise RuntimeError("unable to allocate shared memory(shm): No space left on device (28)")

    monkeypatch.setattr(torch.UntypedStorage, "_share_fd_cpu_", full)
    assert_resumes_like(unbroken, *STREAMED)
    assert capsys.readouterr().out.count("--shm-size") == 1


@pytest.mark.parametrize("where", ["gpu", pytest.param("host", marks=pytest.mark.ci)])
def test_running_out_of_memory_saves_and_gives_the_plans_advice(where, monkeypatch, capsys):
    advice = {"fits": True, "encode_first": False, "overrides": ["strategy=fsdp"]}
    if where == "gpu":
        monkeypatch.setattr(memory, "_plan", lambda *_: {"gpu_bytes": 2**35, "advice": advice})
    assert main(["train", *UNSAVED, callback(Fails, hook="forward", error=where)]) == 1
    first, command, last = capsys.readouterr().err.splitlines()
    assert first.lower().startswith(f"error: the {where} ran out of memory")
    assert "videodit plan data.frames=5" in command
    assert last.endswith("add strategy=fsdp" if where == "gpu" else "GiB of each node.")
    assert saved() == [3]


def test_a_second_encode_with_other_settings_is_refused_while_the_first_works(monkeypatch, capsys):
    words = ["encode", *SMALL, f"data.train={write_clips(Path('clips'), 2)}"]
    publish, statuses = EncodedFolder._publish, []

    def with_a_rival(self, plans):
        statuses.append(main([*words, "data.height=16"]))
        return publish(self, plans)

    monkeypatch.setattr(EncodedFolder, "_publish", with_a_rival)
    assert (main(words), statuses) == (0, [2])
    assert "another process is encoding into" in capsys.readouterr().err
    assert "shard-000000.tar" in listing("encoded")
