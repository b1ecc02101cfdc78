"""The quantizers and GEMMs: a reference in plain PyTorch for each format, and fused ones."""

import torch

from videodit.quant.kernels.int8 import Int8Kernel, make_rotations
from videodit.quant.kernels.reference import Kernel
from videodit.quant.kernels.select import select_int8_kernel, select_kernel

__all__ = ["int8_kernel_for", "kernel_for", "select_int8_kernel", "select_kernel"]


def kernel_for(device: torch.device, choice: str) -> Kernel:
    """Return the selected kernel, as custom ops if `torch.compile` or a dispatch mode is on."""
    if torch.compiler.is_compiling() or torch._C._len_torch_dispatch_stack():
        from videodit.quant.kernels.traceable import traceable

        return traceable(device, choice)
    return select_kernel(device, choice)


def int8_kernel_for(device: torch.device, choice: str) -> Int8Kernel:
    """Return the selected kernel, as custom ops if `torch.compile` or a dispatch mode is on."""
    if torch.compiler.is_compiling() or torch._C._len_torch_dispatch_stack():
        from videodit.quant.kernels.traceable import Int8Ops

        if torch.compiler.is_compiling():
            make_rotations(device)
        return Int8Ops(choice)
    return select_int8_kernel(device, choice)
