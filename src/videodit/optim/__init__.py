"""Optimizers and their learning rates."""

from videodit.optim.adamw8bit import AdamW8bit

__all__ = ["AdamW8bit"]
