"""A linear whose three products are in FP8: E4M3 for inputs and weights, E5M2 for gradients."""

from typing import Literal

import torch
from torch import Tensor

from videodit.quant.kernels.scaled_mm import ProductChoice, multiply
from videodit.quant.linear import Rounding
from videodit.quant.products import Scaled, ThreeGemms, as_bf16_values, by_sample
from videodit.quant.spread import Axis, Spread

E4M3, E5M2 = torch.float8_e4m3fn, torch.float8_e5m2
Scaling = Literal["tensor", "row"]


def quantize_fp8(x: Tensor, amax: Tensor, dtype: torch.dtype) -> Scaled:
    largest = torch.finfo(dtype).max
    scale = amax.clamp(min=1e-30) / largest
    # Before torch 2.13 the cast does not saturate.
    return Scaled((x / scale).clamp(-largest, largest).to(dtype), scale)


class FP8Gemm(ThreeGemms):
    """Scales are dynamic. A "tensor" is one sample's, so that batch mates never interact."""

    bytes_per_weight = 1

    def __init__(
        self,
        scaling: Scaling = "tensor",
        kernel: ProductChoice = "auto",
        operands: torch.dtype = E4M3,
    ) -> None:
        self.scaling, self.kernel, self.operands = scaling, kernel, operands

    def output(self, x: Tensor, weight: Tensor, spread: Spread) -> Tensor:
        w = self.quantize(weight, spread, "outputs", "inputs")
        return torch.stack(
            [self._times(self.quantize(s, spread, "tokens", "inputs"), w) for s in x]
        )

    def input_gradient(self, grad: Tensor, weight: Tensor, spread: Spread) -> Tensor:
        w = self.quantize(weight.T, spread, "inputs", "outputs")
        grads = [self.quantize(s, spread, "tokens", "outputs", E5M2) for s in grad]
        return torch.stack([self._times(g, w) for g in grads])

    def weight_gradient(self, grad: Tensor, x: Tensor, spread: Spread) -> Tensor:
        total = None
        for number in range(len(x)):
            g = self.quantize(grad[number].T, spread, "outputs", "tokens", E5M2)
            share = self._times(g, self.quantize(x[number].T, spread, "inputs", "tokens"))
            total = share if total is None else total + share
        assert total is not None
        return total

    def quantize(
        self, x: Tensor, spread: Spread, rows: Axis, summed: Axis, dtype: torch.dtype | None = None
    ) -> Scaled:
        """x: [rows, the axis that the product sums over]."""
        amax = spread.max(x.abs().amax(dim=1, keepdim=True), summed)
        if self.scaling == "tensor":
            amax = spread.max(amax.amax(dim=0, keepdim=True), rows)
        return quantize_fp8(x, amax, dtype or self.operands)

    def pack(self, weight: Tensor) -> Scaled:
        return self.quantize(as_bf16_values(weight), Spread(), "outputs", "inputs")

    def roundings(self, x: Tensor, weight: Tensor, spread: Spread) -> dict[str, Rounding]:
        def rounding(t: Tensor, rows: Axis) -> Rounding:
            after = self.quantize(t, spread, rows, "inputs").dequantize()
            return Rounding(t, after, torch.tensor(torch.inf))

        return {
            "input": rounding(by_sample(x)[0], "tokens"),
            "weight": rounding(as_bf16_values(weight), "outputs"),
        }

    def _times(self, a: Scaled, b: Scaled) -> Tensor:
        return multiply(a, b, self.kernel, self.scaling == "row")
