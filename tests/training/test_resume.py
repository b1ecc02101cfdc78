import os
import resource
import shutil
import signal
from pathlib import Path

import pytest
import torch
from lightning.pytorch import Callback

import videodit
from tests.support.pipelines import edit_json
from tests.support.runs import (
    QAT,
    SMALL,
    contents,
    exported_weights,
    listing,
    rows,
    series,
    signal_at,
    train,
    train_in_child,
)
from tests.support.videos import write_clips
from videodit import UserError

WEIGHTS = "export/transformer/diffusion_pytorch_model.safetensors"


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_a_run_that_is_killed_again_and_again_equals_an_unbroken_one(tmp_path, device):
    command = [
        *SMALL, "precision=nvfp4_qat", "precision.start=5", "trainer.max_steps=12",
        f"data.train={write_clips(tmp_path / 'clips', 5)}", "data.keep_encoded=0",
        "data.global_batch_size=2", "validation.every=3", "validation.clips=1",
        "checkpoint.best=null", "ema.decay=0.5",
        "checkpoint.every=4", "log.sample_keys=true", f"trainer.accelerator={device}",
    ]  # fmt: skip
    assert train_in_child(*command, "run.dir=unbroken") == 0
    for kill in [signal_at(3), signal_at(7), signal_at(8, moment="mid_save"), signal_at(12)]:
        assert train_in_child(*command, kill) == -signal.SIGKILL
    assert train_in_child(*command) == 0

    (run,) = Path("runs").iterdir()
    for key in ("train/loss", "train/lr", "train/grad_norm", "data/keys", "val/ms_ssim"):
        assert series(run, key) == series("unbroken", key)
    assert list(series(run)) == list(range(1, 13))
    assert (run / WEIGHTS).read_bytes() == Path("unbroken", WEIGHTS).read_bytes()
    assert listing(run / "checkpoints") == ["step-000008", "step-000012"]
    assert listing(run / "videos") == listing("unbroken/videos")


@pytest.mark.parametrize(
    "saving", ["checkpoint.every=2", "checkpoint.every=0", "callbacks.export=null"]
)
def test_a_finished_run_takes_no_step(saving, capsys):
    first = train("run", saving)
    before = contents("run")
    assert train("run", saving) == first
    assert contents("run") == before
    assert "finished earlier" in capsys.readouterr().out


def test_raising_max_steps_trains_on_and_exports_again():
    constant = ["optim.decay_fraction=0", "precision=nvfp4_qat", "precision.damping=0"]
    train("run", *constant, "precision.start=0.5", "trainer.max_steps=3")
    train("run", *constant, "precision.start=0.5", "trainer.max_steps=10")
    train("unbroken", *constant, "precision.start=1", "trainer.max_steps=10")
    assert series("run") == series("unbroken")
    assert Path("run", WEIGHTS).read_bytes() == Path("unbroken", WEIGHTS).read_bytes()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ("optim.lr=0.5", r"optim\.lr: was .*, is now 0\.5"),
        ("precision=nvfp4_qat", r"precision\._target_"),
        ("trainer.max_steps=4", r"trainer\.max_steps: was 6, is now 4"),
        ("resume=false", "holds a run"),
    ],
)
def test_a_change_to_the_training_is_refused_and_touches_nothing(change, message):
    train("run")
    before = contents("run")
    with pytest.raises(UserError, match=message):
        train("run", change)
    assert contents("run") == before


def test_data_may_move_but_not_change(tmp_path):
    write_clips(tmp_path / "a", 2)
    train("run", "data.train=a")
    (tmp_path / "a").rename("b")
    assert train("run", "data.train=b", "trainer.max_steps=7").step == 7
    Path("b/clip0.txt").write_text("another caption")
    with pytest.raises(UserError, match=r"captions of data\.train have changed"):
        train("run", "data.train=b", "trainer.max_steps=8")


def test_a_partly_copied_checkpoint_is_passed_over(capsys):
    train("run", *QAT)
    expected = series("run")
    shutil.rmtree("run/export")
    os.truncate("run/checkpoints/step-000006/student/optimizer.safetensors", 5000)
    train("run", *QAT)
    assert "resuming from step 4" in capsys.readouterr().out
    assert series("run") == expected


def test_a_checkpoint_from_a_later_release_is_refused():
    train("run")
    edit_json(Path("run/checkpoints/step-000006/checkpoint.json"), format_version=99)
    with pytest.raises(UserError, match="upgrade videodit"):
        train("run")


def test_a_half_written_metrics_line_is_dropped():
    train("run")
    with Path("run/metrics.jsonl").open("a") as file:
        file.write('{"step": 7, "train/lo')
    train("run", "trainer.max_steps=7")
    assert [row["step"] for row in rows("run")] == list(range(1, 8))


def test_a_failed_save_ends_the_run_and_keeps_the_last_checkpoint():
    train("run", "checkpoint.keep=1")
    before = contents("run/checkpoints")
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (max(map(len, before.values())) - 1, limits[1]))
    try:
        with pytest.raises(OSError, match=r"File too large: .*/run/checkpoints/.*student"):
            train("run", "checkpoint.keep=1", "trainer.max_steps=8")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert contents("run/checkpoints") == before


@pytest.mark.parametrize("name", ["config.yaml", "export/model.bin", "videos/step-000001/a.mp4"])
def test_somebody_elses_files_are_never_overwritten(name):
    Path("run", name).parent.mkdir(parents=True)
    Path("run", name).write_text("precious")
    with pytest.raises(UserError, match="is not from a videodit run"):
        train("run")


class Rival(Callback):
    def on_train_start(self, trainer, module):
        Rival.status = train_in_child(*SMALL, "run.dir=run")


def test_two_live_runs_cannot_share_a_folder():
    videodit.train(
        videodit.compose([*SMALL, "run.dir=run", f"+callbacks.r._target_={__name__}.Rival"])
    )
    assert Rival.status == 2


def test_an_export_beyond_the_last_checkpoint_is_not_rolled_back():
    train("run", "trainer.max_steps=2")
    train("run", "trainer.max_steps=4", "checkpoint.every=0")
    with pytest.raises(UserError, match="is from step 4, which has no checkpoint"):
        train("run", "trainer.max_steps=5")
    train("next", "init_from=run", "trainer.max_steps=1", "optim.lr=0")
    assert torch.equal(exported_weights("next/export"), exported_weights("run/export"))
