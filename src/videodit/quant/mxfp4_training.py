"""MXFP4 training: all three products in FP4, each operand blocked along the axis that is summed."""

from typing import ClassVar, Literal, Self

import torch
from pydantic import model_validator
from torch import Tensor

from videodit.quant import mxfp4
from videodit.quant.fp8_gemm import E5M2, FP8Gemm
from videodit.quant.linear import Rounding
from videodit.quant.mxfp4 import MXFP4Tensor, ScaleRule, hadamard, round_to_mxfp4
from videodit.quant.products import (
    ThreeGemms,
    as_bf16_values,
    by_sample,
    exact_product,
    pad_to,
    some_rows,
)
from videodit.quant.recipe import LinearRecipe
from videodit.quant.spread import Spread


class MXFP4(LinearRecipe):
    """The precision `mxfp4`: each linear's forward product in MXFP4, and its backward ones too."""

    label: ClassVar[str] = "mxfp4"
    block_size: ClassVar[int] = mxfp4.BLOCK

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

    def pack(self, weight: Tensor) -> MXFP4Tensor:
        return mxfp4.quantize_mxfp4(as_bf16_values(weight), self.scale_rule, tiles=True)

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
            return self._round(hadamard(t.permute(2, 0, 1)), stochastic=stochastic).flatten(1)

        return exact_product(along_tokens(grad, self.stochastic), along_tokens(x, False))

    def roundings(self, x: Tensor, weight: Tensor, spread: Spread) -> dict[str, Rounding]:
        def rounding(t: Tensor, tiles: bool) -> Rounding:
            t = pad_to(t, mxfp4.BLOCK)
            return Rounding(t, self._round(t, tiles=tiles), mxfp4.limits(t, self.rule, tiles))

        return {
            "input": rounding(some_rows(by_sample(as_bf16_values(x))), False),
            "weight": rounding(as_bf16_values(weight), True),
        }

    def _round(self, x: Tensor, tiles: bool = False, stochastic: bool = False) -> Tensor:
        return round_to_mxfp4(x, self.rule, tiles=tiles, stochastic=stochastic)
