"""Blackwell's FP4 units, through flashinfer's `nvfp4_quantize` and `mm_fp4`.

Weights go through our own packer, so that they are the ones that an export holds. So do paired
inputs, whose sums it forms as it reads them.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from videodit.core.imports import require
from videodit.quant.kernels.reference import Kernel
from videodit.quant.nvfp4 import (
    BLOCK,
    NVFP4Tensor,
    encode_scale,
    swizzle,
    swizzled_shape,
    unswizzle,
)
from videodit.quant.products import pad_to, stacked

TOLERANCE = 0.03
"""The relative error allowed against the reference. Approximate reciprocals move a few codes by one
step, while a wrong layout gives 0.28 or more, and quantizing itself 0.13."""

_ALIGNMENT = 32  # of N and K, for the CUTLASS GEMM


class Packed(NamedTuple):
    """An operand as flashinfer's GEMM takes it."""

    codes: Tensor
    """The E2M1 codes, as uint8 [samples, rows, K/2]."""
    scales: Tensor
    """The swizzled E4M3 block scales, as uint8 [samples, R, C]."""
    global_scale: Tensor
    """The fp32 decode scales [samples]."""


class FlashinferKernel(Kernel):
    """The kernel that runs on FP4 units. `packer` quantizes its weights."""

    is_native = True

    def __init__(self, packer: Kernel) -> None:
        self.name, self._packer = "flashinfer", packer

    def operand_dtype(self, compute_dtype: torch.dtype) -> torch.dtype:
        return torch.bfloat16

    def amax(self, x: Tensor, paired: bool = False) -> Tensor:
        return self._packer.amax(x, paired)

    def operand(
        self, x: Tensor, dtype: torch.dtype, amax: Tensor | None = None, paired: bool = False
    ) -> Any:
        if paired:  # flashinfer's quantizer cannot form the sums, and ours does as it reads
            codes, scales, decode = self._packer.pack(pad_to(x, _ALIGNMENT), amax, paired)
            codes, scales = (t.unflatten(0, x.shape[:2]) for t in (codes, scales))
            return Packed(codes, swizzle(scales), decode)
        encode = encode_scale(self.amax(x) if amax is None else amax)
        x = pad_to(x.to(torch.bfloat16), _ALIGNMENT)
        samples = [_quantize(x[n], encode[n : n + 1]) for n in range(len(x))]
        codes, scales = (stacked([sample[part] for sample in samples]) for part in (0, 1))
        return Packed(codes, scales, encode.reciprocal())

    def weight_operand(self, x: Tensor, dtype: torch.dtype, amax: Tensor | None = None) -> Any:
        codes, scales, decode = self._packer.pack(
            pad_to(pad_to(x, _ALIGNMENT), _ALIGNMENT, -2), amax
        )
        return Packed(codes[None], swizzle(scales)[None], decode)

    def packed_operand(self, weight: NVFP4Tensor, dtype: torch.dtype) -> Any:
        codes = pad_to(pad_to(weight.codes, _ALIGNMENT // 2), _ALIGNMENT, -2)
        scales = swizzle(weight.scales.view(torch.uint8))
        return Packed(codes[None], scales[None], weight.global_scale[None])

    def dequantize(self, operand: Any) -> Tensor:
        rows, blocks = operand.codes.shape[1], operand.codes.shape[2] * 2 // BLOCK
        scales = unswizzle(operand.scales)[:, :rows, :blocks].view(torch.float8_e4m3fn)
        return NVFP4Tensor(operand.codes, scales, operand.global_scale.view(-1, 1, 1)).dequantize()

    def matmul(
        self, x: Any, weight: Any, bias: Tensor | None, dtype: torch.dtype, paired: bool = False
    ) -> Tensor:
        """Multiply each sample. The GEMM returns bf16, so adding a bias rounds a second time."""
        alpha, right = x.global_scale * weight.global_scale, (weight.codes[0], weight.scales[0])
        each = [_mm(x.codes[n], x.scales[n], *right, alpha[n : n + 1]) for n in range(len(alpha))]
        if paired:
            half, bias = len(each) // 2, None if bias is None else pad_to(bias, _ALIGNMENT)
            return self._packer.both_passes(stacked(each[:half]), stacked(each[half:]), bias, dtype)
        y = stacked(each)
        return y.to(dtype) if bias is None else y[..., : len(bias)].to(dtype) + bias.to(dtype)


def checked_kernel(packer: Kernel, device: torch.device) -> Kernel:
    """Return the kernel, having compared it with the reference.

    The probe's shapes need padding and more than one tile of scales, so a wrong layout cannot pass.
    """
    require("flashinfer", extra="flashinfer", needed_for="the FP4 GEMM")
    source = torch.Generator().manual_seed(0)
    x, weight = (torch.randn(n, rows, 176, generator=source) for n, rows in [(2, 150), (1, 136)])
    x, weight = (t.mul(t[..., :1].exp()).to(device) for t in (x, weight))
    kernel = FlashinferKernel(packer)

    def product(own: Kernel, paired: bool) -> Tensor:
        left = own.operand(x, torch.float32, paired=paired)
        right = own.weight_operand(weight, torch.float32)
        return own.matmul(left, right, None, torch.float32, paired)[..., :136]

    for paired in (False, True):
        found, expected = product(kernel, paired), product(Kernel(), paired)
        if not (error := (found - expected).norm() / expected.norm()) <= TOLERANCE:
            raise RuntimeError(f"its results are {error:.2g} from the reference's")
    return kernel


@torch.library.custom_op("videodit::flashinfer_quantize", mutates_args=())
def _quantize(x: Tensor, encode: Tensor) -> tuple[Tensor, Tensor]:
    import flashinfer

    codes, scales = flashinfer.nvfp4_quantize(
        x.contiguous(),
        encode,
        sfLayout=flashinfer.SfLayout.layout_128x4,
        do_shuffle=False,
        sf_vec_size=BLOCK,
        nvfp4_4over6=None,  # or an environment variable could change the format
    )
    shape = swizzled_shape(len(x), x.shape[1] // BLOCK)
    return codes.view(torch.uint8), scales.view(torch.uint8).reshape(shape)


@_quantize.register_fake
def _(x: Tensor, encode: Tensor) -> tuple[Tensor, Tensor]:
    rows, width = x.shape
    shapes = (rows, width // 2), swizzled_shape(rows, width // BLOCK)
    return x.new_empty(shapes[0], dtype=torch.uint8), x.new_empty(shapes[1], dtype=torch.uint8)


@torch.library.custom_op("videodit::flashinfer_mm", mutates_args=())
def _mm(
    x: Tensor, x_scales: Tensor, weight: Tensor, weight_scales: Tensor, alpha: Tensor
) -> Tensor:
    import flashinfer

    return flashinfer.mm_fp4(
        x, weight.T, x_scales, weight_scales.T, alpha, torch.bfloat16, backend="cutlass"
    )


@_mm.register_fake
def _(x: Tensor, x_scales: Tensor, weight: Tensor, weight_scales: Tensor, alpha: Tensor) -> Tensor:
    return x.new_empty(x.shape[0], weight.shape[0], dtype=torch.bfloat16)
