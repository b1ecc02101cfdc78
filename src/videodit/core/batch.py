"""What a sample looks like on its way from a tar to the loss."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import torch
from torch import Tensor

from videodit.core.device import to_device
from videodit.core.errors import UserError
from videodit.core.seeding import Slot
from videodit.core.shapes import ClipShape

Latents = dict[str, Tensor]
"""Normalised latents by modality: "video" [B, C, T, H, W], and any "audio" [B, tokens, C]."""

Conditions = dict[str, Tensor]
"""What a denoiser sees beside the latents and sigma. `text` and `fps` are always there.

text, audio_text: [B, tokens, width]; any other text tensors are as `LatentFormat.extra_text` says
fps: [B]
sounding: [B], beside audio latents; false for a silent sample, whose latents stand for nothing
prefix: [B, C, frames, H, W], clean latent frames that stand before the noisy ones, at sigma 0
parallel: [B], present if the prefix shows the same moments as the clip, and not earlier ones
given: [B, T], true for a latent frame that has been left clean
frames: [B, 4 + C, T, H, W], which pixel frames are given, then the latents of a clip of only those
images: [B, images, tokens, width], from the image encoder
control: [B, 2C + 64, T, H, W], the latents of what is kept and of what guides, then the mask
references: [B, frames], whose width counts the reference images at the start of `control`
loss_mask: [B, 1, T, H, W], from 0 to 1; only the loss reads it
"""


@dataclass(frozen=True)
class Needs:
    """What a task asks of a sample. A sample that falls short is skipped."""

    roles: tuple[str, ...] = ()
    """The kinds of extra picture that the task reads if a sample has them, such as `mask`."""
    source: bool = False
    """Whether a sample must have a source picture."""
    motion: bool = False
    """Whether a sample must be a video, and not a still."""


class Sound(NamedTuple):
    """A clip's stereo sound."""

    samples: Tensor
    """The left and right channels, as fp32 [2, n] in [-1, 1]."""
    rate: int


@dataclass(frozen=True)
class Preview:
    """What a sample of `data.val` asks of its own video. None leaves it to the run."""

    seed: int | None = None
    strength: float | None = None
    """The factor on the LoRA that is training."""


@dataclass(frozen=True)
class Clip:
    """A decoded sample. `name` is that of the original file."""

    name: str
    caption: str
    shape: ClipShape
    pixels: Tensor | None
    """The frames, as uint8 RGB [T, H, W, 3]. None for a prompt that has no video."""
    extras: dict[str, Tensor] = field(default_factory=dict)
    """More pictures, such as `mask.0`, cut as `pixels` is. A still has one frame."""
    sound: Sound | None = None
    """The sound, or None if the clip is silent or the model makes no sound."""
    preview: Preview = Preview()

    def pin_memory(self) -> "Clip":
        pixels = None if self.pixels is None else self.pixels.pin_memory()
        return replace(self, pixels=pixels, extras=_pinned(self.extras))

    def all_of(self, kind: str) -> list[Tensor]:
        """Return the extras of one kind, such as `reference`, in order."""
        numbered = (name.partition(".") for name in self.extras)
        numbers = sorted(int(number) for own, _, number in numbered if own == kind)
        return [self.extras[f"{kind}.{number}"] for number in numbers]


@dataclass(frozen=True)
class EncodedClip:
    """A sample after the codec and the text encoder. Its tensors have a batch size of 1."""

    name: str
    caption: str
    shape: ClipShape
    latents: Latents
    conditions: Conditions
    preview: Preview = Preview()

    def to(self, device: torch.device) -> "EncodedClip":
        latents, conditions = (
            {name: to_device(x, device) for name, x in tensors.items()}
            for tensors in (self.latents, self.conditions)
        )
        return replace(self, latents=latents, conditions=conditions)

    def pin_memory(self) -> "EncodedClip":
        return replace(self, latents=_pinned(self.latents), conditions=_pinned(self.conditions))


def _pinned(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    return {name: tensor.contiguous().pin_memory() for name, tensor in tensors.items()}


@dataclass(frozen=True)
class Batch:
    """The samples of one forward pass, each with its slot in the global batch."""

    slots: Sequence[Slot]
    names: Sequence[str]
    shape: ClipShape
    latents: Latents
    conditions: Conditions
    negative: Conditions = field(default_factory=dict)
    """The text that guidance steers away from, for a method that asks for it."""
    prompts: Mapping[str, Conditions] = field(default_factory=dict)
    """The text of each of the method's `other_prompts`, with a batch size of 1."""

    @classmethod
    def collate(
        cls,
        slots: Sequence[Slot],
        clips: Sequence[EncodedClip],
        negative: Conditions | None = None,
        prompts: Mapping[str, Conditions] | None = None,
    ) -> "Batch":
        """Concatenate samples of one shape, and repeat the `negative` text for each."""
        return cls(
            slots,
            [clip.name for clip in clips],
            clips[0].shape,
            _concatenate([clip.latents for clip in clips]),
            _concatenate([clip.conditions for clip in clips]),
            {name: x.expand(len(clips), *x.shape[1:]) for name, x in (negative or {}).items()},
            prompts or {},
        )

    def text_of(self, prompts: Sequence[str]) -> Conditions:
        """Return the text of one of `Batch.prompts` for each sample."""
        return _concatenate([self.prompts[prompt] for prompt in prompts])

    def noise(self, purpose: str = "noise") -> Latents:
        """Draw noise shaped like the latents, from each sample's slot. Each `purpose` differs."""

        def draw(modality: str, like: Tensor) -> Tensor:
            sources = (slot.generator(f"{modality} {purpose}") for slot in self.slots)
            drawn = [torch.randn(like.shape[1:], generator=source) for source in sources]
            return to_device(torch.stack(drawn), like.device)

        return {modality: draw(modality, x) for modality, x in self.latents.items()}


def _concatenate(parts: Sequence[dict[str, Tensor]]) -> dict[str, Tensor]:
    for key, first in parts[0].items():
        if any(part[key].shape != first.shape for part in parts):
            raise UserError(
                "the samples of a batch differ in their number of reference images or source "
                "frames: use data.batch_size=1, and data.global_batch_size for a larger batch"
            )
    return {key: torch.cat([part[key] for part in parts]) for key in parts[0]}


def trim_padding(text: Tensor) -> Tensor:
    """Return a text [1, tokens, width] without its trailing rows of zeros, but keep one row."""
    used = text[0].any(dim=1).nonzero()
    return text[:, : int(used[-1]) + 1 if len(used) else 1]


def to_model_range(pixels: Tensor) -> Tensor:
    """Turn uint8 pixels [T, H, W, 3] into video [1, 3, T, H, W] in [-1, 1]."""
    return pixels.permute(3, 0, 1, 2)[None].float() / 127.5 - 1


def to_pixels(video: Tensor) -> Tensor:
    """Turn video [1, 3, T, H, W] in [-1, 1] into uint8 pixels [T, H, W, 3]."""
    levels = ((video[0].float() + 1) * 127.5).round().clamp(0, 255)
    return levels.to(torch.uint8).permute(1, 2, 3, 0).contiguous()
