import pytest
from torchmetrics.image import MultiScaleStructuralSimilarityIndexMeasure

from videodit.core.shapes import ClipShape
from videodit.evaluation.ms_ssim import ms_ssim
from videodit.media.demo import draw_demo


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
