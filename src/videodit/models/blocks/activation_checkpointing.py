"""Selective activation checkpointing: saving chosen results, so that recomputing skips them.

torch's own does the like, but it cannot choose by layer or save to the host.
"""

import re
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from videodit.core.device import to_host
from videodit.core.pinned import OnHost

INPUT, ATTENTION, MATMUL = "input", "attention", "matmul"
"""What a list can name, beside layers: the block's own inputs, and two kinds of product."""


@dataclass(frozen=True)
class SavedActivations:
    """What a checkpointed block saves from its forward pass, and where.

    Each entry is a kind, or a regular expression over the names of the block's modules.
    """

    on_device: Sequence[str] = ()
    on_host: Sequence[str] = ()

    @property
    def patterns(self) -> list[str]:
        entries = (*self.on_device, *self.on_host)
        return [entry for entry in entries if entry not in (INPUT, ATTENTION, MATMUL)]

    @property
    def has_products(self) -> bool:
        return bool({*self.on_device, *self.on_host} - {INPUT})

    def place(self, kind: str, module: str) -> str | None:
        """Return where to save a result of this module: `host`, `device` or None.

        An entry that matches its name outranks one that names its kind.
        """
        places = {"host": self.on_host, "device": self.on_device}
        for place, entries in places.items():
            if any(re.search(entry, module) for entry in entries if entry in self.patterns):
                return place
        return next((place for place, entries in places.items() if kind in entries), None)


class SelectiveCheckpoint:
    """One block's `context_fn` for `checkpoint`: it records results, and later replays them."""

    def __init__(self, block: nn.Module, saved: SavedActivations) -> None:
        self._saved, self._running = saved, [""]
        for name, module in block.named_modules():
            if name and saved.patterns:
                module.register_forward_pre_hook(lambda *_, name=name: self._running.append(name))
                module.register_forward_hook(self._leave, always_call=True)

    def __call__(self) -> tuple[TorchDispatchMode, TorchDispatchMode]:
        tape: deque[_SavedResult | None] = deque()
        return _Recording(tape, self), _Replaying(tape)

    def place(self, kind: str) -> str | None:
        return self._saved.place(kind, self._running[-1])

    def _leave(self, *_: Any) -> None:
        self._running.pop()


@contextmanager
def saving_on_host(wanted: Sequence[Tensor]) -> Iterator[None]:
    """Move these tensors to the host if autograd saves them within this context."""
    ids = {id(tensor) for tensor in wanted}

    def pack(tensor: Tensor) -> OnHost | Tensor:
        return OnHost(tensor) if id(tensor) in ids else tensor.detach()

    def unpack(packed: OnHost | Tensor) -> Tensor:
        return packed.back() if isinstance(packed, OnHost) else packed

    with torch.autograd.graph.saved_tensors_hooks(pack, unpack):
        yield


def kind_of(operator: Any) -> str | None:
    """Return `attention` or `matmul` for an operator whose result can be saved, or else None."""
    if operator.namespace == "flash_attn_3":
        return ATTENTION if "forward" in operator.name() else None
    if operator.namespace == "fastvideo_kernel" or "gathered_attention" in operator.name():
        return None if "backward" in operator.name() else ATTENTION
    return _kinds().get(operator.overloadpacket)


@cache
def _kinds() -> dict[Any, str]:
    """Return the kind of each operator whose result is costly enough to save."""
    import videodit.quant.kernels.traceable  # noqa: F401  it defines ours

    aten, ours = torch.ops.aten, torch.ops.videodit
    matmuls = [aten.mm, aten.addmm, aten._scaled_mm]
    matmuls += [ours.nvfp4_matmul, ours.nvfp4_group, ours.flashinfer_mm, ours.int8_matmul]
    backends = (
        "flash_attention",
        "flash_attention_for_cpu",
        "efficient_attention",
        "cudnn_attention",
    )
    attentions = [
        ours.fp4_attention,
        *(getattr(aten, f"_scaled_dot_product_{b}") for b in backends),
    ]
    return dict.fromkeys(matmuls, MATMUL) | dict.fromkeys(attentions, ATTENTION)


class _SavedResult:
    """One operator's result, on the device or on the host."""

    def __init__(self, result: Any, on_host: bool) -> None:
        self._devices = [t.device for t in tree_leaves(result) if isinstance(t, Tensor)]
        self._result = tree_map_only(Tensor, to_host if on_host else _alias, result)
        self._versions, self._on_host = self._versions_now(), on_host

    def _versions_now(self) -> list[int]:
        return [t._version for t in tree_leaves(self._result) if isinstance(t, Tensor)]

    def take(self) -> Any:
        """Return the result on its device, or None if the block has since changed it in place."""
        if self._versions_now() != self._versions:
            return None
        devices = iter(self._devices)
        return tree_map_only(
            Tensor,
            lambda t: t.to(next(devices), non_blocking=True, copy=self._on_host),
            self._result,
        )


def _alias(tensor: Tensor) -> Tensor:
    """Detach a tensor and keep its version counter, which a mode's own `detach` would drop."""
    with torch._C._SetExcludeDispatchKeyGuard(torch._C.DispatchKey.ADInplaceOrView, False):
        return tensor.detach()


class _Mode(TorchDispatchMode):
    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True  # or FlexAttention would run uncompiled, and so dense


class _Recording(_Mode):
    def __init__(self, tape: "deque[_SavedResult | None]", policy: SelectiveCheckpoint) -> None:
        super().__init__()
        self._tape, self._policy = tape, policy

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if kind := kind_of(func):
            place = self._policy.place(kind)
            self._tape.append(None if place is None else _SavedResult(result, place == "host"))
        return result


class _Replaying(_Mode):
    def __init__(self, tape: "deque[_SavedResult | None]") -> None:
        super().__init__()
        self._tape = tape

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        saved = self._tape.popleft() if self._tape and kind_of(func) else None
        result = None if saved is None else saved.take()
        return func(*args, **(kwargs or {})) if result is None else result
