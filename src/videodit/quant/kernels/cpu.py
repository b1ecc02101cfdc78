"""The fused NVFP4 kernel for CPUs, around `nvfp4_cpu.cpp`."""

import ctypes

import torch
from torch import Tensor

from videodit.core.device import has_bf16
from videodit.quant.kernels.cpp import compiled_library
from videodit.quant.kernels.reference import Kernel
from videodit.quant.nvfp4 import NVFP4Tensor, Operand

# With fewer rows in each sample, one GEMM for the whole batch beats one for each sample.
_ROWS_WORTH_A_GEMM = 64


class CpuKernel(Kernel):
    """The NVFP4 quantizer in fused C++, with torch's own GEMM."""

    def __init__(self) -> None:
        library, name = compiled_library("nvfp4_cpu.cpp")
        super().__init__(name)
        pointer, flag, size = ctypes.c_void_p, ctypes.c_bool, ctypes.c_int64
        extent = [size, size, ctypes.c_int]
        self._amax, self._quantize = library.nvfp4_amax, library.nvfp4_operand
        self._amax.argtypes = [pointer, flag, pointer, flag, *extent]
        self._quantize.argtypes = [pointer, flag, pointer, flag, pointer, pointer, flag, *extent]
        self._decode = library.nvfp4_decode
        self._decode.argtypes = [pointer, pointer, pointer, flag, size, ctypes.c_int]
        self._rescale_pairs = library.nvfp4_rescale_pairs
        self._rescale_pairs.argtypes = [pointer, flag, pointer, pointer, size, *extent]
        for function in (self._amax, self._quantize, self._decode, self._rescale_pairs):
            function.restype = None
        self._bf16 = has_bf16(torch.device("cpu"))

    def operand_dtype(self, compute_dtype: torch.dtype) -> torch.dtype:
        return compute_dtype if compute_dtype == torch.bfloat16 and self._bf16 else torch.float32

    def amax(self, x: Tensor, paired: bool = False) -> Tensor:
        amax = x.new_empty(len(x), dtype=torch.float32)
        extent = (len(x), x[0].numel(), torch.get_num_threads())
        self._amax(x.data_ptr(), x.dtype == torch.bfloat16, amax.data_ptr(), paired, *extent)
        return amax

    def operand(
        self, x: Tensor, dtype: torch.dtype, amax: Tensor | None = None, paired: bool = False
    ) -> Operand:
        samples, rows, width = x.shape
        values = torch.empty_like(x, dtype=dtype)
        global_scale = x.new_empty(samples, dtype=torch.float32)
        self._quantize(
            x.data_ptr(),
            x.dtype == torch.bfloat16,
            values.data_ptr(),
            dtype == torch.bfloat16,
            None if amax is None else amax.data_ptr(),
            global_scale.data_ptr(),
            paired,
            samples,
            rows * width,
            torch.get_num_threads(),
        )
        return Operand(values, global_scale)

    def packed_operand(self, weight: NVFP4Tensor, dtype: torch.dtype) -> Operand:
        codes, scales = weight.codes.contiguous(), weight.scales.contiguous()
        values = codes.new_empty(1, len(codes), 2 * codes.shape[1], dtype=dtype)
        pointers = (tensor.data_ptr() for tensor in (codes, scales, values))
        self._decode(*pointers, dtype == torch.bfloat16, scales.numel(), torch.get_num_threads())
        return Operand(values, weight.global_scale[None])

    def matmul(
        self,
        x: Operand,
        weight: Operand,
        bias: Tensor | None,
        dtype: torch.dtype,
        paired: bool = False,
    ) -> Tensor:
        samples, rows, _ = x.values.shape
        if paired:
            with torch.autocast("cpu", enabled=False):
                y = x.values @ weight.values[0].T
            alphas, columns = x.global_scale * weight.global_scale, y.shape[2]
            offset = alphas.new_zeros(columns) if bias is None else bias.to(dtype).float()
            offset = offset.contiguous()
            pointers = y.data_ptr(), y.dtype == torch.bfloat16, alphas.data_ptr(), offset.data_ptr()
            self._rescale_pairs(*pointers, samples // 2, rows, columns, torch.get_num_threads())
            return y.to(dtype)
        if x.values.dtype != torch.bfloat16 or (samples > 1 and rows < _ROWS_WORTH_A_GEMM):
            return super().matmul(x, weight, bias, dtype)
        # The CPU has no bf16 GEMM with an fp32 result, but addmm applies `alpha` and the bias
        # to its fp32 accumulator, so it too rounds only once.
        transposed = weight.values[0].T
        y = x.values.new_empty(samples, rows, transposed.shape[1])
        offset = y.new_zeros(()) if bias is None else bias.to(dtype)
        for sample, alpha in enumerate((x.global_scale * weight.global_scale).tolist()):
            if not 2.0**-100 < alpha < 2.0**100:  # at alpha = 0 BLAS skips the product, NaNs too
                return super().matmul(x, weight, bias, dtype)
            torch.addmm(offset, x.values[sample], transposed, alpha=alpha, out=y[sample])
        return y
