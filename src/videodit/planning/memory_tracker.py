"""Counting the bytes of the fake tensors that are alive, as an allocator would."""

import gc
import weakref
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any, NamedTuple
from unittest.mock import patch

import torch
from torch import Tensor, UntypedStorage, nn
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.distributed.tensor._sharding_prop import ShardingPropagator
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from videodit.core.device import ALLOCATING_ON_HOST
from videodit.parallel.local_shards import local

_META = torch.device("meta")
_IN_PLACE = {
    getattr(torch.ops.aten, name) for name in ("copy_", "zero_", "fill_", "add_", "mul_", "div_")
}


@dataclass(frozen=True)
class Bytes:
    """One rank's memory on its device and on the host."""

    device: int = 0
    host: int = 0

    def __add__(self, other: "Bytes") -> "Bytes":
        return Bytes(self.device + other.device, self.host + other.host)


class MemoryTracker(TorchDispatchMode):
    """A dispatch mode that tracks the current and the peak bytes of live fake tensors.

    All are on the CPU. They count as the device's unless they are made on the host or moved there.
    """

    def __init__(self, mode: FakeTensorMode, pins: bool) -> None:
        super().__init__()
        self._cache, self._pins = _OperatorCache(mode), pins
        self._alive: dict[int, tuple[int, bool, bool]] = {}
        """Each live storage's size, whether it is on the host, and whether it is pinned there."""
        self._now, self._peak = [0, 0], [0, 0]
        self._is_counting = True
        self.convolution_flops = 0
        self._negated: weakref.WeakSet[UntypedStorage] = weakref.WeakSet()
        """The masks that `~` made."""

    @classmethod
    @contextmanager
    def faking(cls, pins: bool = False) -> Iterator["MemoryTracker"]:
        """Make every new tensor a fake one, and yield the tracker that counts them.

        With `pins` the device is a GPU, so what travels to it is in pinned memory, which torch
        hands out in powers of two.
        """
        mode, resize = FakeTensorMode(allow_non_fake_inputs=True), UntypedStorage.resize_
        tracker = cls(mode, pins)

        def resized(storage: UntypedStorage, size: int) -> Any:
            """Count a resize, by which FSDP frees gathered weights. It is not an operator."""
            result = resize(storage, size)
            tracker._count(storage)
            return result

        propagate = ShardingPropagator._propagate_tensor_meta_non_cached

        def uncounted(*args: Any) -> Any:
            """Leave out the unsharded fake tensors with which DTensor finds a result's shape."""
            with patch.object(tracker, "_is_counting", False):
                return propagate(*args)

        with (
            _older_objects_frozen(),
            mode,
            tracker,
            patch.object(UntypedStorage, "resize_", resized),
            patch.object(ShardingPropagator, "_propagate_tensor_meta_non_cached", uncounted),
            # `to_empty` refuses a tensor that has weak references, as every fake one does.
            patch.object(torch.utils, "weakref", SimpleNamespace(getweakrefs=lambda tensor: [])),
        ):
            yield tracker

    @property
    def now(self) -> Bytes:
        return Bytes(*self._now)

    def take_peak(self) -> Bytes:
        """Return the peak since the last call, and start a new one."""
        peak, self._peak = self._peak, list(self._now)
        return Bytes(*peak)

    @contextmanager
    def replaying_modules(self) -> Iterator[None]:
        """Run a module once for each layout of its arguments, and then only repeat its effects.

        A VAE calls one network for every tile and frame, and keeps its state in lists that it
        passes in. This is for passes without gradients.
        """
        call, known = nn.Module._call_impl, dict[Any, tuple[int, int, list[Any], Any]]()

        def replay(module: nn.Module, *args: Any, **kwargs: Any) -> Any:
            given = [*args, *kwargs.values()]
            lists = [each for each in given if isinstance(each, list)]
            try:
                key = module, tuple(kwargs), _described(given)
            except _Irregular:
                return call(module, *args, **kwargs)
            now, flops = self._now[0], self.convolution_flops
            if key in known:
                rise, work, contents, result = known[key]
                self._peak[0] = max(self._peak[0], now + rise)
                self.convolution_flops += work
                for own, after in zip(lists, contents, strict=True):
                    if list(map(_outline, own)) != after:
                        own.clear()
                        own += map(_filled, after)
                return _filled(result)
            before, self._peak[0] = self._peak[0], now
            with patch.object(nn.Module, "_call_impl", call):  # an inner one may return its input
                result = call(module, *args, **kwargs)
            if isinstance(result, Tensor):
                effects = [list(map(_outline, own)) for own in lists], _outline(result)
                known[key] = self._peak[0] - now, self.convolution_flops - flops, *effects
            self._peak[0] = max(self._peak[0], before)
            return result

        with patch.object(nn.Module, "_call_impl", replay):
            yield

    def is_on_host(self, tensor: Tensor) -> bool:
        return self._alive.get(id(tensor.untyped_storage()), (0, False))[1]

    def move_to_host(self, tensors: Iterable[Tensor], pinned: bool = True) -> None:
        for tensor in tensors:
            self._count(local(tensor).untyped_storage(), True, pinned)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.ops.prim.device.default and type(args[0]) is FakeTensor:
            return args[0].fake_device
        if any(kind is not FakeTensor and kind is not Tensor for kind in types):
            return NotImplemented  # a DTensor comes back as its local tensors
        if func is torch.ops.aten._local_scalar_dense.default and (
            isinstance(args[0], FakeTensor) and args[0].constant is None
        ):
            return 1.0 if args[0].is_floating_point() else 1  # any finite value will do
        if func is torch.ops.aten.index.Tensor:
            args = args[0], [index for each in args[1] for index in self._as_positions(each)]
        result = self._cache.call(func, args, kwargs or {})
        if func in (torch.ops.aten.bitwise_not.default, torch.ops.aten.logical_not.default):
            self._negated.add(result.untyped_storage())
        if func is torch.ops.aten.convolution.default:
            self.convolution_flops += 2 * result.numel() * args[1].shape[1:].numel()
        if not self._is_counting:
            return result
        for tensor in [result] if isinstance(result, Tensor) else tree_leaves(result):
            if isinstance(tensor, FakeTensor) and tensor.fake_device.type != "meta":
                on_host = ALLOCATING_ON_HOST.get()
                self._count(tensor.untyped_storage(), on_host, pinned=on_host)
        return result

    def _as_positions(self, index: Tensor | None) -> list[Tensor | None]:
        """Replace a boolean index by positions, since a fake mask has no values to count.

        A mask selects everything and its negation nothing, so the two parts make up the whole.
        """
        if index is None or index.dtype != torch.bool:
            return [index]
        count = 0 if index.untyped_storage() in self._negated else index.numel()
        return [index.new_empty(count, dtype=torch.int64)] * index.ndim

    def _count(self, storage: UntypedStorage, on_host: bool = False, pinned: bool = False) -> None:
        if (key := id(storage)) in self._alive:
            on_host |= self._alive[key][1]
            pinned |= self._alive[key][2]
            self._release(key)
        else:
            weakref.finalize(storage, self._release, key)
        size = storage.nbytes()
        if size and pinned and self._pins:
            size = 2 ** (size - 1).bit_length()
        self._alive[key] = size, on_host, pinned
        self._now[on_host] += size
        self._peak[on_host] = max(self._peak[on_host], self._now[on_host])

    def _release(self, key: int) -> None:
        size, on_host, _ = self._alive.pop(key)
        self._now[on_host] -= size


@contextmanager
def _older_objects_frozen() -> Iterator[None]:
    """Keep the garbage collector from visiting the libraries' millions of objects again."""
    gc.freeze()
    try:
        yield
    finally:
        gc.unfreeze()


class _Layout(NamedTuple):
    shape: torch.Size
    strides: tuple[int, ...]
    offset: int
    dtype: torch.dtype
    device: torch.device


class _Irregular(Exception):
    """The call has something that a layout does not describe."""


class _OperatorCache:
    """A caller of operators that builds a repeated call's fake results without running it.

    A model's blocks all run the same operators on the same shapes. FakeTensorMode's own cache makes
    use of that too, but it allows for symbolic shapes, and takes several times as long.
    """

    def __init__(self, mode: FakeTensorMode) -> None:
        self._mode = mode
        self._known: dict[Any, tuple[list[_Layout], bool, type]] = {}
        """Each call's result layouts, whether they view its first argument, and their container."""

    def call(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        try:
            key = func, _described(args), _described(tuple(kwargs.items()))
        except _Irregular:
            return func(*args, **kwargs)
        if known := self._known.get(key):
            layouts, are_views, holder = known
            if not layouts:  # it works in place
                return args[0] if holder is FakeTensor else None
            made = [self._made(layout, args[0] if are_views else None) for layout in layouts]
            return made[0] if holder is FakeTensor else holder(made)
        result = func(*args, **kwargs)
        results = result if type(result) in (tuple, list) else [result]
        is_plain = func.namespace == "aten" and not func._schema.is_mutable
        if func.overloadpacket in _IN_PLACE:
            self._known[key] = [], False, type(result)
        if is_plain and all(map(_is_regular, results)):
            given = {id(x.untyped_storage()) for x in args if isinstance(x, Tensor)}
            are_new = all(id(x.untyped_storage()) not in given for x in results)
            is_view = func.is_view or func is torch.ops.aten._unsafe_view.default
            if is_view or (are_new and not any(x.storage_offset() for x in results)):
                self._known[key] = list(map(_layout, results)), is_view, type(result)
        return result

    def _made(self, layout: _Layout, base: Tensor | None) -> Tensor:
        shape, strides, offset, dtype, device = layout
        with torch._C._DisableTorchDispatch():
            meta = torch.empty_strided(shape, strides, dtype=dtype, device=_META)
            if base is not None:
                meta.set_(base.untyped_storage(), offset, shape, strides)
        return FakeTensor(self._mode, meta, device)


def _is_regular(x: Any) -> bool:
    """Return whether `x` is a fake tensor that its layout fully describes.

    One whose storage FSDP has emptied is not, since `set_` would fill that again.
    """
    is_fake = type(x) is FakeTensor and x.constant is None
    return is_fake and not x.is_conj() and x.untyped_storage().nbytes() > 0


def _layout(x: Any) -> _Layout:
    return _Layout(x.shape, x.stride(), x.storage_offset(), x.dtype, x.fake_device)


def _outline(x: Any) -> Any:
    return _layout(x) if isinstance(x, Tensor) else x


def _filled(x: Any) -> Any:
    return torch.empty(x.shape, dtype=x.dtype) if isinstance(x, _Layout) else x


def _described(x: Any) -> Any:
    if isinstance(x, list | tuple):
        return tuple(map(_described, x))
    if not isinstance(x, Tensor):
        if isinstance(x, torch.ScriptObject | torch.Generator):
            raise _Irregular
        return type(x), x
    if not _is_regular(x):
        raise _Irregular
    return _layout(x)
