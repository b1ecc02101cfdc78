"""A cache of the shapes and strides that each operator returns for fake tensors.

A model's blocks all run the same operators on the same shapes. FakeTensorMode's own cache makes use
of that too, but it allows for symbolic shapes, and takes several times as long.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode


class _Layout(NamedTuple):
    shape: torch.Size
    strides: tuple[int, ...]
    offset: int
    dtype: torch.dtype
    device: torch.device


class _Irregular(Exception):
    """The call has something that a layout does not describe."""


class Memo:
    """A caller of operators that builds a repeated call's fake results without running it."""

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
            made = [self._made(layout, args[0] if are_views else None) for layout in layouts]
            return made[0] if holder is FakeTensor else holder(made)
        result = func(*args, **kwargs)
        results = result if type(result) in (tuple, list) else [result]
        is_plain = func.namespace == "aten" and not func._schema.is_mutable
        if is_plain and all(map(_is_regular, results)):
            given = {id(x.untyped_storage()) for x in args if isinstance(x, Tensor)}
            are_new = all(id(x.untyped_storage()) not in given for x in results)
            if func.is_view or (are_new and not any(x.storage_offset() for x in results)):
                self._known[key] = list(map(_layout, results)), func.is_view, type(result)
        return result

    def _made(self, layout: _Layout, base: Tensor | None) -> Tensor:
        shape, strides, offset, dtype, device = layout
        with torch._C._DisableTorchDispatch():
            meta = torch.empty_strided(shape, strides, dtype=dtype, device="meta")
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
