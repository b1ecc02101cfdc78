"""Counting the useful FLOPs of a run's passes. Recomputed activations do not count."""

from dataclasses import replace
from functools import cache

from videodit.config.specs import Config
from videodit.core.batch import Batch
from videodit.core.shapes import ClipShape
from videodit.lora import LoRA
from videodit.models.family import Family


def role_flops(config: Config, shape: ClipShape, frames: int, forwards: int, backwards: int) -> int:
    """Return a role's FLOPs for one clip of this many latent frames. `config` is the role's.

    A backward pass costs two forwards, less the gradients of the weights that an adapter freezes.
    """
    forward, attention = forward_flops(config.model, shape, frames)
    backward = forward + attention if isinstance(config.adapter, LoRA) else 2 * forward
    return forwards * forward + backwards * backward


def latent_frames(batch: Batch) -> int:
    """Return a clip's latent frames, with the source or reference frames that a task adds."""
    parts = (batch.latents["video"], batch.conditions.get("prefix"))
    return sum(part.shape[2] for part in parts if part is not None)


@cache
def forward_flops(family: Family, shape: ClipShape, frames: int) -> tuple[int, int]:
    """Return the FLOPs of one forward pass, and the part of them that is attention."""
    shape = replace(shape, frames=(frames - 1) * family.geometry().latents.frames_per_latent + 1)
    return family.forward_flops(shape), family.attention_flops(shape)


_PEAK_TFLOPS = {
    "GB300": 2500.0, "GB200": 2500.0, "B300": 2250.0, "B200": 2250.0, "H200 NVL": 835.0,
    "H200": 989.0, "H100 NVL": 835.0, "H100 PCIe": 756.0, "H100": 989.0, "A100": 312.0,
    "L40S": 362.0, "RTX 5090": 209.5, "RTX 4090": 165.2, "RTX 3090": 71.0,
}  # fmt: skip
"""The peaks in dense bf16 with fp32 sums, from the makers' data sheets. Longer names come first."""


def peak_tflops(device_name: str) -> float | None:
    """Return a GPU's dense bf16 peak, or None if it is not a known one."""
    return next((peak for name, peak in _PEAK_TFLOPS.items() if name in device_name), None)


GPU_GIB = {
    "B200": 178, "H200": 139, "H100": 79, "H100 PCIe": 79, "A100": 79, "L40S": 44, "RTX 5090": 31,
    "RTX 4090": 23.5, "RTX 3090": 23.5,
}  # fmt: skip
"""The GPUs that `videodit plan --gpu` knows, with about the memory that CUDA reports."""
