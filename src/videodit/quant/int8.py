"""Rotated INT8, in plain PyTorch: the format that ComfyUI calls `int8_tensorwise` with `convrot`.

Each group of input channels is multiplied by an orthogonal matrix, in the weight and in the input
alike. That leaves their product as it was and spreads the outliers, so one scale for a row will do.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from videodit.quant.linear import as_bf16_values
from videodit.quant.products import Scaled, exact_product
from videodit.quant.storage import Layout, PackedWeight

INT8_MAX = 127
LARGEST_GROUP = 256
GROUPS = (LARGEST_GROUP, 64, 16, 4, 1)


@dataclass(frozen=True)
class Int8Tensor(PackedWeight):
    """A weight [N, K] in rotated INT8. Its group is `group_for(K)`."""

    codes: Tensor
    """The rotated values, as int8 [N, K]."""
    scale: Tensor
    """The fp32 scale of each row, [N, 1]."""

    def dequantize(self) -> Tensor:
        """Return the values that the tensor stands for, in fp32 and no longer rotated."""
        return rotate_exact(self.codes, group_for(self.codes.shape[1])) * self.scale

    def tensors(self, layout: Layout, input_amax: Tensor | None = None) -> dict[str, Tensor]:
        return {"weight": self.codes, "weight_scale": self.scale}

    @classmethod
    def from_tensors(cls, tensors: Mapping[str, Tensor], layout: Layout) -> Self:
        return cls(tensors["weight"], tensors["weight_scale"])


def quantize_int8(weight: Tensor) -> Int8Tensor:
    """Round a matrix to bf16, rotate its rows, and quantize each under a scale of its own."""
    rotated = rotate_exact(as_bf16_values(weight), group_for(weight.shape[1]))
    return Int8Tensor(*round_rows(rotated, rotated.abs().amax(dim=1, keepdim=True)))


def round_rows(x: Tensor, amax: Tensor) -> Scaled:
    """Quantize fp32 rows, given the largest magnitude of each as [rows, 1].

    A row that is not finite keeps that in its scale, since no code can say it.
    """
    scale = amax.clamp(min=1e-30) / INT8_MAX
    return Scaled((x / scale).round().nan_to_num(0, 0, 0).to(torch.int8), scale)


def group_for(width: int) -> int:
    """Return how many channels rotate together: the largest power of 4, to 256, that divides."""
    return next(group for group in GROUPS if width % group == 0)


def rotation(group: int, device: torch.device) -> Tensor:
    """Return the rotation [group, group], which is symmetric and its own inverse.

    It is a Kronecker power of the 4x4 matrix with -1/2 on its anti-diagonal and 1/2 elsewhere.
    Sylvester's Hadamard matrix would load in ComfyUI too, and give noise.
    """
    base, matrix = 0.5 - torch.eye(4, device=device).flip(0), torch.ones(1, 1, device=device)
    while len(matrix) < group:
        matrix = torch.kron(matrix, base)
    return matrix


def rotate(x: Tensor, group: int) -> Tensor:
    """Rotate the last axis in groups, in the dtype of `x`. Doing it again undoes it."""
    if group == 1:
        return x
    return (x.reshape(-1, group) @ rotation(group, x.device).to(x.dtype)).view(x.shape)


def rotate_exact(x: Tensor, group: int, matrix: Tensor | None = None) -> Tensor:
    """Rotate values that bf16 holds exactly, and return fp32. `matrix` is a `rotation` at hand."""
    if group == 1:
        return x.float()
    matrix = rotation(group, x.device) if matrix is None else matrix
    return exact_product(x.reshape(-1, group), matrix).view(x.shape)
