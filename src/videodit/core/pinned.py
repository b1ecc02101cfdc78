"""Pinned host memory without waste. torch rounds each pinned allocation up to a power of two."""

import torch
from torch import Tensor

from videodit.core.device import empty_on_host

_LARGEST_SLAB, _ALIGNMENT, _MOST_PIECES = 2**30, 256, 3


class Slabs:
    """Hands out host tensors that live as long as a model, from large pinned allocations."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._free: list[Tensor] = []

    def empty_like(self, like: Tensor) -> Tensor:
        """Return a host tensor with the strides of `like`, which must leave no gaps."""
        size = -(-like.nbytes // _ALIGNMENT) * _ALIGNMENT
        number = next((n for n, free in enumerate(self._free) if len(free) >= size), -1)
        if number < 0:
            wanted = max(size, min(8 * size, _LARGEST_SLAB), 1)
            self._free.append(_bytes_on_host(2 ** (wanted - 1).bit_length(), self._device))
        own, self._free[number] = self._free[number][:size], self._free[number][size:]
        return own.view(like.dtype).as_strided(like.shape, like.stride())

    def copy_of(self, tensor: Tensor) -> Tensor:
        return self.empty_like(tensor).copy_(tensor.detach())


class OnHost:
    """A tensor that waits on the host for a while, in a few pieces that are powers of two."""

    def __init__(self, tensor: Tensor) -> None:
        self._shape, self._dtype, self._device = tensor.shape, tensor.dtype, tensor.device
        self._pieces: list[Tensor] = []
        rest = tensor.detach().reshape(-1).view(torch.uint8)
        while len(rest):
            is_last = len(self._pieces) == _MOST_PIECES - 1
            size = len(rest) if is_last else 2 ** (len(rest).bit_length() - 1)
            piece = _bytes_on_host(size, tensor.device)
            self._pieces.append(piece.copy_(rest[:size], non_blocking=True))
            rest = rest[size:]

    def back(self) -> Tensor:
        """Return a copy on its device."""
        whole = torch.empty(self._shape, dtype=self._dtype, device=self._device)
        places = whole.view(-1).view(torch.uint8).split([len(piece) for piece in self._pieces])
        for place, piece in zip(places, self._pieces, strict=True):
            place.copy_(piece, non_blocking=True)
        return whole


def _bytes_on_host(size: int, device: torch.device) -> Tensor:
    return empty_on_host(torch.empty(size, dtype=torch.uint8, device="meta"), device)
