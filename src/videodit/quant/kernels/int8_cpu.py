"""The fused INT8 kernel for CPUs, around `int8_cpu.cpp`."""

from ctypes import c_bool, c_int, c_int64, c_void_p

import torch
from torch import Tensor

from videodit.quant.kernels.cpp import compiled_library
from videodit.quant.kernels.int8 import Int8Kernel, int_mm
from videodit.quant.products import Scaled


class CpuInt8Kernel(Int8Kernel):
    """Quantizes in fused C++, and multiplies in integers if the processor is any faster at that."""

    def __init__(self) -> None:
        self._library, name = compiled_library("int8_cpu.cpp")
        # Without VNNI, `torch._int_mm` is a plain loop, some twenty times slower than fp32.
        self.has_vnni = bool(torch.cpu.get_capabilities().get("avx512_vnni"))
        self.has_avx2 = hasattr(self._library, "int8_matmul")
        without_vnni = "an integer GEMM in AVX2" if self.has_avx2 else "the GEMM emulated in fp32"
        self.name = f"{name}, with {'torch._int_mm' if self.has_vnni else without_vnni}"

    def quantize(self, x: Tensor, group: int) -> Scaled:
        codes = torch.empty_like(x, dtype=torch.int8)
        scale = x.new_empty(len(x), 1, dtype=torch.float32)
        self._call("int8_quantize", x, [codes, scale], x.shape, c_int(group))
        return Scaled(codes, scale)

    def decode(self, x: Scaled, group: int, dtype: torch.dtype) -> Tensor:
        out = torch.empty_like(x.values, dtype=_written(dtype))
        self._call("int8_decode", out, list(x), out.shape, c_int(group))
        return out.to(dtype)

    def matmul(self, x: Scaled, weight: Scaled, bias: Tensor | None, dtype: torch.dtype) -> Tensor:
        if not (self.has_vnni or self.has_avx2):
            return super().matmul(x, weight, bias, dtype)
        out = x.scale.new_empty(len(x.values), len(weight.values), dtype=_written(dtype))
        last = [x.scale, weight.scale, None if bias is None else bias.detach().to(dtype).float()]
        if self.has_vnni:
            self._call("int8_rescale", out, [*last, int_mm(x.values, weight.values)], out.shape)
        else:
            sizes = (*out.shape, x.values.shape[1])
            self._call("int8_matmul", out, [*last, x.values, weight.values], sizes)
        return out.to(dtype)

    def _call(
        self, name: str, x: Tensor, more: list[Tensor | None], sizes: tuple[int, ...], *rest: c_int
    ) -> None:
        held = [None if tensor is None else tensor.contiguous() for tensor in more]
        pointers = [c_void_p(None if tensor is None else tensor.data_ptr()) for tensor in held]
        first = c_void_p(x.data_ptr()), c_bool(x.dtype == torch.bfloat16)
        threads = c_int(torch.get_num_threads())
        getattr(self._library, name)(*first, *pointers, *map(c_int64, sizes), *rest, threads)


def _written(dtype: torch.dtype) -> torch.dtype:
    return dtype if dtype == torch.bfloat16 else torch.float32
