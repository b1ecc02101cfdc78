"""The device and the dtype of a run, and copies between the host and that device."""

import resource
import sys
from collections.abc import Sequence
from contextlib import AbstractContextManager, suppress
from contextvars import ContextVar
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

import psutil
import torch

from videodit.core.console import counted
from videodit.core.errors import UserError

Accelerator = Literal["auto", "cpu", "cuda"]
ComputeDtype = Literal["auto", "bf16", "fp32"]

ALLOCATING_ON_HOST = ContextVar("allocating_on_host", default=False)
"""A flag by which `plan`, whose tensors are all on the CPU, tells the host's from the device's."""


@dataclass(frozen=True)
class Compute:
    """The device and the dtype of the arithmetic. Master weights are fp32 whatever `dtype` is."""

    device: torch.device
    dtype: torch.dtype
    streams: bool = field(default=False, repr=False)
    """Whether a text encoder stays on the host, and each layer goes to the device as it runs."""

    @classmethod
    def resolve(
        cls, accelerator: Accelerator, dtype: ComputeDtype, local_rank: int = 0
    ) -> "Compute":
        """Choose this rank's device and dtype. `auto` means bf16 where the hardware has it."""
        if accelerator == "cuda" and not torch.cuda.is_available():
            raise UserError("PyTorch sees no CUDA GPU here: use the accelerator auto or cpu")
        on_gpu = accelerator != "cpu" and torch.cuda.is_available()
        device = torch.device("cpu")
        if on_gpu:  # Slurm may show each rank only its own GPU
            device = torch.device("cuda", local_rank % torch.cuda.device_count())
        bf16 = dtype == "bf16" or (dtype == "auto" and has_bf16(device))
        return cls(device, torch.bfloat16 if bf16 else torch.float32)

    def autocast(self) -> AbstractContextManager[Any]:
        """Return the context in which a forward pass runs in `dtype`."""
        # Its cache would hold a bf16 copy of every weight, each used once, until the pass ends.
        enabled = self.dtype == torch.bfloat16
        return torch.autocast(self.device.type, torch.bfloat16, enabled, cache_enabled=False)

    def tensor(self, values: Sequence[float]) -> torch.Tensor:
        """Return the values in fp32 on the device, without waiting for the work queued there."""
        return to_device(torch.tensor(values, dtype=torch.float32), self.device)

    def synchronize(self) -> None:
        if self.device.type == "cuda":
            torch.cuda.synchronize(self.device)

    @property
    def device_name(self) -> str:
        if self.device.type == "cuda":
            return f"cuda ({torch.cuda.get_device_name(self.device)})"
        return f"cpu ({counted(torch.get_num_threads(), 'thread')})"

    @property
    def dtype_name(self) -> str:
        return "bf16" if self.dtype == torch.bfloat16 else "fp32"


def to_device(tensor: torch.Tensor, device: torch.device | str) -> torch.Tensor:
    """Copy a tensor to a device, through pinned memory so as not to wait for the GPU's queue."""
    if torch.device(device).type == "cuda" and tensor.device.type == "cpu":
        return tensor.contiguous().pin_memory().to(device, non_blocking=True)
    return tensor.to(device)


def empty_on_host(like: torch.Tensor, device: torch.device) -> torch.Tensor:
    """Allocate a host tensor with the strides of `like`, which some kernels need.

    It is pinned if `device`, to which it will travel, is a GPU.
    """
    token = ALLOCATING_ON_HOST.set(True)
    try:
        return torch.empty_like(like, device="cpu", pin_memory=device.type == "cuda")
    finally:
        ALLOCATING_ON_HOST.reset(token)


def to_host(tensor: torch.Tensor) -> torch.Tensor:
    """Start copying a tensor to the host. Later GPU work may read the copy, but the CPU not yet."""
    return empty_on_host(tensor, tensor.device).copy_(tensor.detach(), non_blocking=True)


def has_bf16(device: torch.device) -> bool:
    """Return whether the device has bf16 instructions. Emulated, bf16 is slower than fp32."""
    if device.type == "cuda":
        return torch.cuda.get_device_capability(device) >= (8, 0)
    return bool(torch.cpu.get_capabilities().get("avx512_bf16"))


def host_memory() -> int:
    """Return the bytes of the host that this process may use, which Slurm or Docker may limit."""
    limits = [psutil.virtual_memory().total]
    with suppress(OSError):
        for line in Path("/proc/self/cgroup").read_text().splitlines():
            _, controller, name = line.split(":", 2)
            limit = "memory.limit_in_bytes" if controller else "memory.max"  # in version 1, and 2
            for group in (Path(name[1:]), *Path(name[1:]).parents):
                with suppress(OSError, ValueError):  # it has no such file, or says "max"
                    limits.append(int(Path("/sys/fs/cgroup", controller, group, limit).read_text()))
    return min(limits)


def peak_memory(device: torch.device) -> int:
    """Return the process's peak bytes so far: allocated on a GPU, or resident on the host."""
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit
