import json
import resource
import shutil
import signal
import threading
from pathlib import Path

import pytest
import torch
from diffusers import WanTransformer3DModel
from lightning.pytorch import Callback
from safetensors.torch import load_file

from tests.support.layouts import LAYOUTS, assert_same_training, layouts
from tests.support.runs import (
    QAT,
    ROOT,
    SMALL,
    callback,
    contents,
    exported_weights,
    listing,
    series,
    signal_at,
    train,
    train_in_child,
)
from videodit import UserError
from videodit.cli.main import main
from videodit.core.errors import RunError
from videodit.core.signals import Stopped
from videodit.runs import checkpoints

CHAINS = {
    "fsdp-tensor-single-ddp": ["fsdp", "tensor", None, "ddp"],
    "zero3-zero2-hsdp-zero3": ["zero3", "zero2-offload", "hsdp", "zero3-offload"],
    "zero2-ring-zero2-single": ["zero2", "ring-of-3", "zero2", None],
}
TIERS = [(), pytest.mark.ci, pytest.mark.long]


@pytest.mark.parametrize(
    "chain", [pytest.param(c, marks=tier) for c, tier in zip(CHAINS, TIERS, strict=True)]
)
def test_a_run_that_changes_layout_at_every_restart_goes_on_unchanged(shared, one_process, chain):
    *first, last = (LAYOUTS.get(name, []) for name in CHAINS[chain])
    for step, layout in zip((1, 3, 4), first, strict=True):
        with pytest.raises(Stopped):
            train("run", *layout, signal_at(step, "SIGTERM"), base=shared)
    train("run", *last, base=shared)
    assert_same_training("run", one_process)


def test_a_batch_that_came_from_the_device_count_is_kept_and_the_log_says_so(capsys):
    train("two", "data.global_batch_size=2")
    with pytest.raises(Stopped):
        train("run", *LAYOUTS["ddp"], signal_at(2, "SIGTERM"))
    with pytest.raises(Stopped):
        train("run", signal_at(4, "SIGTERM"))
    log = capsys.readouterr().out
    assert "saved by 2 ranks and loaded by 1; the data goes on unchanged after 4 samples" in log
    with pytest.raises(UserError, match=r"data\.global_batch_size: was 2, is now 3"):
        train("run", "data.global_batch_size=3")
    train("run")
    assert series("run") == pytest.approx(series("two"), rel=1e-5)


@pytest.mark.parametrize("layout", layouts(quick="tensor", ci="zero3", long="zero2 hsdp"))
def test_a_sharded_checkpoint_exports_in_one_process_with_its_recipe(shared, layout, capsys):
    settings = [*QAT, "precision.include=ffn", "trainer.max_steps=2", "validation.every=0"]
    train("run", *layout, *settings, base=shared)
    sizes = [f.stat().st_size for f in Path("run/checkpoints").glob("*/student/optimizer@*")]
    assert len(sizes) > 1 and max(sizes) < 0.8 * sum(sizes)

    assert main(["export", "run", "out"]) == 0
    assert "NVFP4QAT, 4 quantized layers" in capsys.readouterr().out
    assert torch.equal(exported_weights("out"), exported_weights("run/export"))
    model, report = WanTransformer3DModel.from_pretrained(
        "out/transformer", output_loading_info=True
    )
    assert not any(report.values())
    assert model.config._class_name == "WanTransformer3DModel"
    record = json.loads(Path("out/videodit.json").read_text())
    assert record["config"]["precision"]["include"] == "ffn"
    assert "blocks.1.ffn.net.2" in record["quantized_layers"]["transformer"]
    assert main(["export", "run", "out"]) == 2


def test_a_format_4_checkpoint_exports():
    run = ROOT / "tests/fixtures/format-4/run"
    assert main(["export", str(run / "checkpoints/step-000003"), "out"]) == 0
    assert torch.equal(exported_weights("out"), exported_weights(run / "export"))


@pytest.mark.parametrize("source", ["nowhere", ".", "ftp://host/run"])
def test_export_refuses_what_is_no_run(source, capsys):
    assert main(["export", source, "out"]) == 2
    assert not Path("out").exists()


def test_the_average_follows_its_formula_and_is_validated_and_exported(shared):
    settings = ["ema.decay=0.28", "checkpoint.every=1", "checkpoint.keep=0", "trainer.max_steps=3"]
    averaged = train("run", *settings, base=shared)
    plain = train("plain", *settings, "ema.decay=0", base=shared)
    main(["export", shared[-1].partition("=")[2], "0", "--no-ema"])
    expected = exported_weights("0")
    for step, decay in {"1": 2 / 11, "2": 3 / 12, "3": 0.28}.items():  # it warms up
        main(["export", f"run/checkpoints/step-00000{step}", step, "--no-ema"])
        expected = decay * expected + (1 - decay) * exported_weights(step)
    torch.testing.assert_close(exported_weights("run/export"), expected, rtol=0, atol=1e-6)
    assert torch.equal(exported_weights("3"), exported_weights("plain/export"))
    assert series("run") == series("plain")
    assert averaged.metrics["val/ms_ssim"] != plain.metrics["val/ms_ssim"]


class Score(Callback):
    def on_train_batch_start(self, trainer, module, batch, index):
        module.context.logger.log(module.step + 1, {"score": [5, 9, 1, 4, 6, 7][module.step]})


@pytest.mark.parametrize(("best_is", "kept"), [("max", "256"), ("min", "356")])
def test_pruning_keeps_the_last_ones_and_the_best(best_is, kept, capsys):
    settings = ["checkpoint.every=1", "checkpoint.best=score", f"checkpoint.best_is={best_is}"]
    train("run", *settings, callback(Score), "trainer.max_steps=4")
    train("run", *settings, callback(Score))
    assert listing("run/checkpoints") == [f"step-00000{step}" for step in kept]
    assert f"step {kept[0]}, with score = " in capsys.readouterr().out


def test_a_best_metric_that_is_never_logged_is_pointed_out(capsys):
    train("run", "checkpoint.best=val/typo")
    assert capsys.readouterr().out.count("checkpoint.best=val/typo has not been logged") == 1


def test_without_the_optimizer_a_checkpoint_still_resumes_and_says_so(capsys):
    train("run", "checkpoint.optimizer=false")
    assert listing("run/checkpoints/step-000006/student") == ["transformer.safetensors"]
    assert train("run", "trainer.max_steps=7").step == 7
    assert "holds no optimizer state" in capsys.readouterr().out


def test_a_background_save_holds_its_own_step_while_training_goes_on(monkeypatch):
    train("plain", "checkpoint.keep=0")
    moved_on, save = threading.Event(), checkpoints.save_chunks

    class Release(Callback):
        def on_train_batch_end(self, trainer, module, *_):
            if module.step == 3:
                moved_on.set()

    def late(path, chunks):
        assert moved_on.wait(30)
        save(path, chunks)

    monkeypatch.setitem(globals(), "Release", Release)
    monkeypatch.setattr(checkpoints, "save_chunks", late)
    train("run", "checkpoint.keep=0", "checkpoint.asynchronous=true", callback(Release))
    for file in Path("plain").glob("checkpoints/*/student/*"):
        assert file.read_bytes() == Path("run", *file.parts[1:]).read_bytes()


class FullDisk(Callback):
    """From step 4 on, the kernel refuses the last rank any file of over 20 kB."""

    def on_train_batch_start(self, trainer, module, batch, index):
        if module.step == 3 and trainer.global_rank == trainer.world_size - 1:
            signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
            resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, 20_000))


@pytest.mark.parametrize("asynchronous", ["true", "false"])
def test_one_ranks_full_disk_ends_the_run_with_the_last_checkpoint_intact(asynchronous):
    settings = [*LAYOUTS["fsdp"], "checkpoint.keep=1", f"checkpoint.asynchronous={asynchronous}"]
    assert main(["train", *SMALL, *settings, "run.dir=run", callback(FullDisk)]) == 1
    assert listing("run/checkpoints") == ["step-000002"]
    assert not Path("run/export").exists()
    assert train("run").step == 6


class Poison(Callback):
    """Makes the last rank's loss not finite at these steps."""

    def __init__(self, steps):
        self.steps = steps

    def on_train_batch_start(self, trainer, module, batch, index):
        if module.step + 1 in self.steps and trainer.global_rank == trainer.world_size - 1:
            batch[-1].latents["video"][0, 0, 0, 0, 0] = torch.nan


@pytest.mark.parametrize(
    "layout", layouts(quick="fsdp", ci="zero2 zero3-offload", long="ddp zero3 zero2-offload tensor")
)
def test_a_step_that_is_not_finite_on_one_rank_is_skipped_on_all(shared, layout):
    poison = callback(Poison, steps=[2, 3, 5])
    train("one", poison, base=shared)
    train("run", poison, *layout, base=shared)
    assert list(series("run", "train/skipped")) == [2, 3, 5]
    assert list(series("run")) == [1, 4, 6]
    assert_same_training("run", "one")


def test_skipped_steps_change_no_weight_and_three_in_a_row_stop_the_run_across_a_restart():
    settings = ["checkpoint.every=1", "checkpoint.keep=0", callback(Poison, steps=[3, 4, 5])]
    with pytest.raises(Stopped):
        train("run", *settings, signal_at(4, "SIGTERM"))
    with pytest.raises(RunError, match=r"step 5 .* 3 in a row"):
        train("run", *settings)
    before, after = (contents(f"run/checkpoints/step-00000{n}/student").values() for n in (2, 4))
    assert sorted(before) == sorted(after)
    assert train("run", *settings, "trainer.max_bad_steps=3").step == 6


def test_weights_that_overflow_are_not_saved():
    with pytest.raises(RunError, match="is not finite at step 1, so nothing was saved"):
        train("run", "optim.lr=1e38", "optim.weight_decay=100", "checkpoint.every=1")
    assert not list(Path("run").rglob("*.safetensors"))


def test_resume_picks_a_checkpoint_of_another_run_once(shared, one_process, capsys):
    settings = [f"resume={one_process}/checkpoints/step-000004", "checkpoint.every=1"]
    with pytest.raises(UserError, match=r"optim\.lr: was"):
        train("run", *settings, "optim.lr=0.5", base=shared)
    with pytest.raises(Stopped):
        train("run", *settings, signal_at(5, "SIGTERM"), base=shared)
    train("run", *settings, base=shared)
    assert "resuming from step 5" in capsys.readouterr().out
    assert series("run") == {step: series(one_process)[step] for step in (5, 6)}
    assert torch.equal(exported_weights("run/export"), exported_weights(one_process / "export"))


def test_going_back_to_an_earlier_checkpoint_sets_the_later_ones_aside(capsys):
    train("run", "checkpoint.keep=0")
    losses, last = series("run"), sorted(contents("run/checkpoints/step-000006").values())
    back = ["resume=run/checkpoints/step-000002", "checkpoint.keep=1"]
    train("run", *back)
    assert "resuming from step 2" in capsys.readouterr().out
    assert series("run") == losses
    assert listing("run/replaced/1") == ["export", "metrics.jsonl", "step-000004", "step-000006"]
    assert sorted(contents("run/replaced/1/step-000006").values()) == last
    train("run", *back)  # though pruning has removed that checkpoint by now
    assert "finished earlier" in capsys.readouterr().out


@pytest.mark.parametrize("key", ["resume", "init_from"])
def test_a_path_with_nothing_saved_in_it_is_refused(key):
    with pytest.raises(UserError, match=f"{key}=.*nowhere is no"):
        train("run", f"{key}=nowhere")


@pytest.mark.parametrize("part", ["", "/export", "/checkpoints/step-000006"])
def test_init_from_takes_the_weights_and_nothing_else(part):
    train("first")
    second = [f"init_from=first{part}", *QAT, "optim.lr=0"]
    train("second", *second, "trainer.max_steps=1")
    assert list(series("second")) == [1]
    assert torch.equal(exported_weights("second/export"), exported_weights("first/export"))
    state = load_file("second/checkpoints/step-000001/student/optimizer.safetensors")
    assert state["transformer.proj_out.bias.step"] == 1
    shutil.rmtree("first")
    assert train("second", *second, "trainer.max_steps=2").step == 2


def test_every_printed_path_works_unquoted_as_an_override(capsys):
    train("a run", "validation.every=3")
    lines = capsys.readouterr().out.splitlines()
    path = next(line.split(maxsplit=1)[1] for line in lines if line.startswith("  checkpoint"))
    assert train_in_child(*SMALL, f"resume={path}", "trainer.max_steps=7", "run.dir=b") == 0
    assert list(series("b")) == [7]


def test_two_runs_under_one_root_never_read_each_others_checkpoints(capsys):
    for seed in (0, 1):
        train("null", f"seed={seed}")
    assert "resuming" not in capsys.readouterr().out
    first, second = Path("runs").iterdir()
    assert series(first) != series(second)


def test_a_checkpoint_named_through_a_link_is_known_as_the_runs_own():
    Path("real").mkdir()
    Path("link").symlink_to("real")
    train("link/step-distill")
    assert train("link/step-distill", "resume=real/step-distill/checkpoints/step-000004").step == 6
    assert "step-000004" not in listing("real/step-distill/replaced/1")
    assert main(["export", "link/step-distill", "out"]) == 0


def test_a_checkpoint_validated_after_a_signal_can_still_be_the_best():
    settings = ["validation.every=2", "checkpoint.keep=1", "checkpoint.best=val/ms_ssim_ceiling"]
    with pytest.raises(Stopped):
        train("run", *settings, signal_at(2, "SIGTERM", "before_step"))
    with pytest.raises(Stopped):
        train("run", *settings, signal_at(3, "SIGTERM"))
    assert listing("run/checkpoints") == ["step-000002", "step-000003"]


def test_a_checkpoint_restores_its_runs_wandb_id_but_a_fork_gets_another():
    train("run", "logger=wandb", "trainer.max_steps=2")
    run_id = Path("run/wandb-id").read_text()
    shutil.copytree("run/checkpoints", "moved/checkpoints")
    train("moved", "logger=wandb", "trainer.max_steps=3")
    train("fork", "logger=wandb", "trainer.max_steps=3", "resume=run")
    assert Path("moved/wandb-id").read_text() == run_id != Path("fork/wandb-id").read_text()
