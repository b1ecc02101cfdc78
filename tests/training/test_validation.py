from pathlib import Path

import numpy as np
import pytest

from tests.support.runs import QAT, SHORT, rows, series, train
from tests.support.videos import decode, write_clips


@pytest.mark.ci
def test_training_improves_the_video_and_leaves_it_beside_its_target(tmp_path):
    size = ["data.height=64", "data.width=64", "trainer.max_steps=700", "checkpoint.every=0"]
    result = train(
        "run",
        *size,
        "precision=nvfp4_qat",
        "validation.every=500",
        "validation.steps=8",
        base=SHORT,
    )
    scores = series("run", "val/ms_ssim")
    assert list(scores) == [0, 500, 700]
    assert scores[0] < 0.1 < 0.4 < scores[700] <= result.metrics["val/ms_ssim_ceiling"]

    before, after = (
        decode(f"run/videos/step-{n:06d}/00-balloon.mp4").astype(int) for n in (0, 700)
    )
    assert after.shape == (5, 64, 128, 3)
    assert np.abs(before - after)[:, :, :64].mean() < 4
    errors = [np.abs(video[:, :, 64:] - video[:, :, :64]).mean() for video in (before, after)]
    assert errors[1] < errors[0] / 2


def test_validation_uses_fixed_noise_and_the_quantized_forward_from_step_zero(tiny_wan):
    frozen = [
        f"model.pretrained={tiny_wan}",
        "optim.lr=0",
        "validation.every=1",
        "trainer.max_steps=2",
    ]
    train("dense", *frozen, base=SHORT)
    train("delayed", *frozen, "precision=nvfp4_qat", "precision.start=1", base=SHORT)
    dense, delayed = (set(series(run, "val/ms_ssim").values()) for run in ("dense", "delayed"))
    assert len(dense) == len(delayed) == 1
    assert dense != delayed


@pytest.mark.parametrize(
    "change", ["seed=1", "steps=3", "shift=1", "guidance=2", "negative_prompt=dull, grey"]
)
def test_each_sampling_setting_changes_the_video(tiny_wan, change):
    shared = [f"model.pretrained={tiny_wan}", "validation.every=1", "trainer.max_steps=1"]
    a = train("a", *shared, base=SHORT)
    b = train("b", *shared, f"validation.{change}", base=SHORT)
    assert a.metrics["val/ms_ssim"] != b.metrics["val/ms_ssim"]


def test_held_out_clips_are_taken_from_each_source_in_turn(tmp_path):
    sources = f"{write_clips(tmp_path / 'a', 3, 'a')},{write_clips(tmp_path / 'b', 1, 'b <i>')}"
    train("run", f"data.val={sources}", "validation.every=6", "validation.clips=3")
    videos = sorted(path.name for path in Path("run/videos/step-000006").iterdir())
    assert videos == ["00-a0.mp4", "01-b_i_0.mp4", "02-a1.mp4"]


def test_metrics_have_the_documented_keys_at_the_documented_steps():
    train("run", *QAT, "log.every=4")
    assert [row["step"] for row in rows("run")] == [1, 4, 6]
    keys = "train/loss train/lr train/grad_norm train/max_abs_grad"
    keys += " perf/step_time perf/data_wait perf/tflops perf/peak_memory data/epoch"
    assert set(rows("run")[1]) == {"step", *keys.split()}
    assert all(value > 0 for value in rows("run")[1].values())


def test_zero_turns_an_interval_off():
    train("run", "log.every=0", "checkpoint.every=0", "validation.every=0")
    assert rows("run") == []
    assert not Path("run/checkpoints").exists()
    assert not Path("run/videos").exists()
