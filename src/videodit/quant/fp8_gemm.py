"""A linear whose three products are in FP8: E4M3 for inputs and weights, E5M2 for gradients."""

import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Literal, Self

import torch
from torch import Tensor

from videodit.core.console import warn
from videodit.core.errors import UserError, first_line
from videodit.quant.kernels.scaled_mm import ProductChoice, multiply
from videodit.quant.linear import Axis, Grid, Rounding, Spread, as_bf16_values
from videodit.quant.products import ByteGrid, Scaled, ThreeGemms, by_sample, stacked
from videodit.quant.storage import Layout, PackedWeight, Storage

E4M3, E5M2 = torch.float8_e4m3fn, torch.float8_e5m2
Scaling = Literal["tensor", "row"]
_LARGEST = torch.finfo(E4M3).max
_HEADROOM = 2
"""FP8's range has room to spare, so its static scale covers this many times the largest input."""


@dataclass(frozen=True)
class FP8Tensor(PackedWeight):
    """A weight [N, K] in E4M3, with fp32 scales of [N, 1] or [1, 1]."""

    values: Tensor
    scale: Tensor

    def dequantize(self) -> Tensor:
        return self.values.float() * self.scale

    def tensors(self, layout: Layout, input_amax: Tensor | None = None) -> dict[str, Tensor]:
        """With a static input scale the weight has one scale too, and otherwise one a row."""
        if layout == "comfyui" and len(self.scale) > 1:
            raise UserError(
                "has FP8 scales by row, which ComfyUI lacks: add precision.scaling=tensor"
            )
        if input_amax is None:
            return {
                "weight": self.values,
                "weight_scale": self.scale[:, 0].expand(len(self.values)),
            }
        return {
            "weight": self.values,
            "weight_scale": self.scale.reshape(()),
            "input_scale": input_amax.float().reshape(()) / _LARGEST,
        }

    @classmethod
    def from_tensors(cls, tensors: Mapping[str, Tensor], layout: Layout) -> Self:
        return cls(tensors["weight"], tensors["weight_scale"].view(-1, 1))

    def as_loaded(self) -> Tensor:
        """Decode it, since quantizing that again gives the same codes."""
        return self.dequantize()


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
        self.storage = _Storage(scaling)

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

    def pack(self, weight: Tensor) -> FP8Tensor:
        return FP8Tensor(*self.quantize(as_bf16_values(weight), Spread(), "outputs", "inputs"))

    def rounded_input(self, x: Tensor) -> Tensor:
        each = (self.quantize(s, Spread(), "tokens", "inputs") for s in as_bf16_values(x))
        return torch.stack([scaled.dequantize() for scaled in each])

    def rounded_weight(self, weight: Tensor) -> Tensor:
        return self.pack(weight).dequantize()

    def grid(self, weight: Tensor, amax: Tensor | None = None) -> Grid:
        nearest = self.pack(weight)
        return ByteGrid(Scaled(nearest.values, nearest.scale), _LARGEST, FP8Tensor)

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


class _Storage(Storage):
    formats = ("nvfp4", "modelopt", "vllm-omni", "comfyui", "packed")
    ends_a_run = False

    def __init__(self, scaling: Scaling) -> None:
        super().__init__(FP8Tensor)
        self._by_row = scaling == "row"

    def needs_input_scale(self, form: str, has_dynamic_scales: bool) -> bool:
        return form not in ("nvfp4", "packed") and not self._by_row

    def input_amax(self, measured: Tensor | None) -> Tensor:
        return torch.tensor(_LARGEST) if measured is None else _HEADROOM * measured

    def modelopt_settings(self) -> tuple[dict[str, Any], dict[str, Any]]:
        fp8 = {"dynamic": False, "num_bits": 8, "type": "float"}
        if not self._by_row:
            return {"quant_algo": "FP8"}, {"input_activations": fp8, "weights": fp8}
        return {"quant_algo": "FP8_PER_CHANNEL_PER_TOKEN"}, {
            "input_activations": fp8 | {"dynamic": True, "strategy": "token"},
            "weights": fp8 | {"strategy": "channel"},
        }

    def comfyui_label(self, inputs: int) -> dict[str, Any]:
        return {"format": "float8_e4m3fn"}
