"""Which parameters train, and how the others are held."""

from videodit.tuning.tuning import Tuning

__all__ = ["Tuning"]
