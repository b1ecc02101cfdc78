"""Train video diffusion transformers in bf16 or with NVFP4 quantization-aware training."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from videodit.core.errors import UserError
from videodit.core.version import __version__

if TYPE_CHECKING:
    from videodit import quant
    from videodit.config.compose import compose
    from videodit.serving.model import load
    from videodit.training.ranks import train
    from videodit.training.sweep import sweep

__all__ = ["UserError", "__version__", "compose", "load", "quant", "sweep", "train"]

# Imported on first use, so that `videodit --help` does not wait for torch.
_HOMES = {
    "compose": "videodit.config.compose",
    "load": "videodit.serving.model",
    "sweep": "videodit.training.sweep",
    "train": "videodit.training.ranks",
}


def __getattr__(name: str) -> Any:
    if name == "quant":
        return import_module("videodit.quant")
    if name in _HOMES:
        return getattr(import_module(_HOMES[name]), name)
    raise AttributeError(f"module 'videodit' has no attribute {name!r}")
