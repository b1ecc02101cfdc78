"""Strategies: how a step is spread over devices."""

from videodit.parallel.plan import Plan
from videodit.parallel.single import SingleDevice

__all__ = ["Plan", "SingleDevice"]
