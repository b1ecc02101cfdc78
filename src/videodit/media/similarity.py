"""MS-SSIM, SSIM and PSNR between two clips, and the movement in one. All are uint8 [T, H, W, 3].

torchmetrics is imported late: it takes seconds, and `sample` and `export` score nothing.
"""

import math
from collections.abc import Mapping
from statistics import fmean
from typing import NamedTuple, cast

import torch
from torch import Tensor

_SCALE_WEIGHTS = (0.0448, 0.2856, 0.3001, 0.2363, 0.1333)  # Wang, Simoncelli and Bovik, 2003
_LEAST_SIDES = (0, 22, 44, 99, 176)  # for each scale, as torchmetrics demands them
_LEAST_ERROR = 1e-10  # so that identical frames score 100 dB, and a mean stays finite


def compare(clip: Tensor, reference: Tensor) -> dict[str, float]:
    """Return MS-SSIM, SSIM and PSNR, each as the mean over frames."""
    from torchmetrics.functional.image import structural_similarity_index_measure

    frames = [(_image(a), _image(b)) for a, b in zip(clip, reference, strict=True)]
    errors = [max(float((a - b).square().mean()), _LEAST_ERROR) for a, b in frames]
    return {
        "ms_ssim": ms_ssim(clip, reference),
        "ssim": fmean(
            float(cast(Tensor, structural_similarity_index_measure(*f, data_range=1.0)))
            for f in frames
        ),
        "psnr": fmean(-10 * math.log10(error) for error in errors),
    }


def ms_ssim(clip: Tensor, reference: Tensor) -> float:
    """Return the mean MS-SSIM over frames, where 1 is identical.

    Five scales need sides of 176. Smaller frames are scored on the finest scales that fit.
    """
    from torchmetrics.functional.image import multiscale_structural_similarity_index_measure

    scales = sum(side <= min(clip.shape[1:3]) for side in _LEAST_SIDES)
    weights = _SCALE_WEIGHTS[:scales]
    if scales < len(_SCALE_WEIGHTS):
        weights = tuple(weight / sum(weights) for weight in weights)
    scores = [
        multiscale_structural_similarity_index_measure(
            _image(a), _image(b), data_range=1.0, betas=weights, normalize="relu"
        )
        for a, b in zip(clip, reference, strict=True)
    ]
    return torch.stack(scores).mean().item()


def movement(clip: Tensor) -> dict[str, float]:
    """Split the mean change from frame to frame, in levels of 255, into motion and flicker.

    Of a pixel's two successive changes, flicker is the part that the second takes back, and motion
    is the part that lasts. A clip of fewer than three frames has neither.
    """
    motion, flicker = [], []
    for before, frame, after in zip(clip, clip[1:], clip[2:], strict=False):
        first, second = frame.float() - before, after.float() - frame
        motion.append((first + second).abs().mean().item() / 2)
        flicker.append((first.abs() + second.abs() - (first + second).abs()).mean().item() / 2)
    return {"flicker": fmean(flicker), "motion": fmean(motion)} if motion else {}


def _image(frame: Tensor) -> Tensor:
    """Return a frame as [1, 3, H, W] on the CPU. A GPU's TF32 is too coarse for the variances."""
    return frame.cpu().permute(2, 0, 1)[None].float() / 255


class Nearest(NamedTuple):
    """The clip that is nearest to a sample, and the sample's MS-SSIM against it."""

    number: int
    ms_ssim: float


def nearest(sample: Tensor, clips: Mapping[int, Tensor]) -> Nearest:
    """Find the clip of the sample's shape with the least squared error, and score it."""
    alike = {number: clip for number, clip in clips.items() if clip.shape == sample.shape}
    values = sample.float()
    number = min(alike, key=lambda n: (values - alike[n]).square().mean().item())
    return Nearest(number, ms_ssim(sample, alike[number]))
