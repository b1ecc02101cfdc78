"""The learning rate as a function of the step, so that it has no state to save."""

import math

from torch import Tensor
from torch.optim import Optimizer


def lr_factor(
    step: int,
    max_steps: int,
    warmup_steps: int,
    decay_fraction: float = 0.0,
    schedule: str = "plateau",
    floor: float = 0.0,
) -> float:
    """Return the multiple of the peak lr at a step: a linear warm-up to 1, then the schedule.

    Steps count from 1, and none gets 0.
    """
    rise = step / warmup_steps if warmup_steps else 1.0
    spans = {"plateau": decay_fraction * max_steps, "constant": 0}
    span = spans.get(schedule, max_steps - warmup_steps)
    left = min(1.0, (max_steps - step + 1) / span) if span > 0 else 1.0
    if schedule == "cosine":
        left = (1 - math.cos(math.pi * left)) / 2
    return min(rise, floor + (1 - floor) * left)


def set_lr(optimizer: Optimizer, lr: float) -> None:
    for group in optimizer.param_groups:
        group["lr"] = group["lr"].fill_(lr) if isinstance(group["lr"], Tensor) else lr
