"""What calibration needs to know of a layer's number format, which is NVFP4, FP8 or INT8."""

from collections.abc import Mapping

import torch
from torch import Tensor

from videodit.quant.fp8_gemm import FP8Gemm
from videodit.quant.int8 import Int8Tensor
from videodit.quant.int8_qat import Int8Gemm
from videodit.quant.kernels import kernel_for
from videodit.quant.linear import Gemm, Spread
from videodit.quant.nvfp4 import BLOCK, NVFP4Tensor
from videodit.quant.products import Scaled, as_bf16_values, pad_to

Packed = NVFP4Tensor | Scaled | Int8Tensor
"""A rounded weight. In NVFP4 and in FP8 its rows are padded to a multiple of 16."""


def rounded_input(gemm: Gemm, x: Tensor) -> Tensor:
    """Return an input [samples, rows, K] as a layer's GEMM sees it, in fp32."""
    if getattr(gemm, "weight_only", False):
        return x.float()
    return nearest(gemm, x)


def nearest(gemm: Gemm, x: Tensor) -> Tensor:
    """Return [samples, rows, K] rounded to the nearest values of the GEMM's format, in fp32."""
    if isinstance(gemm, FP8Gemm):
        each = (gemm.quantize(s, Spread(), "tokens", "inputs") for s in as_bf16_values(x))
        return torch.stack([scaled.dequantize() for scaled in each])
    if isinstance(gemm, Int8Gemm):
        return gemm.rounded(x)
    kernel = kernel_for(x.device, "emulated")
    samples = pad_to(x if x.dtype == torch.bfloat16 else x.float(), BLOCK).contiguous()
    values, global_scale = kernel.operand(samples, torch.float32)
    return values.mul_(global_scale.view(-1, 1, 1))[..., : x.shape[-1]]


def parts_of(weight: Packed) -> dict[str, Tensor]:
    """Return a rounded weight as plain tensors by name, which `from_parts` puts together again."""
    return weight._asdict() if isinstance(weight, Scaled) else dict(vars(weight))


def from_parts(parts: Mapping[str, Tensor], device: torch.device | str) -> Packed:
    moved = {name: part.to(device) for name, part in parts.items()}
    if "values" in moved:
        return Scaled(**moved)
    return NVFP4Tensor(**moved) if "global_scale" in moved else Int8Tensor(**moved)
