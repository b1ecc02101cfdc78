"""The useful arithmetic of a run's passes. What is only computed again does not count."""

from dataclasses import replace
from functools import cache

from videodit.config.specs import Config
from videodit.core.batch import Batch
from videodit.core.shapes import ClipShape
from videodit.lora import LoRA
from videodit.models.family import Family


def role_flops(config: Config, shape: ClipShape, frames: int, forwards: int, backwards: int) -> int:
    """For one clip of this many latent frames. `config` is the role's.

    A backward pass costs two forwards, less the gradients of the weights that an adapter freezes.
    """
    forward, attention = _of_one_pass(config.model, shape, frames)
    backward = forward + attention if isinstance(config.adapter, LoRA) else 2 * forward
    return forwards * forward + backwards * backward


def latent_frames(batch: Batch) -> int:
    """A task's source or reference frames make a clip that much longer."""
    parts = (batch.latents["video"], batch.conditions.get("prefix"))
    return sum(part.shape[2] for part in parts if part is not None)


@cache
def _of_one_pass(family: Family, shape: ClipShape, frames: int) -> tuple[int, int]:
    shape = replace(shape, frames=(frames - 1) * family.geometry().latents.frames_per_latent + 1)
    return family.forward_flops(shape), family.attention_flops(shape)
