"""Varied inputs of a block, on which a rewrite of it is checked.

One input proves little. If its text rows are all alike, say, every head attends alike, and moving
values from one head to another changes nothing. So the probes are real calls of every shape that
was seen, and random ones made from those.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import TreeSpec, tree_flatten, tree_unflatten

from videodit.core.seeding import generator
from videodit.quant.calibration.blocks import floats_in

Probe = Callable[[], list[Tensor]]
"""Runs a block in fp32 on inputs of its own, and returns its outputs."""


@dataclass(frozen=True)
class _Call:
    block: nn.Module
    structure: TreeSpec
    leaves: list[Any]
    """The flattened arguments. Tensors wait on the host."""
    devices: list[torch.device | None]

    def __call__(self) -> list[Tensor]:
        leaves = [
            x.to(device, torch.float32 if x.is_floating_point() else x.dtype, copy=True)
            if device
            else x
            for x, device in zip(self.leaves, self.devices, strict=True)
        ]
        arguments, options = tree_unflatten(leaves, self.structure)
        outputs = floats_in(self.block(*arguments, **options))
        return [y.float().masked_fill(y.abs() > 1e30, 0) for y in outputs]  # a mask may be infinite


class Probes:
    """Collects a block's probes while `passes` forward passes run, with `note` as its pre-hook."""

    def __init__(self, passes: int) -> None:
        self._wanted, self._seen = {0, passes // 2, passes - 1}, 0
        self._real: list[_Call] = []
        self._by_form: dict[Any, _Call] = {}

    def note(self, block: nn.Module, arguments: Any, options: Any) -> None:
        leaves, structure = tree_flatten((arguments, options))
        form = (str(structure), *map(_form_of, leaves))
        if self._seen in self._wanted or form not in self._by_form:
            copies = [x.to("cpu", copy=True) if isinstance(x, Tensor) else x for x in leaves]
            devices = [x.device if isinstance(x, Tensor) else None for x in leaves]
            self._real.append(call := _Call(block, structure, copies, devices))
            self._by_form.setdefault(form, call)
        self._seen += 1

    def made(self) -> list[Probe]:
        """Return the probes, with the random ones first."""
        return [*map(_randomised, self._by_form.values()), *self._real]


def _form_of(leaf: Any) -> Any:
    """Return what may decide which way an argument takes: a flag, or roughly a tensor's shape."""
    if isinstance(leaf, Tensor):
        return tuple(size.bit_length() for size in leaf.shape)
    return leaf if isinstance(leaf, bool) else type(leaf)


def _randomised(call: _Call) -> _Call:
    """Replace each tensor in turn by a random one, wherever the block accepts that."""
    source = generator("probes")
    for place, leaf in enumerate(call.leaves):
        for other in _random_like(leaf, source) if isinstance(leaf, Tensor) else ():
            tried = replace(call, leaves=[*call.leaves[:place], other, *call.leaves[place + 1 :]])
            try:
                is_accepted = not any(y.isnan().any() for y in tried())
            except Exception:  # a model may refuse an input in any way
                continue
            if is_accepted:
                call = tried
                break
    return call


def _random_like(x: Tensor, source: torch.Generator) -> Iterator[Tensor]:
    """Yield the random tensors to try in the place of `x`. There are none for indices."""
    if x.is_floating_point():
        # A sequence of one token is as telling as one of equal tokens, so it is lengthened.
        grown = [
            3 if size == 1 and 0 < axis < x.ndim - 1 else size for axis, size in enumerate(x.shape)
        ]
        for shape in dict.fromkeys([tuple(grown), tuple(x.shape)]):
            noise = torch.randn(shape, generator=source)
            yield noise if (x < 0).any() else noise.abs()
    elif not x.is_complex() and (x.dtype == torch.bool or (x.any() and x.equal(x.bool().to(x)))):
        yield torch.randint(2, x.shape, generator=source).to(x)  # a mask
