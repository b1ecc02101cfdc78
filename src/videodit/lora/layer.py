"""The adapted linear, over a dense or a packed base weight.

A base in FP8 or NVFP4 only saves memory, since its products stay dense. One in INT8 also runs its
forward product in INT8.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from videodit.quant.fp8_gemm import quantize_fp8
from videodit.quant.int8 import Int8Tensor, group_for, quantize_int8
from videodit.quant.int8_qat import Int8Gemm
from videodit.quant.kernels import int8_kernel_for
from videodit.quant.linear import Gemm, GemmLinear, Spread, as_bf16_values, compute_dtype
from videodit.quant.low_rank import Factors
from videodit.quant.nvfp4 import NVFP4Tensor, quantize_nvfp4
from videodit.quant.packed import PackedLayer
from videodit.quant.pairing import both_passes, mean_and_difference
from videodit.quant.products import Scaled

DOWN, UP = ".lora.down", ".lora.up"
"""What follows a layer's name in those of its factors: A [rank, in] and B [out, rank]."""


class LoRALinear(GemmLinear):
    """A linear with a LoRA.

    When quantized it multiplies by the merged weight, since that is what is packed and served.
    """

    lora: Factors
    unmerged = ("branch",)

    def effective_weight(self) -> Tensor:
        down, up = self.lora()
        return merge(self.weight, down, up, self.lora.scale, quantized=True)

    def dense_product(self, x: Tensor, bias: Tensor | None) -> Tensor:
        # A separate branch needs no gradient of the weight's size, and loses no small update.
        return self.lora.added_to(F.linear(x, self.weight, bias), x)


class _NoGemm(Gemm):
    """The GEMM of a layer that has a LoRA and is not quantized. It never runs."""

    enabled = False

    def __call__(self, *arguments: Any, **options: Any) -> Tensor:
        raise NotImplementedError


@contextmanager
def at_strength(model: nn.Module, strength: float) -> Iterator[None]:
    """Multiply every LoRA by `strength`, inside the context. A calibration's branch stays."""
    loras = (each._modules.get("lora") for each in model.modules())
    scales = {each: each.scale for each in loras if isinstance(each, Factors)}
    for factors, scale in scales.items():
        factors.scale = scale * strength
    try:
        yield
    finally:
        for factors, scale in scales.items():
            factors.scale = scale


def adapt(layer: nn.Linear, rank: int, scale: float, unmerged: bool = False) -> None:
    """Give a linear a LoRA, in place. With `unmerged`, a quantized one runs it as a branch."""
    if not isinstance(layer, GemmLinear):
        layer.gemm, unmerged = _NoGemm(), False  # type: ignore[assignment]
    if not unmerged:
        layer.__class__ = LoRALinear
    layer.lora = Factors.to_train(layer.weight, rank, scale)


def merge(weight: Tensor, down: Tensor, up: Tensor, scale: float, *, quantized: bool) -> Tensor:
    """Return `weight + scale * up @ down`, in fp32.

    FSDP gathers weights in bf16, so a `quantized` layer starts from those values everywhere.
    """
    with torch.autocast(weight.device.type, enabled=False):
        base = as_bf16_values(weight) if quantized else weight.float()
        return torch.addmm(base, up, down, alpha=scale)


_INT8 = Int8Gemm(rotates=True)


def pack(weight: Tensor, form: str) -> list[Tensor]:
    """Quantize a weight to `nvfp4`, to `int8`, or to `fp8` with a scale for each row.

    FP8 tensors are returned as bytes, since few operators take their dtype.
    """
    if form == "nvfp4":
        packed = quantize_nvfp4(weight)
        return [packed.codes, packed.scales.view(torch.uint8), packed.global_scale]
    if form == "int8":
        return list(vars(quantize_int8(weight)).values())
    rows = as_bf16_values(weight)
    values, scale = quantize_fp8(rows, rows.abs().amax(dim=1, keepdim=True), torch.float8_e4m3fn)
    return [values.view(torch.uint8), scale]


def unpack(*parts: Tensor) -> Tensor:
    """Decode what `pack` returned, to fp32."""
    if len(parts) == 3:
        return NVFP4Tensor(parts[0], parts[1].view(torch.float8_e4m3fn), parts[2]).dequantize()
    if parts[0].dtype == torch.int8:
        return Int8Tensor(*parts).dequantize()
    return parts[0].view(torch.float8_e4m3fn).float() * parts[1]


class PackedBase(PackedLayer):
    """A frozen linear that holds only its rounded weight.

    Any LoRA stays a separate branch, since rounding it into the weight would erase it.
    """

    form: str
    """`fp8`, `nvfp4` or `int8`."""

    is_paired: bool = False

    @property
    def rounds_inputs(self) -> bool:
        return self.form == "int8"

    def forward(self, input: Tensor) -> Tensor:
        dtype = compute_dtype(input)
        if self.is_paired and self.rounds_inputs and input.ndim > 1 and len(input) % 2 == 0:
            y = _Decoding.apply(mean_and_difference(input).to(dtype), None, *self.parts)
            y = both_passes(y, self.bias)
        else:
            y = _Decoding.apply(input.to(dtype), self.bias, *self.parts)
        lora = self._modules.get("lora")
        return lora.added_to(y, input) if isinstance(lora, Factors) else y


def swap_for_base(layer: nn.Module, form: str) -> None:
    """Make a frozen linear on the meta device a `PackedBase`, which runs once it holds parts."""
    layer.__class__ = PackedBase
    vars(layer)["form"] = form
    del layer.weight


def packed_layers(model: nn.Module) -> list[str]:
    """Return the names of the layers whose frozen weights are packed."""
    return [name for name, layer in model.named_modules() if isinstance(layer, PackedBase)]


def _decoded(parts: Sequence[Tensor], dtype: torch.dtype) -> Tensor:
    if parts[0].dtype != torch.int8:
        return unpack(*parts).to(dtype)
    kernel = int8_kernel_for(parts[0].device, _INT8.kernel)
    return kernel.decode(Scaled(*parts), group_for(parts[0].shape[1]), dtype)


class _Decoding(torch.autograd.Function):
    """A linear whose backward pass decodes the weight again, so that no dense copy is saved."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, bias: Tensor | None, *parts: Tensor) -> Tensor:
        ctx.save_for_backward(*parts)
        if parts[0].dtype == torch.int8 and x.numel():
            quantized = _INT8.quantize_input(x, Spread())
            return _INT8.run_packed(x, quantized, Int8Tensor(*parts), bias)
        return F.linear(x, _decoded(parts, x.dtype), None if bias is None else bias.to(x.dtype))

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        parts = ctx.saved_tensors
        x_grad = grad @ _decoded(parts, grad.dtype) if ctx.needs_input_grad[0] else None
        bias_grad = grad.flatten(0, -2).sum(dim=0) if ctx.needs_input_grad[1] else None
        return x_grad, bias_grad, *[None] * len(parts)
