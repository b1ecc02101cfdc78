"""Choosing the NVFP4 and INT8 kernels of a device, by comparing each with its reference."""

import copy
import functools
from contextlib import suppress
from typing import Literal

import torch
from torch import Tensor

from videodit.core.errors import UserError, first_line
from videodit.quant.kernels.int8 import Int8Kernel, IntMMKernel
from videodit.quant.kernels.reference import Kernel
from videodit.quant.nvfp4 import quantize_nvfp4, reference_operand

KernelChoice = Literal["auto", "flashinfer", "fused", "reference"]
Int8Choice = Literal["auto", "fused", "reference"]


@functools.cache
def select_kernel(device: torch.device, choice: str = "auto") -> Kernel:
    """Return the NVFP4 kernel for a device, having tried it.

    `auto` takes the fastest that runs here; if a faster one should have, the name says why not.
    Beside the user's choices there is `emulated`, which is `auto` without flashinfer.
    """
    if choice == "reference":
        return Kernel()
    native = choice == "flashinfer" or (choice == "auto" and has_fp4_units(device))
    try:
        return _native(device) if native else _checked(_fused(device), device)
    except Exception as error:  # compilers and drivers fail in many ways
        reason = first_line(error)
        if choice in ("fused", "flashinfer"):
            raise UserError(
                f"kernel={choice} cannot run on {device} ({reason}): use auto or reference"
            ) from error
        if not native:
            return Kernel(
                f"{Kernel().name}, which is slower, because the fused one failed: {reason}"
            )
        kernel = copy.copy(select_kernel(device, "emulated"))
        kernel.name += f", and not flashinfer, because {reason}"
        return kernel


def has_fp4_units(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.get_device_capability(device) >= (10, 0)


def _native(device: torch.device) -> Kernel:
    # On Hopper flashinfer's quantizer would return without an error, and without a result.
    if not has_fp4_units(device):
        raise RuntimeError("it needs a Blackwell GPU, of compute capability 10.0 or more")
    from videodit.quant.kernels.flashinfer import checked_kernel

    return checked_kernel(select_kernel(device, "emulated"), device)


def _fused(device: torch.device) -> Kernel:
    if device.type == "cpu":
        from videodit.quant.kernels.cpu import CpuKernel

        return CpuKernel()
    if device.type == "cuda" and torch.cuda.get_device_capability(device) >= (8, 0):
        from videodit.quant.kernels.triton import TritonKernel

        return TritonKernel()
    raise RuntimeError("it needs a CPU, or a CUDA GPU of compute capability 8.0 or more")


def _checked(kernel: Kernel, device: torch.device) -> Kernel:
    """Compare a kernel with the reference, since it was compiled on this machine a moment ago."""
    ramp = torch.arange(4096, dtype=torch.float32, device=device)
    probe = (ramp.sin() * (-ramp / 256).exp()).view(2, 16, 128)
    packed = quantize_nvfp4(probe[0])
    results = [
        *zip(
            kernel.operand(probe, torch.float32),
            reference_operand(probe, torch.float32),
            strict=True,
        ),
        *zip(
            kernel.operand(probe, torch.float32, paired=True),
            Kernel().operand(probe, torch.float32, paired=True),
            strict=True,
        ),
        (kernel.packed_operand(packed, torch.float32).values[0], packed.elements()),
    ]
    agrees = all(torch.equal(found, expected) for found, expected in results)
    if kernel.runs_groups:  # its sums may be in another order
        group = (probe, list(probe.flip(1)), list(probe[:, 0, :16].clone()), torch.float32)
        reference = Kernel().group(*group)
        for _ in range(2):  # a repeated launch takes a shorter way
            agrees &= torch.allclose(kernel.group(*group), reference, 1e-4, 1e-4)
    if not agrees:
        raise RuntimeError("its results differ from the reference's")
    return kernel


@functools.cache
def select_int8_kernel(device: torch.device, choice: str) -> Int8Kernel:
    """Return the INT8 kernel for a device, having tried it. If it is slow, its name says why."""
    if choice == "reference":
        return Int8Kernel()
    try:
        return _checked_int8(_fused_int8(device), device)
    except Exception as error:  # compilers and drivers fail in many ways
        reason = first_line(error)
        if choice == "fused":
            raise UserError(f"kernel=fused cannot run on {device} ({reason}): use auto") from error
    kernel = Int8Kernel()
    if device.type == "cuda":
        with suppress(RuntimeError):
            kernel = _checked_int8(IntMMKernel(), device)
    kernel.name += f", which is slower, because the fused one failed: {reason}"
    return kernel


def _fused_int8(device: torch.device) -> Int8Kernel:
    if device.type == "cpu":
        from videodit.quant.kernels.int8_cpu import CpuInt8Kernel

        return CpuInt8Kernel()
    if device.type == "cuda" and torch.cuda.get_device_capability(device) >= (8, 0):
        from videodit.quant.kernels.int8_triton import TritonInt8Kernel

        return TritonInt8Kernel()
    raise RuntimeError("it needs a CPU, or a CUDA GPU of compute capability 8.0 or more")


def _checked_int8(kernel: Int8Kernel, device: torch.device) -> Int8Kernel:
    """Compare a kernel with the reference, on values whose sums are exact in any order."""
    ramp = torch.arange(40 * 512, dtype=torch.float32, device=device).view(40, 512)
    rows = (100 * ramp.square().sin()).round()

    def results(own: Int8Kernel) -> list[Tensor]:
        x, weight = own.quantize(rows, 256), own.quantize(rows[:24].sign(), 1)
        product = own.matmul(x, weight, rows[0, :24], torch.float32)
        return [x.dequantize(), own.decode(x, 256, torch.float32), product]

    for found, expected in zip(results(kernel), results(Int8Kernel()), strict=True):
        if not (found - expected).norm() <= 1e-3 * expected.norm():
            raise RuntimeError("its results differ from the reference's")
    return kernel
