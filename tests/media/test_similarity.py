import math

import pytest
import torch
from torchmetrics.image import MultiScaleStructuralSimilarityIndexMeasure

from videodit.core.shapes import ClipShape
from videodit.media.demo import draw_demo
from videodit.media.similarity import compare, movement, ms_ssim


def test_against_torchmetrics_defaults():
    clip = draw_demo(ClipShape(3, 176, 192, 16))
    later = clip.roll(1, dims=0)
    metric = MultiScaleStructuralSimilarityIndexMeasure(data_range=1.0)
    expected = metric(*(x.permute(0, 3, 1, 2) / 255 for x in (later, clip)))
    assert ms_ssim(later, clip) == pytest.approx(expected.item(), abs=1e-5)


@pytest.mark.parametrize("side", [16, 32, 48, 96, 112, 160, 176])
def test_small_flat_and_inverted_frames_score_within_zero_and_one(side):
    clip = draw_demo(ClipShape(1, side, side, 16))
    assert ms_ssim(clip, clip) == pytest.approx(1)
    assert ms_ssim(0 * clip, 0 * clip) == pytest.approx(1)
    assert 0 <= ms_ssim(255 - clip, clip) < 0.1
    assert 0 <= ms_ssim(0 * clip, clip) < 0.5


@pytest.mark.parametrize("side", [16, 48, 176])
def test_every_score_is_finite_for_flat_inverted_and_identical_frames(side):
    noise = torch.randint(256, (2, side, side, 3), dtype=torch.uint8)
    black, white = torch.zeros_like(noise), torch.full_like(noise, 255)
    for pair in [(noise, 255 - noise), (black, white), (black, noise), (black, black)]:
        assert all(map(math.isfinite, compare(*pair).values()))
    assert compare(noise, noise) == pytest.approx({"ms_ssim": 1, "ssim": 1, "psnr": 100})


def test_flat_frames_score_by_the_closed_forms():
    found = compare(*(torch.full((1, 32, 32, 3), level, dtype=torch.uint8) for level in (51, 102)))
    assert found["psnr"] == pytest.approx(-20 * math.log10(0.2), abs=1e-4)
    assert found["ssim"] == pytest.approx(
        (2 * 0.2 * 0.4 + 1e-4) / (0.2**2 + 0.4**2 + 1e-4), abs=1e-3
    )


@pytest.mark.parametrize(
    ("levels", "expected"),
    [
        ([200, 150, 100, 50], {"flicker": 0, "motion": 50}),
        ([10, 250, 10, 250], {"flicker": 240, "motion": 0}),
        ([0, 30, 20], {"flicker": 10, "motion": 10}),
        ([0, 255], {}),
    ],
)
def test_a_change_that_lasts_is_motion_and_one_that_is_taken_back_is_flicker(levels, expected):
    clip = torch.tensor(levels, dtype=torch.uint8).view(-1, 1, 1, 1).expand(-1, 4, 4, 3)
    assert movement(clip) == expected
