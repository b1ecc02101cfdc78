"""The default settings must reproduce real footage. They are never tuned on bikes.mp4."""

import pytest

from tests.support.runs import series, train
from tests.support.videos import footage

pytestmark = pytest.mark.long


def on_footage(name, run_dir, *overrides):
    base = ["model=wan", f"data.train={footage(name)}"]
    return train(run_dir, *overrides, base=base).metrics


def test_qat_reproduces_real_footage_nearly_as_well_as_its_dense_twin():
    qat = on_footage("bikes.mp4", "qat", "precision=nvfp4_qat")
    dense = on_footage("bikes.mp4", "dense", "precision=bf16")
    assert series("qat", "val/ms_ssim")[0] < 0.1
    assert qat["val/ms_ssim"] >= 0.90
    assert qat["val/ms_ssim"] >= 0.95 * qat["val/ms_ssim_ceiling"]
    assert qat["val/ms_ssim"] >= dense["val/ms_ssim"] - 0.02


@pytest.mark.parametrize("name", ["bigbuckbunny.mp4", "carphone_pristine.mp4"])
def test_the_same_settings_suit_other_clips(name):
    qat = on_footage(name, "qat", "precision=nvfp4_qat")
    assert qat["val/ms_ssim"] >= max(0.90, 0.95 * qat["val/ms_ssim_ceiling"])


@pytest.mark.parametrize(
    ("precision", "reference"),
    [(["precision=bf16"], 0.36200), (["precision=nvfp4_qat", "precision.start=0"], 0.36295)],
)
def test_the_first_steps_gradient_norm_has_not_moved(precision, reference):
    """Recorded in fp32. It moves with the decoder, codec, initial weights, noise and quantizer."""
    first_step = ["trainer.max_steps=1", "validation.every=0", "precision.compute_dtype=fp32"]
    metrics = on_footage("bikes.mp4", "run", *precision, *first_step)
    assert metrics["train/grad_norm"] == pytest.approx(reference, rel=5e-4)
