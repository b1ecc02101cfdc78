"""Choosing which of a model's layers a precision changes."""

import re
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field

from torch import nn

from videodit.core.errors import UserError
from videodit.core.spec import listed_in
from videodit.quant.linear import GemmLinear

FUSED_LAYERS = (r"(.*attn1)\.to_[qkv]$", r"(.*)\.to_[kv]$", r"(.*)\.add_[kv]_proj$")
"""Under diffusers' names, the projections of one attention that take the same input."""


@dataclass(frozen=True)
class Anatomy:
    """What a precision needs to know of a model. Its patterns are searched for in module names."""

    sets: Mapping[str, str] = field(default_factory=lambda: {"all": ""})
    """A pattern for each named set of linears. The first is the default."""
    blocks: Sequence[nn.Module] = ()
    attention: str | None = None
    """A pattern for the modules whose attention may be quantized. Each is given a `core`."""
    idle: str | None = None
    """A pattern for layers whose results are never used, which stay dense even if chosen."""
    fused: Sequence[str] = FUSED_LAYERS
    """Patterns for the linears that serving engines join. See `fused_groups`."""

    @classmethod
    def guess(cls, model: nn.Module) -> "Anatomy":
        """Describe any model, taking its `nn.ModuleList` with the most parameters as the blocks."""
        lists = [module for module in model.modules() if isinstance(module, nn.ModuleList)]
        lists.sort(key=lambda found: sum(p.numel() for p in found.parameters()))
        return cls(blocks=list(lists[-1]) if lists else ())

    def pattern_of(self, name: str | None) -> str:
        """Return the pattern of a named set of linears, or of the default set for None."""
        if name is not None and name not in self.sets:
            raise UserError(
                f"layers={name} is not a layer set of this model: use {', '.join(self.sets)}"
            )
        return self.sets[name or next(iter(self.sets))]

    def edge_modules(self, first: int, last: int) -> set[nn.Module]:
        """Return every module inside the `first` and `last` blocks."""
        if (first or last) and first + last >= len(self.blocks):
            raise UserError(
                f"first_blocks={first} and last_blocks={last} leave none of the model's "
                f"{len(self.blocks)} blocks: lower them"
            )
        edges = [*self.blocks[:first], *self.blocks[len(self.blocks) - last :]]
        return {module for block in edges for module in block.modules()}


def fused_groups(names: Iterable[str], patterns: Sequence[str]) -> list[list[str]]:
    """Group the layers whose first matching pattern is the same, and captures the same text."""
    groups = defaultdict(list)
    for name in names:
        if found := next(filter(None, (re.match(pattern, name) for pattern in patterns)), None):
            groups[found.re, found[1]].append(name)
    return [group for group in groups.values() if len(group) > 1]


def choose_linears(model: nn.Module, include: str, exclude: str | None) -> dict[str, nn.Module]:
    """Return the plain linears that match `include` and not `exclude`, by name."""
    # Subclasses are left alone: they have a forward of their own or, like the projection inside
    # nn.MultiheadAttention, are never called.
    linears = {n: m for n, m in model.named_modules() if type(m) in (nn.Linear, GemmLinear)}
    chosen = matching("include", include, linears, "linear layer of the model")
    if exclude is not None:
        left_out = matching("exclude", exclude, chosen, "layer that is included")
        chosen = {name: layer for name, layer in chosen.items() if name not in left_out}
        if not chosen:
            raise UserError(f"exclude={exclude!r} leaves no layer to quantize: narrow it")
    if taken := [name for name, layer in chosen.items() if isinstance(layer, GemmLinear)]:
        raise UserError(f"layer {taken[0]!r} is already quantized: prepare each layer once")
    return chosen


def matching(key: str, text: str, layers: dict[str, nn.Module], what: str) -> dict[str, nn.Module]:
    """Return the layers that a pattern matches. Raise UserError if any entry of it matches none."""
    try:
        pattern = re.compile(text)
    except re.error as error:
        raise UserError(f"{key}={text!r} is not a regular expression: {error}") from None
    missed = [entry for entry in listed_in(text) if not any(re.search(entry, n) for n in layers)]
    if not missed:
        return {name: layer for name, layer in layers.items() if pattern.search(name)}
    names = ", ".join(list(layers)[:3] + list(layers)[3:][-3:])
    hint = f"the {len(layers)} linears have names such as {names}" if layers else "it has none"
    raise UserError(f"{key}={missed[0]!r} matches no {what}: {hint}")
