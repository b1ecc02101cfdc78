"""The learning rate as a function of the step, so that it has no state to save."""


def rate_factor(step: int, max_steps: int, warmup_steps: int, decay_fraction: float) -> float:
    """A linear rise, a plateau at 1, then a linear fall. Steps count from 1, and none gets 0."""
    rise = step / warmup_steps if warmup_steps else 1.0
    fall = (max_steps - step + 1) / (decay_fraction * max_steps) if decay_fraction else 1.0
    return min(1.0, rise, fall)
