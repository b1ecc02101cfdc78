"""Frozen weights that wait in host memory, and visit the device while they are used."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from videodit.core.device import empty_on_host
from videodit.lora.packed_base import PackedBase


def frozen_linears(block: nn.Module) -> Iterator[nn.Linear]:
    """All else in a block is small."""
    for layer in block.modules():
        weight = layer._parameters.get("weight")
        if isinstance(layer, nn.Linear) and weight is not None and not weight.requires_grad:
            yield layer


def allocate_on_host(block: nn.Module, device: torch.device) -> None:
    for layer in frozen_linears(block):
        if layer.weight.is_meta:
            layer.weight = nn.Parameter(empty_on_host(layer.weight, device), False)


class Visitors:
    """A module's frozen matrices. The host keeps them throughout, so nothing is copied back."""

    def __init__(self, module: nn.Module, device: torch.device) -> None:
        self._module, self._device = module, device
        self._at_home: list[tuple[dict[str, Any], str, Tensor]] = []

    def arrive(self) -> None:
        if self._at_home:
            return
        for layer in self._module.modules():
            tensors: dict[str, Any] = layer._buffers if isinstance(layer, PackedBase) else {}
            names = list(tensors)
            if isinstance(layer, nn.Linear) and "weight" in layer._parameters:
                tensors, names = layer._parameters, [] if layer.weight.requires_grad else ["weight"]
            for name in names:
                self._at_home.append((tensors, name, tensor := tensors[name]))
                # A new tensor, and not new data: a graph may still hold the last visit's.
                visitor = tensor.to(self._device, non_blocking=True, copy=True)
                is_parameter = isinstance(tensor, nn.Parameter)
                tensors[name] = nn.Parameter(visitor, False) if is_parameter else visitor

    def leave(self) -> None:
        while self._at_home:
            tensors, name, tensor = self._at_home.pop()
            tensors[name] = tensor

    @contextmanager
    def visiting(self) -> Iterator[None]:
        self.arrive()
        try:
            yield
        finally:
            self.leave()
