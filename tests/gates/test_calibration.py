"""Calibration must win back most of what rounding loses. Each gate is one seed of a study."""

import os
import random
import subprocess
import sys

import pytest

from studies import pretrained_calibration, qat_recovery, video_calibration
from tests.support.videos import footage

pytestmark = pytest.mark.long

ONCE = ["--seeds", "0", "--effort", "thorough"]


def test_on_a_pretrained_transformer_with_real_outliers():
    fetch = "import transformers; transformers.AutoModel.from_pretrained('facebook/dinov2-small')"
    subprocess.run(
        [sys.executable, "-c", fetch], env=os.environ | {"HF_HUB_OFFLINE": "0"}, check=True
    )
    subject = pretrained_calibration.dinov2(random.Random(0))
    errors = pretrained_calibration.measure(subject, ["thorough"], qat_steps=0, lr=0)
    for inputs, share in {"later frames": 0.55, "another clip": 0.45}.items():
        assert 1 - errors["thorough"][inputs] / errors["rounded"][inputs] >= share


def test_on_a_memorised_clip_from_prompts_alone_and_with_qat():
    won = video_calibration.main(["clip", str(footage("bikes.mp4")), "--qat=clips", *ONCE])
    assert won["thorough"] >= 0.70
    assert won["then QAT on clips"] >= 0.85


def test_on_a_lora(tmp_path):
    base = qat_recovery.train(tmp_path, [f"data.train={footage('bigbuckbunny.mp4')}"]) / "export"
    lora = f"init_from={base} adapter=lora adapter.rank=32 trainer.max_steps=1600"
    won = video_calibration.main(["clip", f"{footage('bikes.mp4')} {lora}", *ONCE])
    assert won["thorough"] >= 0.70


def test_on_prompts_that_a_generalising_model_never_saw():
    assert video_calibration.main(["shapes", *ONCE])["thorough"] >= 0.50
