"""Latent frames that a model is given without noise, and tells from the rest by their sigma."""

import torch
from torch import Tensor
from torch.nn import functional as F

from videodit.core.batch import Conditions


def with_clean_frames(
    video: Tensor, sigma: Tensor, conditions: Conditions, patch: int = 1
) -> tuple[Tensor, Tensor]:
    """Put any `prefix` before the video, and give each clean frame a sigma of 0.

    The sigma returned is still [B] if no frame is clean, and otherwise [B, tokens]. `patch` is the
    number of latents along each side of a token.
    """
    if not conditions.keys() & {"prefix", "given"}:
        return video, sigma
    by_frame = sigma[:, None].expand(-1, video.shape[2])
    if "given" in conditions:
        by_frame = by_frame * ~conditions["given"]
    if (prefix := conditions.get("prefix")) is not None:
        video, by_frame = torch.cat([prefix, video], dim=2), F.pad(by_frame, (prefix.shape[2], 0))
    per_frame = video.shape[3] // patch * (video.shape[4] // patch)
    return video, by_frame.repeat_interleave(per_frame, dim=1)
