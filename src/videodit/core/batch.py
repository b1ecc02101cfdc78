"""What a sample looks like on its way from a tar to the loss."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from videodit.core.seeding import Slot

Latents = dict[str, Tensor]
"""Normalised latents by modality. Wan has only "video": [B, C, T, H, W]."""

Conditions = dict[str, Tensor]
"""What a denoiser sees beside the latents and sigma, by name. "text" is [B, tokens, width]."""


@dataclass(frozen=True)
class Clip:
    """A decoded sample. pixels: [T, H, W, 3], uint8 RGB; name: that of the original file."""

    name: str
    caption: str
    pixels: Tensor


@dataclass(frozen=True)
class EncodedClip:
    """A sample after the codec and the text encoder. Its tensors have a batch size of 1."""

    name: str
    latents: Latents
    conditions: Conditions


@dataclass(frozen=True)
class Batch:
    """The samples of one forward pass, each with its slot in the global batch."""

    slots: Sequence[Slot]
    names: Sequence[str]
    latents: Latents
    conditions: Conditions

    @classmethod
    def collate(cls, slots: Sequence[Slot], clips: Sequence[EncodedClip]) -> "Batch":
        return cls(
            slots,
            [clip.name for clip in clips],
            _concatenate([clip.latents for clip in clips]),
            _concatenate([clip.conditions for clip in clips]),
        )


def _concatenate(parts: Sequence[dict[str, Tensor]]) -> dict[str, Tensor]:
    return {key: torch.cat([part[key] for part in parts]) for key in parts[0]}


def to_model_range(pixels: Tensor) -> Tensor:
    """[T, H, W, 3] uint8 to [1, 3, T, H, W] in [-1, 1]."""
    return pixels.permute(3, 0, 1, 2)[None].float() / 127.5 - 1


def to_pixels(video: Tensor) -> Tensor:
    """[1, 3, T, H, W] in [-1, 1] to [T, H, W, 3] uint8."""
    levels = ((video[0].float() + 1) * 127.5).round().clamp(0, 255)
    return levels.to(torch.uint8).permute(1, 2, 3, 0).contiguous()
