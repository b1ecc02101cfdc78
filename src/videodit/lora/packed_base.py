"""An adapted model's frozen weights in FP8 or NVFP4. They only save memory: products stay dense."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from videodit.quant.fp8_gemm import quantize_fp8
from videodit.quant.nvfp4 import NVFP4Tensor, quantize_nvfp4
from videodit.quant.products import as_bf16_values, compute_dtype


def pack(weight: Tensor, form: str) -> list[Tensor]:
    """FP8 has a scale for each row. Bytes stand for the FP8 types, which few operators take."""
    if form == "nvfp4":
        packed = quantize_nvfp4(weight)
        return [packed.codes, packed.scales.view(torch.uint8), packed.global_scale]
    rows = as_bf16_values(weight)
    values, scale = quantize_fp8(rows, rows.abs().amax(dim=1, keepdim=True), torch.float8_e4m3fn)
    return [values.view(torch.uint8), scale]


def unpack(*parts: Tensor) -> Tensor:
    """In fp32."""
    if len(parts) == 3:
        return NVFP4Tensor(parts[0], parts[1].view(torch.float8_e4m3fn), parts[2]).dequantize()
    return parts[0].view(torch.float8_e4m3fn).float() * parts[1]


class PackedBase(nn.Linear):
    """Any adapter stays a branch of its own: rounding it into the weight would erase it."""

    form: str

    def hold(self, form: str, parts: Iterable[Tensor]) -> None:
        self.form = form
        for number, part in enumerate(parts):
            self.register_buffer(f"part_{number}", part, persistent=False)

    @property
    def parts(self) -> list[Any]:
        return list(self._buffers.values())

    def forward(self, input: Tensor) -> Tensor:
        dtype = compute_dtype(input)
        y = _Decoding.apply(input.to(dtype), self.bias, *self.parts)
        if (lora := self._modules.get("lora")) is None:
            return y
        down, up = lora()
        return y.add(F.linear(F.linear(input, down), up), alpha=lora.scale)


def swap_for_base(layer: nn.Module) -> None:
    """For a frozen linear on the meta device. It runs once it has been given parts to `hold`."""
    layer.__class__ = PackedBase
    del layer.weight


def packed_layers(model: nn.Module) -> list[str]:
    return [name for name, layer in model.named_modules() if isinstance(layer, PackedBase)]


class _Decoding(torch.autograd.Function):
    """The backward pass decodes the weight again, so that no dense copy waits for it."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, bias: Tensor | None, *parts: Tensor) -> Tensor:
        ctx.save_for_backward(*parts)
        return F.linear(x, unpack(*parts).to(x.dtype), None if bias is None else bias.to(x.dtype))

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        parts = ctx.saved_tensors
        x_grad = grad @ unpack(*parts).to(grad.dtype) if ctx.needs_input_grad[0] else None
        bias_grad = grad.flatten(0, -2).sum(dim=0) if ctx.needs_input_grad[1] else None
        return x_grad, bias_grad, *[None] * len(parts)
