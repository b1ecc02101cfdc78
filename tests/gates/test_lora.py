"""A LoRA with default settings must learn a user's mixed folder, on a model of something else."""

from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from tests.support.runs import series, train
from tests.support.videos import decode, footage, write_video

pytestmark = pytest.mark.long

SIZE = ["model=wan", "data.height=64", "data.width=64"]


def write_mixed_folder(folder):
    """An upright, a wide and a square clip, and an upright and a wide still."""
    face, street = decode(footage("carphone_pristine.mp4")), decode(footage("bikes.mp4"))
    rabbit = decode(footage("bigbuckbunny.mp4"))[:, ::2, ::2]
    clips = {"a man in a car": face[:9, :, 48:128], "a street": street[40:49, :, 80:560]}
    for caption, frames in (clips | {"a rabbit": rabbit[60:69, :, 60:420]}).items():
        write_video(folder / f"{caption}.mp4", np.ascontiguousarray(frames))
        (folder / f"{caption}.txt").write_text(caption)
    for caption, still in {"a bicycle": street[220, :, 240:420], "a meadow": rabbit[0]}.items():
        Image.fromarray(still).save(folder / f"{caption}.png")
        (folder / f"{caption}.txt").write_text(caption)


def test_a_lora_on_the_demos_model_learns_clips_and_stills_of_several_shapes():
    write_mixed_folder(Path("mixed"))
    train("demo", base=SIZE)
    settings = ["init_from=demo", "adapter=lora", "data.train=mixed", "data.buckets.auto=true"]
    metrics = train("lora", *settings, "validation.clips=5", base=SIZE).metrics
    assert series("lora", "val/ms_ssim")[0] < 0.2
    assert metrics["val/ms_ssim"] >= 0.70
