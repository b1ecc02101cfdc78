"""Counting the bytes of the tensors that are alive, as an allocator would."""

import weakref
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor, UntypedStorage
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.distributed.tensor._sharding_prop import ShardingPropagator
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from videodit.core.device import ALLOCATING_ON_HOST
from videodit.parallel.holdings import local
from videodit.planning.memo import Memo


@dataclass(frozen=True)
class Bytes:
    """Of one rank."""

    device: int = 0
    host: int = 0

    def __add__(self, other: "Bytes") -> "Bytes":
        return Bytes(self.device + other.device, self.host + other.host)


class Tally(TorchDispatchMode):
    """Its tensors are fake ones on the CPU. They count as the device's unless they are moved."""

    def __init__(self, mode: FakeTensorMode) -> None:
        super().__init__()
        self._memo = Memo(mode)
        self._alive: dict[int, tuple[int, bool]] = {}
        """By storage: its size, and whether it is on the host."""
        self._now, self._peak = [0, 0], [0, 0]
        self._is_counting = True

    @classmethod
    @contextmanager
    def faking(cls) -> Iterator["Tally"]:
        mode, resize = FakeTensorMode(allow_non_fake_inputs=True), UntypedStorage.resize_
        tally = cls(mode)

        def resized(storage: UntypedStorage, size: int) -> Any:
            """FSDP frees gathered weights in this way, which is no operator."""
            result = resize(storage, size)
            tally._count(storage)
            return result

        propagate = ShardingPropagator._propagate_tensor_meta_non_cached

        def uncounted(*args: Any) -> Any:
            """DTensor finds a result's shape with fake tensors of its own, of the whole size."""
            with patch.object(tally, "_is_counting", False):
                return propagate(*args)

        with (
            mode,
            tally,
            patch.object(UntypedStorage, "resize_", resized),
            patch.object(ShardingPropagator, "_propagate_tensor_meta_non_cached", uncounted),
            # `to_empty` refuses a tensor that has weak references, as every fake one does.
            patch.object(torch.utils, "weakref", SimpleNamespace(getweakrefs=lambda tensor: [])),
        ):
            yield tally

    @property
    def now(self) -> Bytes:
        return Bytes(*self._now)

    def take_peak(self) -> Bytes:
        """Since the last call."""
        peak, self._peak = self._peak, list(self._now)
        return Bytes(*peak)

    def move_to_host(self, tensors: Iterable[Tensor]) -> None:
        for tensor in tensors:
            self._count(local(tensor).untyped_storage(), on_host=True)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.ops.prim.device.default and type(args[0]) is FakeTensor:
            return args[0].fake_device
        if any(kind is not FakeTensor and kind is not Tensor for kind in types):
            return NotImplemented  # a DTensor comes back as its local tensors
        if func is torch.ops.aten._local_scalar_dense.default and _is_unknown(args[0]):
            return 1.0 if args[0].is_floating_point() else 1  # any finite value will do
        result = self._memo.call(func, args, kwargs or {})
        if not self._is_counting:
            return result
        for tensor in [result] if isinstance(result, Tensor) else tree_leaves(result):
            if isinstance(tensor, FakeTensor) and tensor.fake_device.type != "meta":
                self._count(tensor.untyped_storage(), ALLOCATING_ON_HOST.get())
        return result

    def _count(self, storage: UntypedStorage, on_host: bool = False) -> None:
        if (key := id(storage)) in self._alive:
            on_host |= self._alive[key][1]
            self._release(key)
        else:
            weakref.finalize(storage, self._release, key)
        self._alive[key] = storage.nbytes(), on_host
        self._now[on_host] += storage.nbytes()
        self._peak[on_host] = max(self._peak[on_host], self._now[on_host])

    def _release(self, key: int) -> None:
        size, on_host = self._alive.pop(key)
        self._now[on_host] -= size


def _is_unknown(tensor: Tensor) -> bool:
    return isinstance(tensor, FakeTensor) and tensor.constant is None
