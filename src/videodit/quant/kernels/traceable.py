"""The selected kernels behind custom ops, so that `torch.compile` keeps whole graphs.

Eager calls go straight to the kernel, since an op's dispatch costs more than a small launch.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from videodit.quant.kernels.flashinfer import FlashinferKernel
from videodit.quant.kernels.int8 import Int8Kernel
from videodit.quant.kernels.reference import Kernel
from videodit.quant.kernels.select import select_int8_kernel, select_kernel
from videodit.quant.nvfp4 import BLOCK, Operand
from videodit.quant.products import Scaled


def traceable(device: torch.device, choice: str) -> Kernel:
    """Return the selected kernel, with its work wrapped in custom ops."""
    native, *traits = _traits(device, choice)
    return FlashinferKernel(_Ops("emulated", *traits)) if native else _Ops(choice, *traits)


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _traits(device: torch.device, choice: str) -> tuple[bool, bool, bool, bool]:
    kernel = select_kernel(device, choice)
    kept = (kernel.operand_dtype(dtype) == dtype for dtype in (torch.bfloat16, torch.float32))
    return kernel.is_native, next(kept), next(kept), kernel.runs_groups


class _Ops(Kernel):
    def __init__(self, choice: str, keeps_bf16: bool, keeps_fp32: bool, runs_groups: bool) -> None:
        self.choice, self.keeps_bf16, self.keeps_fp32 = choice, keeps_bf16, keeps_fp32
        self.runs_groups = runs_groups

    def operand_dtype(self, compute_dtype: torch.dtype) -> torch.dtype:
        bf16 = self.keeps_bf16 if compute_dtype == torch.bfloat16 else not self.keeps_fp32
        return torch.bfloat16 if bf16 else torch.float32

    def amax(self, x: Tensor, paired: bool = False) -> Tensor:
        return _amax(self.choice, x, paired)

    def operand(
        self, x: Tensor, dtype: torch.dtype, amax: Tensor | None = None, paired: bool = False
    ) -> Operand:
        return Operand(*_operand(self.choice, x, dtype, amax, paired))

    def pack(
        self, x: Tensor, amax: Tensor | None, paired: bool = False
    ) -> tuple[Tensor, Tensor, Tensor]:
        return _pack(self.choice, x, amax, paired)

    def matmul(
        self,
        x: Operand,
        weight: Operand,
        bias: Tensor | None,
        dtype: torch.dtype,
        paired: bool = False,
    ) -> Tensor:
        return _matmul(self.choice, *x, *weight, bias, dtype, paired)

    def group(
        self,
        x: Tensor,
        weights: Sequence[Tensor],
        biases: Sequence[Tensor],
        dtype: torch.dtype,
        paired: bool = False,
        fused: bool = False,
    ) -> Tensor:
        return _group(self.choice, x, list(weights), list(biases), dtype, paired, fused)


@torch.library.custom_op("videodit::nvfp4_amax", mutates_args=())
def _amax(choice: str, x: Tensor, paired: bool) -> Tensor:
    return select_kernel(x.device, choice).amax(x.contiguous(), paired)


@_amax.register_fake
def _(choice: str, x: Tensor, paired: bool) -> Tensor:
    return x.new_empty(x.shape[0], dtype=torch.float32)


@torch.library.custom_op("videodit::nvfp4_operand", mutates_args=())
def _operand(
    choice: str, x: Tensor, dtype: torch.dtype, amax: Tensor | None, paired: bool
) -> tuple[Tensor, Tensor]:
    amax = None if amax is None else amax.contiguous()
    values, scale = select_kernel(x.device, choice).operand(x.contiguous(), dtype, amax, paired)
    return values, scale


@_operand.register_fake
def _(
    choice: str, x: Tensor, dtype: torch.dtype, amax: Tensor | None, paired: bool
) -> tuple[Tensor, Tensor]:
    return x.new_empty(x.shape, dtype=dtype), x.new_empty(x.shape[0], dtype=torch.float32)


@torch.library.custom_op("videodit::nvfp4_pack", mutates_args=())
def _pack(
    choice: str, x: Tensor, amax: Tensor | None, paired: bool
) -> tuple[Tensor, Tensor, Tensor]:
    return select_kernel(x.device, choice).pack(x.contiguous(), amax, paired)


@_pack.register_fake
def _(choice: str, x: Tensor, amax: Tensor | None, paired: bool) -> tuple[Tensor, Tensor, Tensor]:
    samples, rows, width = x.shape
    codes, scales = (x.new_empty(samples * rows, width // n, dtype=torch.uint8) for n in (2, BLOCK))
    return codes, scales, x.new_empty(samples, dtype=torch.float32)


@torch.library.custom_op("videodit::nvfp4_matmul", mutates_args=())
def _matmul(
    choice: str,
    x: Tensor,
    x_scale: Tensor,
    weight: Tensor,
    weight_scale: Tensor,
    bias: Tensor | None,
    dtype: torch.dtype,
    paired: bool,
) -> Tensor:
    kernel = select_kernel(x.device, choice)
    return kernel.matmul(Operand(x, x_scale), Operand(weight, weight_scale), bias, dtype, paired)


@_matmul.register_fake
def _(
    choice: str,
    x: Tensor,
    x_scale: Tensor,
    weight: Tensor,
    weight_scale: Tensor,
    bias: Tensor | None,
    dtype: torch.dtype,
    paired: bool,
) -> Tensor:
    return x.new_empty(*x.shape[:2], weight.shape[1], dtype=dtype)


@torch.library.custom_op("videodit::nvfp4_group", mutates_args=())
def _group(
    choice: str,
    x: Tensor,
    weights: list[Tensor],
    biases: list[Tensor],
    dtype: torch.dtype,
    paired: bool,
    fused: bool,
) -> Tensor:
    weights = [weight.contiguous() for weight in weights]
    return select_kernel(x.device, choice).group(
        x.contiguous(), weights, biases, dtype, paired, fused
    )


@_group.register_fake
def _(
    choice: str,
    x: Tensor,
    weights: list[Tensor],
    biases: list[Tensor],
    dtype: torch.dtype,
    paired: bool,
    fused: bool,
) -> Tensor:
    return x.new_empty(len(weights), *x.shape[:2], len(weights[0]), dtype=dtype)


class Int8Ops(Int8Kernel):
    """The selected INT8 kernel, with its work wrapped in custom ops."""

    def __init__(self, choice: str) -> None:
        self.choice = choice

    def quantize(self, x: Tensor, group: int) -> Scaled:
        return Scaled(*_int8_quantize(self.choice, x, group))

    def decode(self, x: Scaled, group: int, dtype: torch.dtype) -> Tensor:
        return _int8_decode(self.choice, *x, group, dtype)

    def matmul(self, x: Scaled, weight: Scaled, bias: Tensor | None, dtype: torch.dtype) -> Tensor:
        return _int8_matmul(self.choice, *x, *weight, bias, dtype)


@torch.library.custom_op("videodit::int8_quantize", mutates_args=())
def _int8_quantize(choice: str, x: Tensor, group: int) -> tuple[Tensor, Tensor]:
    codes, scale = select_int8_kernel(x.device, choice).quantize(x.contiguous(), group)
    return codes, scale


@_int8_quantize.register_fake
def _(choice: str, x: Tensor, group: int) -> tuple[Tensor, Tensor]:
    return x.new_empty(x.shape, dtype=torch.int8), x.new_empty(len(x), 1, dtype=torch.float32)


@torch.library.custom_op("videodit::int8_decode", mutates_args=())
def _int8_decode(choice: str, x: Tensor, scale: Tensor, group: int, dtype: torch.dtype) -> Tensor:
    return select_int8_kernel(x.device, choice).decode(Scaled(x.contiguous(), scale), group, dtype)


@_int8_decode.register_fake
def _(choice: str, x: Tensor, scale: Tensor, group: int, dtype: torch.dtype) -> Tensor:
    return x.new_empty(x.shape, dtype=dtype)


@torch.library.custom_op("videodit::int8_matmul", mutates_args=())
def _int8_matmul(
    choice: str,
    x: Tensor,
    x_scale: Tensor,
    weight: Tensor,
    weight_scale: Tensor,
    bias: Tensor | None,
    dtype: torch.dtype,
) -> Tensor:
    kernel = select_int8_kernel(x.device, choice)
    return kernel.matmul(Scaled(x, x_scale), Scaled(weight, weight_scale), bias, dtype)


@_int8_matmul.register_fake
def _(
    choice: str,
    x: Tensor,
    x_scale: Tensor,
    weight: Tensor,
    weight_scale: Tensor,
    bias: Tensor | None,
    dtype: torch.dtype,
) -> Tensor:
    return x.new_empty(len(x), len(weight), dtype=dtype)
