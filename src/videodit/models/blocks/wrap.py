"""Wrapping a block's `forward` in activation checkpointing, CPU offload and `torch.compile`.

The block's hooks, which gather weights and split tokens, stay outside the wrapper.
"""

import os
import re
import shutil
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import (
    CheckpointPolicy,
    checkpoint,
    create_selective_checkpoint_contexts,
    noop_context_fn,
)

from videodit.core.errors import UserError
from videodit.files.cache import cache_dir
from videodit.models.blocks.activation_checkpointing import (
    ATTENTION,
    INPUT,
    MATMUL,
    SavedActivations,
    SelectiveCheckpoint,
    kind_of,
    saving_on_host,
)
from videodit.models.blocks.offload import CPUOffload, Offload

BACKEND = "inductor"
_MOST_GRAPHS = 1024
"""Each bucket has a few, so torch's own limit of 8 is too low."""
_eager = False

Forward = Callable[..., Any]

LEVELS = {
    "full": SavedActivations(),
    "attention": SavedActivations((ATTENTION,)),
    "attention and matmul": SavedActivations((ATTENTION, MATMUL)),
    "none": None,
}
"""The modes that `auto` chooses from. Each is faster than the one before, and keeps more."""


@dataclass(frozen=True)
class BlockWrapper:
    """How each transformer block runs, from the `trainer` section."""

    saved: SavedActivations | None = None
    """What a checkpointed block saves from its forward pass. None turns checkpointing off."""
    compile: bool = False
    offload: Offload = "none"
    level: float | None = None
    """The index in `LEVELS` that `auto` chose, overriding `saved`. A fraction mixes two levels."""
    sparse_kernel: str = "auto"
    compiler_options: Mapping[str, Any] | None = None

    @property
    def highest_level(self) -> int:
        """The fastest level that suits the other settings. Offloaded weights need recomputation."""
        if self.offload != "blocks":
            return len(LEVELS) - 1
        return 0 if self.compile else len(LEVELS) - 2

    def at_level(self, level: float | None) -> "BlockWrapper":
        return replace(self, level=level)

    def check(self, blocks: Sequence[nn.Module]) -> None:
        """Raise UserError if a pattern of activations to save matches nothing in the blocks."""
        if self.saved is None:
            return
        names = {
            name: None
            for block in blocks
            for name, module in block.named_modules()
            if isinstance(module, nn.Linear) or hasattr(module, "processor")
        }
        for pattern in self.saved.patterns:
            if not any(re.search(pattern, name) for name in names):
                raise UserError(
                    f"{pattern} is not an activation to keep or offload: use input, attention, "
                    f"matmul, or a regular expression over {', '.join(names)}"
                )

    def apply_to_all(self, blocks: Sequence[nn.Module], device: torch.device) -> None:
        """Wrap a model's blocks. The last keep the most, as the backward pass frees those first."""
        for number, block in enumerate(blocks):
            saved = self.saved
            if self.level is not None:
                saved = list(LEVELS.values())[int(self.level + number / len(blocks) + 1e-9)]
            replace(self, saved=saved).apply(block, device)

    def apply(self, block: nn.Module, device: torch.device) -> None:
        """Replace the block's `forward` with the wrapped one, in the place of any earlier one."""
        plain = vars(block).get("unwrapped_forward", block.forward)
        forward = self._recomputed(block, self._offloaded(block, plain, device))
        if self.compile:
            fast: Forward
            if self.saved and self.saved.has_products:  # only the compiler can split its graph
                policy = partial(_policy, frozenset(self.saved.on_device))
                contexts = partial(create_selective_checkpoint_contexts, policy)
                fast = partial(compiled(_checkpointed, self.compiler_options), plain, contexts)
            else:
                fast = compiled(plain, self.compiler_options)
                fast = self._recomputed(block, self._offloaded(block, fast, device))
            forward = partial(_unless_eager, forward, fast)
        if forward is not plain or "unwrapped_forward" in vars(block):
            vars(block).update(forward=forward, unwrapped_forward=plain)

    def _offloaded(self, block: nn.Module, forward: Forward, device: torch.device) -> Forward:
        if self.offload not in ("blocks", "disk"):
            return forward
        return CPUOffload(block, device).on_device()(forward)

    def _recomputed(self, block: nn.Module, forward: Forward) -> Forward:
        if (saved := self.saved) is None:
            return forward
        contexts = SelectiveCheckpoint(block, saved) if saved.has_products else noop_context_fn

        def recomputed(*args: Any, **kwargs: Any) -> Any:
            # The tokens come first. The text and the tables are the same for every block.
            tokens = [x for x in args[:1] if isinstance(x, Tensor)]
            with saving_on_host(tokens) if INPUT in saved.on_host else nullcontext():
                return _checkpointed(forward, contexts, *args, **kwargs)

        return recomputed


NO_WRAPPER = BlockWrapper()


def describe_level(level: float) -> str:
    """Name a level of `auto`. A fraction is the share of the blocks that are at the next one."""
    names, (whole, share) = list(LEVELS), divmod(level, 1)
    more = f", and in {share:.0%} of the blocks {names[int(whole) + 1]}" if share else ""
    return names[int(whole)] + more


def compiled(
    function: Callable[..., Any], options: Mapping[str, Any] | None = None
) -> Callable[..., Any]:
    """Compile a function with a graph for each shape. A graph break is an error."""
    _configure()
    own = dict(options) if options and BACKEND == "inductor" else None
    return torch.compile(function, backend=BACKEND, fullgraph=True, dynamic=False, options=own)


def can_compile_for_gpu() -> bool:
    """Return whether there is a GPU, Triton for it, and the C compiler that Triton calls."""
    from torch.utils._triton import has_triton

    compilers = (os.environ.get("CC", "gcc"), "clang")
    return torch.cuda.is_available() and has_triton() and any(map(shutil.which, compilers))


@contextmanager
def eagerly(enabled: bool = True) -> Iterator[None]:
    """Run compiled blocks eagerly, for passes in which layers record statistics.

    Keep it open over their backward passes too.
    """
    global _eager
    before, _eager = _eager, _eager or enabled
    try:
        yield
    finally:
        _eager = before


@cache
def _configure() -> None:
    from torch._inductor.runtime.cache_dir_utils import default_cache_dir

    # Its own default is in /tmp, which a Slurm job does not find again.
    if os.environ.get("TORCHINDUCTOR_CACHE_DIR", default_cache_dir()) == default_cache_dir():
        os.environ["TORCHINDUCTOR_CACHE_DIR"] = str(cache_dir("compiled"))
    config = torch._dynamo.config
    config.recompile_limit = max(config.recompile_limit, _MOST_GRAPHS)
    config.accumulated_recompile_limit = max(config.accumulated_recompile_limit, _MOST_GRAPHS)


def _checkpointed(forward: Forward, contexts: Callable[[], Any], *args: Any, **kwargs: Any) -> Any:
    if not torch.is_grad_enabled():
        return forward(*args, **kwargs)
    return checkpoint(forward, *args, use_reentrant=False, context_fn=contexts, **kwargs)


def _policy(kinds: frozenset[str], context: Any, operator: Any, *_: Any, **__: Any) -> Any:
    """Save these kinds of result inside a compiled function, and recompute the rest."""
    keeps = hasattr(operator, "overloadpacket") and kind_of(operator) in kinds
    keeps |= ATTENTION in kinds and getattr(operator, "__name__", "") == "flex_attention"
    return CheckpointPolicy.MUST_SAVE if keeps else CheckpointPolicy.PREFER_RECOMPUTE


def _unless_eager(eager: Forward, compiled: Forward, *args: Any, **kwargs: Any) -> Any:
    return (eager if _eager else compiled)(*args, **kwargs)
