"""The learning rate as a function of the step, so that it has no state to save."""

import math
from typing import Literal

Schedule = Literal["plateau", "constant", "linear", "cosine"]


def rate_factor(
    step: int,
    max_steps: int,
    warmup_steps: int,
    decay_fraction: float = 0.0,
    schedule: Schedule = "plateau",
    floor: float = 0.0,
) -> float:
    """A linear rise to 1, then the schedule. Steps count from 1, and none gets 0."""
    rise = step / warmup_steps if warmup_steps else 1.0
    spans = {"plateau": decay_fraction * max_steps, "constant": 0}
    span = spans.get(schedule, max_steps - warmup_steps)
    left = min(1.0, (max_steps - step + 1) / span) if span > 0 else 1.0
    if schedule == "cosine":
        left = (1 - math.cos(math.pi * left)) / 2
    return min(rise, floor + (1 - floor) * left)
