"""`torch.compile` for one block at a time, so that all blocks share a few graphs."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache, partial
from typing import Any

import torch

from videodit.core.storage import cache_dir

BACKEND = "inductor"
_MOST_GRAPHS = 1024
"""Each bucket has a few, so torch's own limit of 8 is too low."""
_eager = False


def compiled(function: Callable[..., Any]) -> Callable[..., Any]:
    """Compile a function with a graph for each shape. A graph break is an error."""
    _configure()
    return torch.compile(function, backend=BACKEND, fullgraph=True, dynamic=False)


def saving_kinds(kinds: frozenset[str]) -> Callable[[], Any]:
    """Return a `context_fn` that saves these kinds of result inside a compiled function."""
    from torch.utils.checkpoint import CheckpointPolicy, create_selective_checkpoint_contexts

    from videodit.models.blocks.activation_checkpointing import kind_of

    def policy(context: Any, operator: Any, *args: Any, **kwargs: Any) -> CheckpointPolicy:
        keeps = hasattr(operator, "overloadpacket") and kind_of(operator) in kinds
        return CheckpointPolicy.MUST_SAVE if keeps else CheckpointPolicy.PREFER_RECOMPUTE

    return partial(create_selective_checkpoint_contexts, policy)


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


def is_eager() -> bool:
    return _eager


@cache
def _configure() -> None:
    from torch._inductor.runtime.cache_dir_utils import default_cache_dir

    # Its own default is in /tmp, which a Slurm job does not find again.
    if os.environ.get("TORCHINDUCTOR_CACHE_DIR", default_cache_dir()) == default_cache_dir():
        os.environ["TORCHINDUCTOR_CACHE_DIR"] = str(cache_dir("compiled"))
    config = torch._dynamo.config
    config.recompile_limit = max(config.recompile_limit, _MOST_GRAPHS)
    config.accumulated_recompile_limit = max(config.accumulated_recompile_limit, _MOST_GRAPHS)
