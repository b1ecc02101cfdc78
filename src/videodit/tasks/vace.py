"""VACE: video from a control video, a mask and reference images, any of which may be absent."""

from collections.abc import Sequence
from dataclasses import replace
from typing import ClassVar, Literal

import torch
from torch import Tensor
from torch.nn import functional as F

from videodit.core.batch import Clip, Conditions, Latents, Needs
from videodit.core.seeding import Slot
from videodit.core.shapes import ClipShape
from videodit.models.encoders import Encoders
from videodit.models.family import Codec, Inputs
from videodit.tasks.task import Task, encode_target, mask_of

MaskKind = Literal["inpaint", "outpaint", "extend"]


class VACE(Task):
    """`task=vace`: generate a video through the control branch of a VACE model."""

    label: ClassVar[str] = "vace"
    reads: ClassVar[Needs] = Needs(roles=("control", "mask", "reference"))
    shows_source: ClassVar[bool] = True

    trains: Literal["branch", "all"]
    masks: tuple[MaskKind, ...]

    @classmethod
    def suits(cls, inputs: Inputs) -> bool:
        return inputs.control_branch is not None

    @property
    def draws_inputs(self) -> bool:
        return bool(self.masks)

    def trained_part(self, inputs: Inputs) -> str | None:
        return inputs.control_branch if self.trains == "branch" else None

    def encoding(self, inputs: Inputs) -> str:
        return super().encoding(inputs) + (" and drawn masks" if self.draws_inputs else "")

    def encode(self, clip: Clip, encoders: Encoders, slot: Slot) -> tuple[Latents, Conditions]:
        if self.masks and not clip.extras and clip.pixels is not None:
            mask = draw_mask(self.masks, clip.shape, slot).to(torch.uint8) * 255
            clip = replace(clip, extras={"mask.0": mask[..., None]})
        return super().encode(clip, encoders, slot)

    def condition(self, clip: Clip, encoders: Encoders) -> tuple[Latents, Conditions]:
        codec, target = encoders.codec, encode_target(clip, encoders)
        generated = (mask_of(clip, target.device) > 0.5).float()
        if controls := clip.all_of("control"):
            shown = encoders.on_device(controls[0])
        elif clip.pixels is not None:  # grey where it is generated, or the answer would be given
            shown = encoders.on_device(clip.pixels) * (1 - generated)
        else:
            shown = target.new_zeros(1, 3, 1, 1, 1)
        kept, guide = (codec.encode(shown * part) for part in (1 - generated, generated))
        folded = F.pixel_unshuffle(generated.transpose(1, 2), encoders.format.pixels_per_latent)
        folded = F.interpolate(folded.transpose(1, 2), target.shape[2:], mode="nearest-exact")
        control = torch.cat([kept, guide, folded], dim=1)
        # Each reference is prepended in turn, so they end up in reverse order, as in diffusers.
        for picture in (references := clip.all_of("reference")):
            latent = codec.encode(encoders.on_device(picture[:1]))
            widened = F.pad(latent, (0, 0, 0, 0, 0, 0, 0, control.shape[1] - latent.shape[1]))
            target, control = torch.cat([latent, target], 2), torch.cat([widened, control], 2)
        return {"video": target}, {
            "control": control,
            "references": target.new_ones(1, len(references)),
        }

    def video(self, latents: Latents, conditions: Conditions) -> Tensor:
        return latents["video"][:, :, conditions["references"].shape[1] :]

    def source(self, latents: Latents, conditions: Conditions, codec: Codec) -> Tensor:
        control = self.video({"video": conditions["control"]}, conditions)
        kept, guide, *_ = control.split(latents["video"].shape[1], dim=1)
        return codec.decode(kept) + codec.decode(guide)


def draw_mask(kinds: Sequence[MaskKind], shape: ClipShape, slot: Slot) -> Tensor:
    """Draw a random mask [T, H, W] that is true where the video is to be generated."""
    kind = kinds[int(slot.uniform("mask kind") * len(kinds))]
    mask = torch.zeros(shape.frames, shape.height, shape.width, dtype=torch.bool)
    if kind == "extend":  # from one frame up to half of them are kept; none of a still
        kept = 1 + int(slot.uniform("mask frames") * (shape.frames // 2))
        mask[min(kept, shape.frames - 1) :] = True
        return mask
    rows, columns = _span(shape.height, slot, "rows"), _span(shape.width, slot, "columns")
    mask[:, rows, columns] = True
    return mask if kind == "inpaint" else ~mask


def _span(size: int, slot: Slot, axis: str) -> slice:
    """Draw a stretch of a quarter to three quarters of an axis, anywhere along it."""
    length = round(size * (0.25 + 0.5 * slot.uniform(f"mask {axis}")))
    first = int((size - length + 1) * slot.uniform(f"first of the mask {axis}"))
    return slice(first, first + length)
