"""Scoring a sample against whichever real clip it is most like.

One caption may fit many clips, and a model that re-noises does not follow its teacher's path from
a given noise. A sharp sample of any of the clips then scores well, and a blend of them badly.
"""

from collections.abc import Mapping
from typing import NamedTuple

from torch import Tensor

from videodit.evaluation.pictures import ms_ssim


class Nearest(NamedTuple):
    number: int
    ms_ssim: float


def nearest(sample: Tensor, clips: Mapping[int, Tensor]) -> Nearest:
    """By squared error, among the clips of its shape. All are [T, H, W, 3] uint8."""
    alike = {number: clip for number, clip in clips.items() if clip.shape == sample.shape}
    values = sample.float()
    number = min(alike, key=lambda n: (values - alike[n]).square().mean().item())
    return Nearest(number, ms_ssim(sample, alike[number]))
