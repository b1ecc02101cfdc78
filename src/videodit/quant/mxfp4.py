"""MXFP4, which is E2M1 codes with a power of two for each 32, and training in it."""

from dataclasses import dataclass
from typing import ClassVar, Literal, Self

import torch
from pydantic import model_validator
from torch import Tensor

from videodit.quant.fp8_gemm import E5M2, FP8Gemm
from videodit.quant.linear import Rounding, Spread, as_bf16_values
from videodit.quant.nvfp4 import E2M1_MAX, pack_codes, round_to_e2m1, unpack_codes
from videodit.quant.products import ThreeGemms, by_sample, exact_product, pad_to, some_rows
from videodit.quant.recipe import LinearRecipe
from videodit.quant.storage import PackedWeight

BLOCK = 32
ScaleRule = Literal["even", "floor", "rceil"]
"""The scale's exponent for a block whose largest magnitude is b.

`floor`, the MX specification's, is floor(log2 b) - 2. `even` adds 1 if b's significand is 1.75 or
more. `rceil` is ceil(log2(b / 6)), and never clips.
"""


class MXFP4(LinearRecipe):
    """The precision `mxfp4`: each linear's forward product in MXFP4, and its backward ones too."""

    label: ClassVar[str] = "mxfp4"
    block_size: ClassVar[int] = BLOCK

    scale_rule: ScaleRule = "even"
    stochastic_rounding: bool = False
    backward: Literal["mxfp4", "fp8"] = "mxfp4"

    @model_validator(mode="after")
    def _rounding_has_a_use(self) -> Self:
        if self.stochastic_rounding and self.backward == "fp8":
            raise ValueError("stochastic_rounding is for FP4 gradients: remove it, or backward=fp8")
        return self

    def gemm(self) -> "MXFP4Gemm":
        return MXFP4Gemm(self.scale_rule, self.stochastic_rounding, self.backward == "fp8")

    def describe_gemm(self, device: torch.device) -> str:
        backward = "FP8 backward" if self.backward == "fp8" else "backward too"
        return f"MXFP4 forward, {backward}, emulated"


class MXFP4Gemm(ThreeGemms):
    """One layer's emulated MXFP4 GEMMs. The backward ones may be in FP8 instead."""

    def __init__(self, rule: ScaleRule, stochastic: bool, fp8_backward: bool) -> None:
        self.rule, self.stochastic = rule, stochastic
        # No GPU multiplies E5M2 by E5M2.
        self.fp8 = FP8Gemm("tensor", "reference", E5M2) if fp8_backward else None

    def output(self, x: Tensor, weight: Tensor, spread: Spread) -> Tensor:
        return exact_product(self._round(x).flatten(0, 1), self._round(weight, tiles=True))

    def input_gradient(self, grad: Tensor, weight: Tensor, spread: Spread) -> Tensor:
        if self.fp8 is not None:
            return self.fp8.input_gradient(grad, weight, spread)
        rounded = self._round(grad, stochastic=self.stochastic).flatten(0, 1)
        return exact_product(rounded, self._round(weight.T, tiles=True))

    def weight_gradient(self, grad: Tensor, x: Tensor, spread: Spread) -> Tensor:
        if self.fp8 is not None:
            return self.fp8.weight_gradient(grad, x, spread)

        def along_tokens(t: Tensor, stochastic: bool) -> Tensor:
            """Round along the tokens, padding each sample alone so that no block holds two."""
            return self._round(_hadamard(t.permute(2, 0, 1)), stochastic=stochastic).flatten(1)

        return exact_product(along_tokens(grad, self.stochastic), along_tokens(x, False))

    def pack(self, weight: Tensor) -> "MXFP4Tensor":
        return quantize_mxfp4(as_bf16_values(weight), self.rule, tiles=True)

    def rounded_input(self, x: Tensor) -> Tensor:
        return self._round(as_bf16_values(x))[..., : x.shape[-1]]

    def rounded_weight(self, weight: Tensor) -> Tensor:
        return self._round(as_bf16_values(weight), tiles=True)[:, : weight.shape[1]]

    def roundings(self, x: Tensor, weight: Tensor, spread: Spread) -> dict[str, Rounding]:
        def rounding(t: Tensor, tiles: bool) -> Rounding:
            t = pad_to(t, BLOCK)
            return Rounding(t, self._round(t, tiles=tiles), _limits(t, self.rule, tiles))

        return {
            "input": rounding(some_rows(by_sample(as_bf16_values(x))), False),
            "weight": rounding(as_bf16_values(weight), True),
        }

    def _round(self, x: Tensor, tiles: bool = False, stochastic: bool = False) -> Tensor:
        return round_to_mxfp4(x, self.rule, tiles=tiles, stochastic=stochastic)


@dataclass(frozen=True)
class MXFP4Tensor(PackedWeight):
    """A matrix [rows, K] packed in MXFP4."""

    codes: Tensor
    """The E2M1 codes, as uint8 [rows, K/2] with the even element in the low nibble."""
    scales: Tensor
    """The E8M0 scales, as uint8 [rows, K/32]: the exponent plus 127, or 255 for inf or NaN."""

    def dequantize(self) -> Tensor:
        return unpack_codes(self.codes) * _scale(self.scales.int()).repeat_interleave(BLOCK, -1)


def quantize_mxfp4(x: Tensor, rule: ScaleRule = "even", tiles: bool = False) -> MXFP4Tensor:
    """Pack an fp32 matrix [rows, K], padding K to whole blocks."""
    x = pad_to(x, BLOCK)
    exponents = _exponents(x, rule, tiles)
    elements = round_to_e2m1(_blocks(x) / _scale(exponents)[..., None]).flatten(-2)
    return MXFP4Tensor(pack_codes(elements), exponents.to(torch.uint8))


def round_to_mxfp4(
    x: Tensor, rule: ScaleRule, *, tiles: bool = False, stochastic: bool = False
) -> Tensor:
    """Round fp32 [..., rows, K] to the values of `quantize_mxfp4`, which bf16 holds exactly."""
    x = pad_to(x, BLOCK)
    scale = _scale(_exponents(x, rule, tiles))[..., None]
    return (round_to_e2m1(_blocks(x) / scale, stochastic) * scale).flatten(-2)


def _limits(x: Tensor, rule: ScaleRule, tiles: bool) -> Tensor:
    """Return the largest magnitude that each value's block can hold."""
    scale = _scale(_exponents(pad_to(x, BLOCK), rule, tiles))
    return (E2M1_MAX * scale).repeat_interleave(BLOCK, -1)


def _hadamard(x: Tensor) -> Tensor:
    """Apply the orthonormal 16-point Hadamard transform along the last axis.

    It cancels in a product whose two operands have both had it.
    """
    rows = torch.arange(16, device=x.device)
    both = rows[:, None] & rows
    parity = (both + (both >> 1) + (both >> 2) + (both >> 3)) & 1
    with torch.autocast(x.device.type, enabled=False):
        return (pad_to(x, 16).unflatten(-1, (-1, 16)) @ (0.25 - 0.5 * parity)).flatten(-2)


def _blocks(x: Tensor) -> Tensor:
    return x.unflatten(-1, (-1, BLOCK))


def _exponents(x: Tensor, rule: ScaleRule, tiles: bool) -> Tensor:
    """Return each block's biased exponent.

    With `tiles`, 32 rows share each one, so that it serves the transposed matrix too.
    """
    largest = _blocks(x).abs().amax(dim=-1)
    if tiles:
        tiled = pad_to(largest, BLOCK, -2).unflatten(-2, (-1, BLOCK)).amax(dim=-2)
        largest = tiled.repeat_interleave(BLOCK, -2)[..., : x.shape[-2], :]
    if rule == "rceil":
        biased = ((largest / E2M1_MAX).view(torch.int32) + 0x7FFFFF) >> 23
    else:
        biased = ((largest.view(torch.int32) + (1 << 21 if rule == "even" else 0)) >> 23) - 2
    return torch.where(largest.isfinite(), biased.clamp(0, 254), 255)


def _scale(exponents: Tensor) -> Tensor:
    """2^-127 is a subnormal number, with bits of its own."""
    powers = (exponents << 23).clamp(min=1 << 22).view(torch.float32)
    return torch.where(exponents == 255, torch.nan, powers)
