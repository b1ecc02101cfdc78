"""Calibration must win back most of what rounding loses. Each gate is one seed of a study."""

import os
import random
import subprocess
import sys

import pytest

from studies import lora_fp4, pretrained_calibration, video_calibration

pytestmark = pytest.mark.long

ONCE = ["--seeds", "0"]


def test_on_a_pretrained_transformer_with_real_outliers():
    fetch = "import transformers; transformers.AutoModel.from_pretrained('facebook/dinov2-small')"
    subprocess.run(
        [sys.executable, "-c", fetch], env=os.environ | {"HF_HUB_OFFLINE": "0"}, check=True
    )
    subject = pretrained_calibration.dinov2(random.Random(0))
    errors = pretrained_calibration.measure(subject, ["thorough"], qat_steps=0, lr=0, rank=8)
    floors = {"later frames": (0.48, 0.57), "another clip": (0.42, 0.52)}
    for inputs, (alone, with_branch) in floors.items():
        won = {way: 1 - own[inputs] / errors["rounded"][inputs] for way, own in errors.items()}
        assert won["thorough"] >= alone
        assert won["rank 8"] >= with_branch


def test_under_guidance_on_prompts_that_a_generalising_model_never_saw():
    won = video_calibration.main(["shapes", "--rank=4", *ONCE])
    assert won["standard"] >= 0.25
    assert won["standard, paired"] >= 0.72
    assert won["rank 4, paired"] >= 0.80


def test_on_a_lora_of_that_model():
    won = lora_fp4.main(["--ways", way := "merged, then calibrated", *ONCE])
    assert won[way] >= 0.72
