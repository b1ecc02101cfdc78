"""Two samples share a caption, so that only the condition tells the model which one to make."""

import pytest
import torch

import videodit
from tests.support.conditions import picture, write_dataset
from tests.support.models import denoiser, first_clips
from tests.support.runs import QAT, SMALL, train
from tests.support.videos import flat
from videodit.sampling import sample, sigma_schedule

COLOURS = [flat((220, 60, 40)), flat((40, 90, 220))]
HINTS = [flat((230, 230, 230)), flat((30, 120, 30))]
FIRST = [{"video": [hint, *[colour] * 4]} for hint, colour in zip(HINTS, COLOURS, strict=True)]
LAST = [{"video": [picture(0), *[colour] * 4]} for colour in COLOURS]


def beside(column, frames, target_frames=5):
    def media(one, count):
        return [one] * count if count > 1 else one

    return [
        {
            "video" if target_frames > 1 else "image": media(c, target_frames),
            column: media(h, frames),
        }
        for h, c in zip(HINTS, COLOURS, strict=True)
    ]


CASES = {
    "i2v": ("task=i2v", FIRST),
    "i2v-a14b": ("task=i2v model.variant=nano-a14b", FIRST),
    "ti2v": ("task=i2v model.variant=nano-ti2v", FIRST),
    "flf2v": ("task=flf2v", LAST),
    "control": ("task=vace task.masks=[]", beside("control_video", 5)),
    "reference": ("task=vace task.masks=[]", beside("reference_image", 1)),
    "pairs": ("task=pairs", beside("source_image", 1, 1)),
    "pairs-from-source": ("task=pairs task.flow_from=source", beside("source_image", 1, 1)),
}


@pytest.mark.long
@pytest.mark.parametrize(
    "precision",
    [
        pytest.param(QAT, id="qat", marks=pytest.mark.ci),
        pytest.param([], id="bf16", marks=pytest.mark.long),
    ],
)
@pytest.mark.parametrize("case", CASES)
def test_the_sample_follows_the_condition(tmp_path, case, precision):
    settings, rows = CASES[case]
    data = write_dataset(tmp_path / "data", rows)
    overrides = [
        *SMALL, *precision, *settings.split(), f"data.train={data}",
        "model.heads=4", "data.batch_size=2", "trainer.max_steps=200", "optim.lr=5e-3",
        "checkpoint.every=0", "log.every=0",
    ]  # fmt: skip
    train("run", base=overrides)
    model, task = denoiser(*overrides, "init_from=run"), videodit.compose(overrides).task
    clips = [encoded for _, encoded in first_clips(2, *overrides)]
    noise = {"video": torch.randn_like(clips[0].latents["video"])}
    # Of the last frame's mean colour, which a reference image or a first frame is no part of.
    targets = torch.stack([clip.latents["video"][0, :, -1].mean(dim=(1, 2)) for clip in clips])
    for own, clip in enumerate(clips):
        start = task.start(noise, clip.conditions)
        found = sample(model, start, clip.conditions, sigma_schedule(8, 3.0))["video"]
        distances = (targets - found[0, :, -1].mean(dim=(1, 2))).norm(dim=1)
        assert distances[own] < 0.4 * distances[1 - own]
