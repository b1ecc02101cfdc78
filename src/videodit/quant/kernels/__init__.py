"""Implementations of the NVFP4 quantizer and GEMM, and the choice between them."""

import functools
from typing import Literal

import torch

from videodit.core.errors import UserError
from videodit.quant.kernels.reference import Kernel
from videodit.quant.nvfp4 import reference_operand

KernelChoice = Literal["auto", "fused", "reference"]


@functools.cache
def select_kernel(device: torch.device, choice: KernelChoice = "auto") -> Kernel:
    """`auto` takes the fused kernel if it runs here; if not, the kernel's name says why."""
    if choice == "reference":
        return Kernel()
    try:
        return _checked(_fused(device), device)
    except Exception as error:  # compilers and drivers fail in many ways
        reason = str(error).strip().partition("\n")[0] or type(error).__name__
        if choice == "fused":
            raise UserError(
                f"kernel=fused cannot run on {device} ({reason}): use auto or reference"
            ) from error
        return Kernel(f"{Kernel().name}, which is slower, because the fused one failed: {reason}")


def _fused(device: torch.device) -> Kernel:
    if device.type == "cpu":
        from videodit.quant.kernels.cpu import CpuKernel

        return CpuKernel()
    if device.type == "cuda" and torch.cuda.get_device_capability(device) >= (8, 0):
        from videodit.quant.kernels.triton import TritonKernel

        return TritonKernel()
    raise RuntimeError("it needs a CPU, or a CUDA GPU of compute capability 8.0 or more")


def _checked(kernel: Kernel, device: torch.device) -> Kernel:
    """The kernel was compiled on this machine a moment ago, so try it before trusting it."""
    ramp = torch.arange(4096, dtype=torch.float32, device=device)
    probe = (ramp.sin() * (-ramp / 256).exp()).view(2, 16, 128)
    results = zip(
        kernel.operand(probe, torch.float32), reference_operand(probe, torch.float32), strict=True
    )
    if not all(torch.equal(found, expected) for found, expected in results):
        raise RuntimeError("its results differ from the reference's")
    return kernel
