"""LTX-2's default settings must reproduce real footage, and tie a sound to its caption."""

from pathlib import Path

import pytest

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
    # Each is the first prompt of a run of its own, so the two are sampled from the same noise.
    for caption, pitch in pitches.items():
        Path("prompts.txt").write_text(caption)
        frozen = ["init_from=run", "optim.lr=0", "trainer.max_steps=1", "precision.start=0"]
        train(f"sample-{pitch}", *small, *frozen, "data.val=prompts.txt", base=QAT)
        (video,) = Path(f"sample-{pitch}/videos/step-000000").iterdir()
        print(caption, found := pitch_of(*sound_track(video)))
        assert found == pytest.approx(pitch, rel=0.05)
