"""A linear whose three products are in FP8: E4M3 for inputs and weights, E5M2 for gradients."""

import functools
from collections.abc import Callable
from typing import Literal

import torch
from torch import Tensor

from videodit.core.console import warn
from videodit.core.errors import first_line
from videodit.quant.kernels.scaled_mm import ProductChoice, multiply
from videodit.quant.linear import Axis, Rounding, Spread
from videodit.quant.products import Scaled, ThreeGemms, as_bf16_values, by_sample, stacked

E4M3, E5M2 = torch.float8_e4m3fn, torch.float8_e5m2
Scaling = Literal["tensor", "row"]


def quantize_fp8(x: Tensor, amax: Tensor, dtype: torch.dtype) -> Scaled:
    """Quantize a matrix in bf16 or fp32, given an fp32 `amax` of [rows, 1] or [1, 1]."""
    scale = amax.clamp(min=1e-30) / torch.finfo(dtype).max
    if x.is_cuda and not torch.compiler.is_compiling() and (fused := _fused_cast(x.device)):
        return Scaled(fused(x, scale, dtype), scale)
    return Scaled(plain_cast(x, scale, dtype), scale)


def plain_cast(x: Tensor, scale: Tensor, dtype: torch.dtype) -> Tensor:
    largest = torch.finfo(dtype).max
    # Before torch 2.13 the cast does not saturate.
    return (x / scale).clamp_(-largest, largest).to(dtype)


@functools.cache
def _fused_cast(device: torch.device) -> Callable[..., Tensor] | None:
    """Return the Triton cast, having compared it with the plain one, or else warn."""
    ramp = torch.arange(80 * 70, dtype=torch.float32, device=device).view(80, 70)
    x, scale = (ramp.sin() * (ramp / 200 - 15).exp()).bfloat16().T, 1 + ramp[:70, :1] / 1000
    try:
        from videodit.quant.kernels.fp8_triton import cast

        if all(
            cast(x, scale, d).float().equal(plain_cast(x, scale, d).float()) for d in (E4M3, E5M2)
        ):
            return cast
        reason = "its results differ from the reference's"
    except Exception as error:  # compilers and drivers fail in many ways
        reason = first_line(error)
    warn(f"FP8's fused cast cannot run ({reason}), so it is slow without trainer.compile=true")
    return None


class FP8Gemm(ThreeGemms):
    """One layer's FP8 GEMMs. `tensor` scaling is by sample, so batch mates never interact."""

    bytes_per_weight = 1
    takes_bf16 = True

    def __init__(
        self,
        scaling: Scaling = "tensor",
        kernel: ProductChoice = "auto",
        operands: torch.dtype = E4M3,
    ) -> None:
        self.scaling, self.kernel, self.operands = scaling, kernel, operands

    def output(self, x: Tensor, weight: Tensor, spread: Spread) -> Tensor:
        w = self.quantize(weight, spread, "outputs", "inputs")
        return stacked([self._times(self.quantize(s, spread, "tokens", "inputs"), w) for s in x])

    def input_gradient(self, grad: Tensor, weight: Tensor, spread: Spread) -> Tensor:
        w = self.quantize(weight.T, spread, "inputs", "outputs")
        grads = [self.quantize(s, spread, "tokens", "outputs", E5M2) for s in grad]
        return stacked([self._times(g, w) for g in grads])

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
        """Quantize a matrix whose axes are `rows` and `summed`, the one that the product sums."""
        least, most = x.aminmax(dim=1, keepdim=True)  # one pass, where `abs` would add two
        amax = spread.max(most.maximum(-least).float(), summed)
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
            "input": rounding(by_sample(as_bf16_values(x))[0], "tokens"),
            "weight": rounding(as_bf16_values(weight), "outputs"),
        }

    def _times(self, a: Scaled, b: Scaled) -> Tensor:
        return multiply(a, b, self.kernel, self.scaling == "row")
