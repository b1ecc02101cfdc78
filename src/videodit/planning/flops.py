"""Counting the useful FLOPs of a run's passes. Recomputed activations do not count."""

from dataclasses import replace
from functools import cache

import torch
from torch import Tensor
from torch.utils._python_dispatch import _disable_current_modes

from videodit.config.specs import Config
from videodit.core.batch import Batch
from videodit.core.errors import UserError, first_line
from videodit.core.shapes import ClipShape
from videodit.lora import LoRA
from videodit.models.attention import using
from videodit.models.family import Family

_Layout = tuple[tuple[str, torch.Size, torch.dtype], ...]
"""The name, the shape for one clip and the dtype of each tensor of a batch."""


def role_flops(config: Config, batch: Batch, forwards: int, backwards: int) -> int:
    """Return a role's FLOPs for one clip of the batch. `config` is the role's.

    A backward pass costs two forwards, less the gradients of the weights that an adapter freezes.
    """
    forward, attention = forward_flops(config.model, batch)
    backward = forward + attention if isinstance(config.adapter, LoRA) else 2 * forward
    return forwards * forward + backwards * backward


def forward_flops(family: Family, batch: Batch) -> tuple[int, int]:
    """Return the FLOPs of one clip's forward pass, and the part of them that is attention."""

    def layout(tensors: dict[str, Tensor]) -> _Layout:
        return tuple((name, x.shape[1:], x.dtype) for name, x in tensors.items())

    return _forward_flops(family, batch.shape, layout(batch.latents), layout(batch.conditions))


@cache
def _forward_flops(
    family: Family, shape: ClipShape, latents: _Layout, conditions: _Layout
) -> tuple[int, int]:
    # A task's source or reference frames lengthen the clip.
    frames = sum(size[1] for name, size, _ in latents + conditions if name in ("video", "prefix"))
    shape = replace(shape, frames=(frames - 1) * family.geometry().latents.frames_per_latent + 1)
    if (stated := family.forward_flops(shape)) is not None:
        return stated, family.attention_flops(shape)
    try:
        return _counted(family, latents, conditions)
    except RuntimeError as error:
        raise UserError(
            f"the FLOPs of {family.family} cannot be counted on tensors with no data "
            f"({first_line(error)}): give its Family a forward_flops"
        ) from error


def _counted(family: Family, latents: _Layout, conditions: _Layout) -> tuple[int, int]:
    """Run the model under torch's FLOP counter, and return the blocks' total and their attention.

    Fake tensors serve where the meta device would not: models index by masks, and branch on values.
    """
    from torch.utils.flop_counter import FlopCounterMode, sdpa_flop_count

    from videodit.planning.memory_tracker import MemoryTracker

    def empty(layout: _Layout) -> dict[str, Tensor]:
        return {name: torch.empty(1, *size, dtype=dtype) for name, size, dtype in layout}

    sdpa = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu  # which it does not know
    formulas = {sdpa: lambda q, k, v, *_, **__: sdpa_flop_count(q, k, v)}
    with _disable_current_modes(), using("flash", torch.device("cpu")), MemoryTracker.faking():
        model = family.build(next(iter(family.experts())))
        model.to_empty(device="cpu").requires_grad_(False).eval()
        with FlopCounterMode(display=False, custom_mapping=formulas) as counter:
            family.velocity(model, empty(latents), torch.ones(1), empty(conditions))
    counts, blocks = counter.get_flop_counts(), family.blocks(model)
    modules = model.named_modules(prefix=type(model).__name__)
    by_block = [counts.get(name, {}) for name, module in modules if module in blocks]
    return sum(sum(own.values()) for own in by_block), sum(own.get(sdpa, 0) for own in by_block)


_PEAK_TFLOPS = {
    "GB300": 2500.0, "GB200": 2500.0, "B300": 2250.0, "B200": 2250.0, "H200 NVL": 835.0,
    "H200": 989.0, "H100 NVL": 835.0, "H100 PCIe": 756.0, "H100": 989.0, "A100": 312.0,
    "L40S": 362.0, "RTX 5090": 209.5, "RTX 4090": 165.2, "RTX 3090": 71.0,
    "RTX 5080": 112.6, "RTX 4080": 97.5, "RTX 5070 Ti": 87.9,
}  # fmt: skip
"""The peaks in dense bf16 with fp32 sums, from the makers' data sheets. Longer names come first."""
SHARE_OF_PEAK = 0.425
"""What Wan 1.3B reached on an H100, counting its recomputation as work."""


def peak_tflops(device_name: str) -> float | None:
    """Return a GPU's dense bf16 peak, or None if it is not a known one."""
    return next((peak for name, peak in _PEAK_TFLOPS.items() if name in device_name), None)


GPU_GIB = {
    "B200": 178, "H200": 139, "H100": 79, "H100 PCIe": 79, "A100": 79, "L40S": 44, "RTX 5090": 31,
    "RTX 4090": 23.5, "RTX 3090": 23.5, "RTX 5080": 15.4, "RTX 4080": 15.6, "RTX 5070 Ti": 15.4,
}  # fmt: skip
"""The GPUs that `videodit plan --gpu` knows, with about the memory that CUDA reports."""
