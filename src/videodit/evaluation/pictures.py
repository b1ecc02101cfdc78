"""How near one clip is to another. Both are [T, H, W, 3], uint8 RGB."""

import math
from statistics import fmean
from typing import cast

import torch
from torch import Tensor
from torchmetrics.functional.image import (
    multiscale_structural_similarity_index_measure,
    structural_similarity_index_measure,
)

_SCALE_WEIGHTS = (0.0448, 0.2856, 0.3001, 0.2363, 0.1333)  # Wang, Simoncelli and Bovik, 2003
_LEAST_SIDES = (0, 22, 44, 99, 176)  # for each scale, as torchmetrics demands them
_LEAST_ERROR = 1e-10  # so that identical frames score 100 dB, and a mean stays finite


def compare(clip: Tensor, reference: Tensor) -> dict[str, float]:
    """Each is the mean over frames."""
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
    """The mean over frames; 1 is identical.

    Five scales need sides of 176. Smaller frames are scored on the finest scales that fit.
    """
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


def _image(frame: Tensor) -> Tensor:
    """On the CPU: a GPU would compute the variances in TF32, which is too coarse for them."""
    return frame.cpu().permute(2, 0, 1)[None].float() / 255
