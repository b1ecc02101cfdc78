"""The 8-bit AdamW, the learning rate's schedule and the EMA of the weights."""

from videodit.optim.adamw8bit import AdamW8bit

__all__ = ["AdamW8bit"]
