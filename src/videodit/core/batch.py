"""What a sample looks like on its way from a tar to the loss."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from videodit.core.seeding import Slot
from videodit.core.shapes import ClipShape

Latents = dict[str, Tensor]
"""Normalised latents by modality. Wan has only "video": [B, C, T, H, W]."""

Conditions = dict[str, Tensor]
"""What a denoiser sees beside the latents and sigma, by name. "text" is [B, tokens, width]."""


@dataclass(frozen=True)
class Clip:
    """A decoded sample. `name` is that of the original file."""

    name: str
    caption: str
    shape: ClipShape
    pixels: Tensor | None
    """[T, H, W, 3], uint8 RGB. None for a validation prompt that has no video."""
    extras: dict[str, Tensor] = field(default_factory=dict)
    """By role and number, such as `mask.0`, cut as `pixels` is. A still has one frame."""


@dataclass(frozen=True)
class EncodedClip:
    """A sample after the codec and the text encoder. Its tensors have a batch size of 1."""

    name: str
    caption: str
    shape: ClipShape
    latents: Latents
    conditions: Conditions


@dataclass(frozen=True)
class Batch:
    """The samples of one forward pass, each with its slot in the global batch."""

    slots: Sequence[Slot]
    names: Sequence[str]
    shape: ClipShape
    latents: Latents
    conditions: Conditions

    @classmethod
    def collate(cls, slots: Sequence[Slot], clips: Sequence[EncodedClip]) -> "Batch":
        return cls(
            slots,
            [clip.name for clip in clips],
            clips[0].shape,
            _concatenate([clip.latents for clip in clips]),
            _concatenate([clip.conditions for clip in clips]),
        )


def _concatenate(parts: Sequence[dict[str, Tensor]]) -> dict[str, Tensor]:
    return {key: torch.cat([part[key] for part in parts]) for key in parts[0]}


def trim_padding(text: Tensor) -> Tensor:
    """text: [1, tokens, width], without the rows of zeros at its end. At least one row is kept."""
    used = text[0].any(dim=1).nonzero()
    return text[:, : int(used[-1]) + 1 if len(used) else 1]


def to_model_range(pixels: Tensor) -> Tensor:
    """[T, H, W, 3] uint8 to [1, 3, T, H, W] in [-1, 1]."""
    return pixels.permute(3, 0, 1, 2)[None].float() / 127.5 - 1


def to_pixels(video: Tensor) -> Tensor:
    """[1, 3, T, H, W] in [-1, 1] to [T, H, W, 3] uint8."""
    levels = ((video[0].float() + 1) * 127.5).round().clamp(0, 255)
    return levels.to(torch.uint8).permute(1, 2, 3, 0).contiguous()
