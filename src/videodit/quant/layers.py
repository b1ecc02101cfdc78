"""Choosing which of a model's layers a precision changes."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from torch import nn

from videodit.core.errors import UserError
from videodit.quant.linear import GemmLinear


@dataclass(frozen=True)
class Anatomy:
    """What a precision needs to know of a model. Patterns are searched for in modules' names."""

    sets: Mapping[str, str] = field(default_factory=lambda: {"all": ""})
    """Named sets of linears. The first is the default."""
    blocks: Sequence[nn.Module] = ()
    attention: str | None = None
    """The modules whose attention may be quantized. They pass their `core` to `attention`."""
    idle: str | None = None
    """The layers whose results are never used, which stay dense even if they are chosen."""

    @classmethod
    def guess(cls, model: nn.Module) -> "Anatomy":
        """The blocks are taken to be the `nn.ModuleList` with the most parameters."""
        lists = [module for module in model.modules() if isinstance(module, nn.ModuleList)]
        lists.sort(key=lambda found: sum(p.numel() for p in found.parameters()))
        return cls(blocks=list(lists[-1]) if lists else ())

    def pattern_of(self, name: str | None) -> str:
        if name is not None and name not in self.sets:
            raise UserError(f"layers={name} is no set of this model: use {', '.join(self.sets)}")
        return self.sets[name or next(iter(self.sets))]

    def edge_modules(self, first: int, last: int) -> set[nn.Module]:
        if (first or last) and first + last >= len(self.blocks):
            raise UserError(
                f"first_blocks={first} and last_blocks={last} leave none of the model's "
                f"{len(self.blocks)} blocks: lower them"
            )
        edges = [*self.blocks[:first], *self.blocks[len(self.blocks) - last :]]
        return {module for block in edges for module in block.modules()}


def choose_linears(model: nn.Module, include: str, exclude: str | None) -> dict[str, nn.Module]:
    # Subclasses are left alone: they have a forward of their own or, like the projection inside
    # nn.MultiheadAttention, are never called.
    linears = {n: m for n, m in model.named_modules() if type(m) in (nn.Linear, GemmLinear)}
    chosen = _matching("include", include, linears, "linear layer of the model")
    if exclude is not None:
        left_out = _matching("exclude", exclude, chosen, "layer that is included")
        chosen = {name: layer for name, layer in chosen.items() if name not in left_out}
        if not chosen:
            raise UserError(f"exclude={exclude!r} leaves no layer to quantize: narrow it")
    if taken := [name for name, layer in chosen.items() if isinstance(layer, GemmLinear)]:
        raise UserError(f"layer {taken[0]!r} is already quantized: prepare each layer once")
    return chosen


def _matching(key: str, text: str, layers: dict[str, nn.Module], what: str) -> dict[str, nn.Module]:
    try:
        pattern = re.compile(text)
    except re.error as error:
        raise UserError(f"{key}={text!r} is not a regular expression: {error}") from None
    if found := {name: layer for name, layer in layers.items() if pattern.search(name)}:
        return found
    names = ", ".join(list(layers)[:3] + list(layers)[3:][-3:])
    hint = f"the {len(layers)} linears have names such as {names}" if layers else "it has none"
    raise UserError(f"{key}={text!r} matches no {what}: {hint}")
