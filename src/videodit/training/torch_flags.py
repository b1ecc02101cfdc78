"""torch's process-wide switches, set for the length of a run."""

import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch
from torch import nn

from videodit.cluster.world import World
from videodit.config.specs import Config
from videodit.core.device import Compute
from videodit.core.errors import UserError
from videodit.models import attention_backends


@contextmanager
def arithmetic(config: Config, compute: Compute, world: World, model: nn.Module) -> Iterator[str]:
    """Set TF32, determinism and the attention backend, and yield that backend's name.

    Rank zero chooses the backend. `model` may be on the meta device.
    """
    trainer, geometry = config.trainer, config.model.geometry()
    if trainer.tf32 is not None and compute.device.type != "cuda":
        raise UserError("trainer.tf32 is for CUDA GPUs: remove it")
    with ExitStack() as stack:
        if trainer.tf32 is not None:
            for flags in (torch.backends.cuda.matmul, torch.backends.cudnn):
                _set(stack, flags, "allow_tf32", trainer.tf32)
        if trainer.deterministic:
            os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
            before = torch.are_deterministic_algorithms_enabled()
            stack.callback(torch.use_deterministic_algorithms, before)
            torch.use_deterministic_algorithms(True)
            _set(stack, torch.utils.deterministic, "fill_uninitialized_memory", False)
        head_dim = getattr(model, "config", {}).get("attention_head_dim", 128)
        tokens = geometry.tokens(config.data.shape)
        backend = world.on_rank_zero(
            lambda: attention_backends.choose(trainer.attention, compute, tokens, head_dim)
        )
        stack.enter_context(attention_backends.using(backend, compute.device))
        yield backend


def _set(stack: ExitStack, owner: object, name: str, value: bool) -> None:
    """Set an attribute until `stack` closes."""
    stack.callback(setattr, owner, name, getattr(owner, name))
    setattr(owner, name, value)
