"""The NVFP4 format, in plain PyTorch. This file is the definition that the kernels must equal.

A value is `code * block scale * global scale`: an E2M1 code, one E4M3 scale for 16 neighbours along
the last axis, and one fp32 scale. The order of the fp32 operations is that of flashinfer's
reference quantizer. It matters, because bf16 inputs often land exactly between two codes.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple, Self

import torch
from torch import Tensor

from videodit.core.errors import UserError
from videodit.quant.products import pad_to
from videodit.quant.storage import Layout, PackedWeight

E2M1_VALUES = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)
E2M1_MAX = 6.0


def round_to_e2m1(x: Tensor, stochastic: bool = False) -> Tensor:
    """Round to the nearest E2M1 value, with ties to even, saturating at 6. -0 becomes 0.

    `stochastic` takes either neighbour, with the chances that make the mean right.
    """
    x = x.clamp(-E2M1_MAX, E2M1_MAX)
    spacing = (x.abs() / 2).floor().clamp(0.5, 2.0)  # 0.5 below 2, 1 below 4, then 2
    steps = x / spacing
    if stochastic:
        return (steps.floor() + (torch.rand_like(x) < steps - steps.floor())) * spacing + 0.0
    return steps.round() * spacing + 0.0


def pack_codes(elements: Tensor) -> Tensor:
    """Pack E2M1 values [..., K] into uint8 [..., K/2], with the even element in the low nibble."""
    index = torch.bucketize(elements.abs(), _magnitudes(elements.device))
    nibbles = (index.clamp(max=7) + 8 * (elements < 0)).to(torch.uint8)
    return nibbles[..., 0::2] | (nibbles[..., 1::2] << 4)


def unpack_codes(codes: Tensor) -> Tensor:
    """Undo `pack_codes`, and return fp32 values."""
    magnitudes = _magnitudes(codes.device)
    values = torch.cat([magnitudes, -magnitudes])
    # Both elements of each of the 256 bytes, as one 64-bit number, so that one lookup does.
    pairs = torch.cartesian_prod(values, values).flip(1).contiguous().view(torch.int64).flatten()
    return (
        pairs.index_select(0, codes.flatten().int()).view(torch.float32).view(*codes.shape[:-1], -1)
    )


def _magnitudes(device: torch.device) -> Tensor:
    """Return `E2M1_VALUES`, computed on the device: a copy from the host would wait for a GPU."""
    code = torch.arange(8, dtype=torch.float32, device=device)
    return (code / 2).maximum(code - 2).maximum(2 * code - 8)


BLOCK = 16
_E4M3 = torch.float8_e4m3fn
E4M3_MAX = 448.0
UNIT_AMAX = E4M3_MAX * E2M1_MAX
"""The amax at which the global scale is 1."""
# Up to here the smallest block scale (2^-9) over the encode scale is a normal fp32 number. Only
# tensors with an amax below 3e-32, all-zero ones among them, reach it.
MAX_ENCODE_SCALE = 2.0**116


@dataclass(frozen=True)
class NVFP4Tensor(PackedWeight):
    """A tensor of shape [..., K] packed in NVFP4."""

    codes: Tensor
    """The E2M1 codes, as uint8 [..., K/2] with the even element in the low nibble."""
    scales: Tensor
    """The row-major block scales, float8_e4m3fn [..., K/16]. NaN marks a non-finite block."""
    global_scale: Tensor
    """The fp32 decode scale, a scalar."""

    @classmethod
    def nearest(cls, x: Tensor, scales: Tensor, global_scale: Tensor) -> Self:
        """Round fp32 [rows, K] to the nearest codes under block scales [rows, K/16] of your own.

        Those are first rounded to E4M3. `global_scale` is the fp32 decode scale, a scalar.
        """
        blocks = x.unflatten(1, (-1, BLOCK))
        scales = scales.float().clamp(max=E4M3_MAX).to(_E4M3).float()
        steps = (scales * global_scale)[..., None]
        codes = round_to_e2m1(torch.where(steps > 0, blocks / steps, 0.0))
        # The codes have no NaN, so a weight that has diverged shows in the scales.
        scales = scales.where(blocks.isfinite().all(dim=2), torch.nan)
        return cls(pack_codes(codes.flatten(1)), scales.to(_E4M3), global_scale.reshape(()))

    def elements(self) -> Tensor:
        """Return each code times its block scale, in fp32 and without the global scale."""
        blocks = unpack_codes(self.codes).unflatten(-1, (-1, BLOCK))
        return (blocks * self.scales.float()[..., None]).flatten(-2)

    def dequantize(self) -> Tensor:
        """Return the values that the tensor stands for, in fp32."""
        return self.elements() * self.global_scale

    def tensors(self, layout: Layout, input_amax: Tensor | None = None) -> dict[str, Tensor]:
        codes, scales = self.codes, self.scales
        if layout == "comfyui":
            if len(codes) % BLOCK:
                raise UserError(f"has {len(codes)} outputs, which ComfyUI would pad: exclude it")
            codes, scales = _swap_nibbles(codes), swizzle(scales.view(torch.uint8)).view(_E4M3)
        stored = {"weight": codes, "weight_scale": scales, "weight_scale_2": self.global_scale}
        if input_amax is not None:
            stored["input_scale"] = encode_scale(input_amax.float().reshape(())).reciprocal()
        return stored

    @classmethod
    def from_tensors(cls, tensors: Mapping[str, Tensor], layout: Layout) -> Self:
        codes, scales = tensors["weight"], tensors["weight_scale"]
        if layout == "comfyui":
            rows, blocks = len(codes), 2 * codes.shape[1] // BLOCK
            scales = unswizzle(scales.view(torch.uint8))[:rows, :blocks].contiguous().view(_E4M3)
            codes = _swap_nibbles(codes)
        return cls(codes, scales, tensors["weight_scale_2"])


def _swap_nibbles(codes: Tensor) -> Tensor:
    return (codes << 4) | (codes >> 4)


class Operand(NamedTuple):
    """A quantized tensor as an ordinary GEMM takes it, with one global scale for each sample."""

    values: Tensor
    """Each code times its block scale, as [samples, rows, K]. bf16 holds those exactly."""
    global_scale: Tensor
    """The fp32 decode scales [samples], to be applied after the GEMM."""


def quantize_nvfp4(x: Tensor, amax: Tensor | None = None) -> NVFP4Tensor:
    """Round `x` to bf16, then quantize it along its last axis under one global scale.

    That scale comes from `amax`, if `x` shares it with other tensors, or else from `x` itself.
    """
    if not x.is_floating_point() or x.numel() == 0 or x.ndim == 0 or x.shape[-1] % BLOCK:
        raise UserError(
            f"NVFP4 needs a non-empty floating-point tensor whose last axis is a multiple of "
            f"{BLOCK}, not {x.dtype} of shape {tuple(x.shape)}"
        )
    codes, scales, global_scale = reference_pack(x.detach().reshape(1, -1, x.shape[-1]), amax)
    scales = scales.view(_E4M3).reshape(*x.shape[:-1], -1)
    return NVFP4Tensor(codes.reshape(*x.shape[:-1], -1), scales, global_scale[0])


def reference_pack(x: Tensor, amax: Tensor | None) -> tuple[Tensor, Tensor, Tensor]:
    """Pack [samples, rows, K] into codes [R, K/2], scale bytes [R, K/16] and decode scales.

    R is samples * rows, and each sample has its own decode scale.
    """
    elements, scales, global_scale = _quantize(x, amax)
    scales = scales.view(-1, x.shape[2] // BLOCK).to(_E4M3).view(torch.uint8)
    return pack_codes(elements.view(-1, x.shape[2])), scales, global_scale


def values_and_limits(x: Tensor, amax: Tensor) -> tuple[Tensor, Tensor]:
    """Return [samples, rows, K] after rounding, and the largest magnitude of each value's block."""
    elements, scales, global_scale = _quantize(x, amax)
    scales = (scales * global_scale.view(-1, 1, 1)).expand_as(elements)
    limits = torch.where(scales > 0, E2M1_MAX * scales, torch.inf)  # those are flushed instead
    return (elements * scales).view(x.shape), limits.reshape(x.shape)


def encode_scale(amax: Tensor) -> Tensor:
    """Return the global scale that maps `amax` to the largest code at the largest block scale."""
    # `number / tensor` would multiply by a reciprocal, which differs in the last bit.
    return (torch.full_like(amax, UNIT_AMAX) / amax).clamp(max=MAX_ENCODE_SCALE)


def reference_amax(x: Tensor) -> Tensor:
    """Return each sample's largest finite magnitude, after rounding to bf16."""
    # Counting an inf would shrink the encode scale until every other value became zero.
    return x.to(torch.bfloat16).float().abs().nan_to_num(nan=0.0, posinf=0.0).flatten(1).amax(dim=1)


def reference_operand(x: Tensor, dtype: torch.dtype, amax: Tensor | None = None) -> Operand:
    """Quantize [samples, rows, K]. `amax` is that of the whole samples, if `x` is only a part."""
    elements, scales, global_scale = _quantize(x, amax)
    return Operand((elements * scales).reshape(x.shape).to(dtype), global_scale)


def _quantize(x: Tensor, amax: Tensor | None = None) -> tuple[Tensor, Tensor, Tensor]:
    """Return E2M1 values [samples, blocks, 16], scales [samples, blocks, 1] and decode scales."""
    blocks = x.to(torch.bfloat16).float().reshape(len(x), -1, BLOCK)
    block_max = blocks.abs().amax(dim=2, keepdim=True)
    encode = encode_scale(reference_amax(x) if amax is None else amax).view(-1, 1, 1)
    decode = encode.reciprocal()
    scales = (encode * (block_max * (1 / E2M1_MAX))).clamp(max=E4M3_MAX)
    scales = torch.where(block_max.isfinite(), scales.to(_E4M3).float(), torch.nan)

    scaled = torch.where(scales > 0, blocks * (scales * decode).reciprocal(), 0.0)
    return round_to_e2m1(scaled), scales, decode.flatten()


def swizzled_shape(rows: int, columns: int) -> tuple[int, int]:
    return (rows + 127) // 128 * 128, (columns + 3) // 4 * 4


def swizzle(scales: Tensor) -> Tensor:
    """Reorder row-major uint8 [..., rows, columns], padding it with zeros to `swizzled_shape`."""
    padded = pad_to(pad_to(scales, 4), 128, -2)
    tiles = padded.reshape(-1, 4, 32, padded.shape[-1] // 4, 4)
    return tiles.transpose(1, 3).reshape(padded.shape)


def unswizzle(scales: Tensor) -> Tensor:
    """Undo `swizzle`'s order, and keep its padding."""
    tiles = scales.reshape(-1, scales.shape[-1] // 4, 32, 4, 4)
    return tiles.transpose(1, 3).reshape(scales.shape)


SEARCHED = range(-2, 7)
"""The block scales that are tried, in E4M3 steps from the one that maps the maximum to 6."""
_LARGEST_SCALE = 126  # the byte of 448


class NVFP4Grid:
    """Calibration's `Grid`: the E2M1 codes, under a search of each block's scale."""

    def __init__(self, amax: Tensor) -> None:
        # The largest block's scale is 2/3 of the largest there is, so the search has room above.
        self.unit = (amax.float() / (4 * E4M3_MAX)).clamp(min=1e-30)
        self._steps = torch.tensor(SEARCHED, device=amax.device)[:, None]

    def candidates(self, block: Tensor) -> Tensor:
        nearest = (block.abs().amax(dim=0) / (E2M1_MAX * self.unit)).clamp(max=E4M3_MAX)
        tried = (nearest.to(torch.float8_e4m3fn).view(torch.uint8) + self._steps).clamp(
            1, _LARGEST_SCALE
        )
        return tried.to(torch.uint8).view(torch.float8_e4m3fn).float() * self.unit

    def round(self, x: Tensor) -> Tensor:
        return round_to_e2m1(x)

    def packed(self, codes: Tensor, scales: Tensor) -> NVFP4Tensor:
        return NVFP4Tensor(
            pack_codes(codes), (scales / self.unit).to(torch.float8_e4m3fn), self.unit
        )
