"""`trainer.activation_checkpointing=auto`."""

import json
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from lightning.pytorch import Callback

import videodit
from tests.support.memory import measured_peak
from tests.support.runs import SMALL, callback, series, train
from videodit.cli.main import main
from videodit.core.errors import RunError
from videodit.planning.estimate import Workload, estimate
from videodit.training.auto_checkpointing import _free_bytes

AUTO = "trainer.activation_checkpointing=auto"
LONG = [
    *SMALL, AUTO, "data=synthetic", "data.synthetic=2", "data.height=256", "data.width=256",
    "model.layers=4", "model.ffn_dim=256", "trainer.max_steps=2", "checkpoint.every=0",
    "callbacks.export=null", "precision.compute_dtype=fp32",
]  # fmt: skip


class RunsOut(Callback):
    """Runs out of memory after a backward pass, at and above a level."""

    def __init__(self, step, level):
        self.step, self.level = step, level

    def on_after_backward(self, trainer, module):
        level = module.checkpointing_level
        if module.step + 1 >= self.step and (level is None or level >= self.level):
            raise torch.OutOfMemoryError


class RunsOutInTheOptimizer(Callback):
    def on_before_optimizer_step(self, trainer, module, optimizer):
        raise torch.OutOfMemoryError


class RunsOutInCublas(Callback):
    def on_after_backward(self, trainer, module):
        if module.checkpointing_level == 3:
            raise RuntimeError("CUDA error: CUBLAS_STATUS_ALLOC_FAILED")


def test_more_memory_keeps_more_and_the_real_run_fits_it(monkeypatch):
    planned = Workload.of(videodit.compose(LONG))
    least, most = (estimate(*planned, size) for size in (1, 2**40))
    assert (least.checkpointing, most.checkpointing) == ("full", "none")
    assert (least.recomputed_flops, most.recomputed_flops) == (
        pytest.approx(least.step_flops / 3),
        0,
    )
    size = (least.phases["training"].device + 3 * most.phases["training"].device) // 4
    between = estimate(*planned, size)
    assert 0 < between.level < 3 and between.level % 1
    monkeypatch.setattr("videodit.training.module.choose_level", lambda *_: between.level)
    assert least.phases["training"].device < measured_peak(Path("run"), LONG) < size


def test_a_step_that_runs_out_of_memory_steps_down_and_changes_no_loss(capsys):
    train("run", AUTO, callback(RunsOut, step=3, level=2))
    printed = "".join(capsys.readouterr())
    assert "auto, which takes none" in printed and printed.count("step 3 ran out of") == 2
    assert series("run") == series(train("plain").dir)
    train("run", AUTO, "trainer.max_steps=7")
    assert "auto, which takes attention" in capsys.readouterr().out


@pytest.mark.parametrize("mode", ["auto", "attention"])
def test_it_fails_once_nothing_is_left_to_drop_or_if_the_mode_was_chosen(mode):
    with pytest.raises(torch.OutOfMemoryError):
        train("run", f"trainer.activation_checkpointing={mode}", callback(RunsOut, step=1, level=0))


def test_an_optimizer_step_is_never_taken_twice():
    with pytest.raises(torch.OutOfMemoryError):
        train("run", AUTO, callback(RunsOutInTheOptimizer))
    assert not Path("run/.checkpointing-level").exists()


def test_after_a_librarys_own_allocation_fails_the_same_command_resumes_with_less():
    with pytest.raises(RunError, match=r"same command resumes .* attention and matmul"):
        train("run", AUTO, callback(RunsOutInCublas))
    assert train("run", AUTO, callback(RunsOutInCublas)).step == 6


def test_the_room_is_the_fullest_cards_free_memory_over_the_ranks_on_it(monkeypatch):
    answers = {"mem_get_info": (50, 80), "memory_reserved": 9, "memory_allocated": 3}
    for name, answer in (answers | {"get_device_properties": SimpleNamespace(uuid="a")}).items():
        monkeypatch.setattr(torch.cuda, name, lambda device, answer=answer: answer)
    world = SimpleNamespace(all_gather=lambda own: [own, own, ("b", 40)])
    assert _free_bytes(None, torch.device("cuda"), world) == 28


@pytest.mark.ci
def test_with_several_ranks_the_same_command_resumes_with_less():
    settings = [AUTO, "strategy=ddp", "trainer.devices=2", callback(RunsOut, step=3, level=3)]
    with pytest.raises(RunError, match=r"same command resumes .* attention and matmul"):
        train("run", *settings)
    assert list(series(train("run", *settings).dir)) == [1, 2, 3, 4, 5, 6]


def test_a_plan_for_a_named_gpu_estimates_the_time(capsys):
    on_gpu = [setting for setting in LONG if "accelerator" not in setting]
    assert main(["plan", *on_gpu, "--gpu=h100", "--json=plan.json"]) == 0
    found = json.loads(Path("plan.json").read_text())
    assert found["estimated_step_seconds"] == pytest.approx(found["step_flops"] / 420e12, rel=0.01)
    assert "an estimate for H100" in capsys.readouterr().out
    assert main(["plan", *on_gpu, "--gpu=h101"]) == 2
