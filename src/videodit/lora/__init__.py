"""Low-rank adapters: training them under any precision, and reading other trainers'."""

from videodit.lora.adapter import Adapter, LoRA, NoAdapter

__all__ = ["Adapter", "LoRA", "NoAdapter"]
