"""The first release's names for `Strategy` and `DistributedStrategy`, which users' code imports."""

from videodit.parallel.strategy import DistributedStrategy as DistributedPlan
from videodit.parallel.strategy import Strategy as Plan

__all__ = ["DistributedPlan", "Plan"]
