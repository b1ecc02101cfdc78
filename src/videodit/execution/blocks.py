"""Wrapping a block's `forward`. Its hooks, which gather weights and split tokens, stay outside."""

import re
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint, noop_context_fn

from videodit.core.errors import UserError
from videodit.execution import compilation
from videodit.execution.offload import Visitors
from videodit.execution.tape import INPUT, Keeping, Tapes, saving_on_host

Forward = Callable[..., Any]


@dataclass(frozen=True)
class Execution:
    keeping: Keeping | None = None
    """If blocks run again in the backward pass: what they keep from the first."""
    compile: bool = False
    offload: Literal["none", "blocks", "idle_expert"] = "none"

    def check(self, blocks: Sequence[nn.Module]) -> None:
        names = {
            name: None
            for block in blocks
            for name, module in block.named_modules()
            if isinstance(module, nn.Linear) or hasattr(module, "processor")
        }
        for pattern in self.keeping.patterns if self.keeping else ():
            if not any(re.search(pattern, name) for name in names):
                raise UserError(
                    f"{pattern} is no activation to keep or offload: use input, attention, matmul, "
                    f"or a regular expression over {', '.join(names)}"
                )

    def apply(self, block: nn.Module, device: torch.device) -> None:
        plain = block.forward
        forward = self._recomputed(block, self._visited(block, plain, device))
        if self.compile:
            forward = partial(_unless_eager, forward, self._compiled(block, plain, device))
        if forward is not plain:
            block.forward = forward  # type: ignore[method-assign]

    def _compiled(self, block: nn.Module, plain: Forward, device: torch.device) -> Forward:
        if self.keeping and self.keeping.has_products:  # only the compiler can split its graph
            contexts = compilation.keeping_kinds(frozenset(self.keeping.on_device))
            return partial(compilation.compiled(_checkpointed), plain, contexts)
        return self._recomputed(block, self._visited(block, compilation.compiled(plain), device))

    def _visited(self, block: nn.Module, forward: Forward, device: torch.device) -> Forward:
        if self.offload != "blocks":
            return forward
        return Visitors(block, device).visiting()(forward)

    def _recomputed(self, block: nn.Module, forward: Forward) -> Forward:
        if (keeping := self.keeping) is None:
            return forward
        contexts = Tapes(block, keeping) if keeping.has_products else noop_context_fn

        def recomputed(*args: Any, **kwargs: Any) -> Any:
            # The tokens come first. The text and the tables are the same for every block.
            tokens = [x for x in args[:1] if isinstance(x, Tensor)]
            with saving_on_host(tokens) if INPUT in keeping.on_host else nullcontext():
                return _checkpointed(forward, contexts, *args, **kwargs)

        return recomputed


AS_THEY_ARE = Execution()


def _checkpointed(forward: Forward, contexts: Callable[[], Any], *args: Any, **kwargs: Any) -> Any:
    if not torch.is_grad_enabled():
        return forward(*args, **kwargs)
    return checkpoint(forward, *args, use_reentrant=False, context_fn=contexts, **kwargs)


def _unless_eager(eager: Forward, compiled: Forward, *args: Any, **kwargs: Any) -> Any:
    return (eager if compilation.is_eager() else compiled)(*args, **kwargs)
