"""Masks drawn at random, for learning to fill a video in. [T, H, W], True where it is generated."""

from collections.abc import Sequence
from typing import Literal

import torch
from torch import Tensor

from videodit.core.seeding import Slot
from videodit.core.shapes import ClipShape

MaskKind = Literal["inpaint", "outpaint", "extend"]


def draw_mask(kinds: Sequence[MaskKind], shape: ClipShape, slot: Slot) -> Tensor:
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
    """From a quarter to three quarters of the axis, anywhere along it."""
    length = round(size * (0.25 + 0.5 * slot.uniform(f"mask {axis}")))
    first = int((size - length + 1) * slot.uniform(f"first of the mask {axis}"))
    return slice(first, first + length)
