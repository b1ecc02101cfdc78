"""CPU offload: frozen weights wait in host memory or on disk, and go to the device while in use."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, Literal

import torch
from torch import Tensor, nn

from videodit.core.pinned import Slabs
from videodit.quant.packed import PackedLayer

Offload = Literal["none", "blocks", "idle_expert", "disk"]
"""`trainer.offload_weights`, or for serving `disk`: as `blocks`, but read for every pass."""


def frozen_linears(block: nn.Module) -> Iterator[nn.Linear]:
    """Yield the block's linears that have a frozen dense weight. All else in a block is small."""
    for layer in block.modules():
        weight = layer._parameters.get("weight")
        if isinstance(layer, nn.Linear) and weight is not None and not weight.requires_grad:
            yield layer


def allocate_on_host(block: nn.Module, slabs: Slabs) -> None:
    """Give the block's frozen matrices their storage in host memory, before they are loaded."""
    for layer in frozen_linears(block):
        if layer.weight.is_meta:
            layer.weight = nn.Parameter(slabs.empty_like(layer.weight), False)


def leave_on_disk(layer: nn.Linear, read: Callable[[], Sequence[Tensor]]) -> None:
    """Have `CPUOffload` get the layer's weight, or its packed parts, from `read` each time."""
    vars(layer)["read_from_disk"] = read


class CPUOffload:
    """Moves a module's frozen matrices to the device, and releases them again.

    The host or the disk keeps them throughout, so nothing is copied back.
    """

    def __init__(self, module: nn.Module, device: torch.device) -> None:
        self._module, self._device = module, device
        self._replaced: list[tuple[dict[str, Any], str, Tensor | None]] = []

    def to_device(self) -> None:
        if self._replaced:
            return
        for layer in self._module.modules():
            slots: dict[str, Any] = {}
            names: list[str] = []
            if isinstance(layer, PackedLayer):
                slots, names = layer._buffers, list(layer._buffers)
            elif isinstance(layer, nn.Linear) and "weight" in layer._parameters:
                weight = layer._parameters["weight"]
                if weight is None or not weight.requires_grad:
                    slots, names = layer._parameters, ["weight"]
            if read := vars(layer).get("read_from_disk"):
                tensors = [tensor.to(self._device) for tensor in read()]
            else:  # a new tensor, and not new data: a graph may still hold the last copy
                tensors = [slots[n].to(self._device, non_blocking=True, copy=True) for n in names]
            for name, tensor in zip(names, tensors, strict=True):
                self._replaced.append((slots, name, slots[name]))
                slots[name] = nn.Parameter(tensor, False) if name == "weight" else tensor

    def release(self) -> None:
        while self._replaced:
            slots, name, tensor = self._replaced.pop()
            slots[name] = tensor

    @contextmanager
    def on_device(self) -> Iterator[None]:
        try:
            self.to_device()
            yield
        finally:
            self.release()
