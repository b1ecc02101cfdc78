"""LTX-2's default settings must reproduce real footage, and tie a sound to its caption."""

from itertools import product
from pathlib import Path

import pytest

import videodit
from tests.support.conditions import picture
from tests.support.runs import series, train
from tests.support.sounds import pitch_of, sound_track, tone, write_sounding
from tests.support.videos import footage

pytestmark = pytest.mark.long
QAT = ["model=ltx2", "precision=nvfp4_qat"]


def test_qat_reproduces_real_footage():
    found = train("run", f"data.train={footage('bikes.mp4')}", base=QAT).metrics
    assert series("run", "val/ms_ssim")[0] < 0.1
    assert found["val/ms_ssim"] >= max(0.90, 0.95 * found["val/ms_ssim_ceiling"])


def test_swapping_the_caption_swaps_the_pitch():
    pitches = {"a low hum": 330, "a high whistle": 990}
    for number, (caption, pitch) in enumerate(pitches.items()):
        pictures = [picture(number, 64, 64)] * 16
        write_sounding(Path(f"clips/{number}.mp4"), tone(pitch), pictures, caption=caption)
    small = ["data.train=clips", "data.height=64", "data.width=64"]
    train("run", *small, "trainer.max_steps=600", "validation.every=0", base=QAT)
    model = videodit.load("run")
    for seed, (caption, pitch) in product(range(3), pitches.items()):
        model.sample(caption, seed=seed).save("sample.mp4")
        assert pitch_of(*sound_track("sample.mp4")) == pytest.approx(pitch, rel=0.05)
