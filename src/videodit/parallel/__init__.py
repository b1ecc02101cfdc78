"""Strategies: how a step is spread over devices."""

from videodit.parallel.ddp import DataParallel, SingleDevice
from videodit.parallel.deepspeed import DeepSpeed
from videodit.parallel.fsdp import FullySharded, HybridSharded
from videodit.parallel.strategy import Strategy

__all__ = ["DataParallel", "DeepSpeed", "FullySharded", "HybridSharded", "SingleDevice", "Strategy"]
