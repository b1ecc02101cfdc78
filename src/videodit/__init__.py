"""Train video diffusion transformers in bf16 or with NVFP4 quantization-aware training."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from videodit.core.errors import RunError, UserError
from videodit.core.version import __version__

if TYPE_CHECKING:
    from videodit import quant
    from videodit.config.compose import compose
    from videodit.config.specs import Config
    from videodit.evaluation.generation import Video
    from videodit.methods.method import Method
    from videodit.models.family import Family
    from videodit.serving.display import history, show
    from videodit.serving.model import Model, load
    from videodit.tasks.task import Task
    from videodit.training.callbacks.base import RunCallback
    from videodit.training.ranks import train
    from videodit.training.run import TrainResult
    from videodit.training.sweep import JobResult, sweep

__all__ = [
    "Config", "Family", "JobResult", "Method", "Model", "RunCallback", "RunError", "Task",
    "TrainResult", "UserError", "Video", "__version__", "compose", "history", "load", "quant",
    "show", "sweep", "train",
]  # fmt: skip

# Imported on first use, so that `videodit --help` does not wait for torch.
_HOMES = {
    "Config": "config.specs",
    "Family": "models.family",
    "JobResult": "training.sweep",
    "Method": "methods.method",
    "Model": "serving.model",
    "RunCallback": "training.callbacks.base",
    "Task": "tasks.task",
    "TrainResult": "training.run",
    "Video": "evaluation.generation",
    "compose": "config.compose",
    "history": "serving.display",
    "load": "serving.model",
    "show": "serving.display",
    "sweep": "training.sweep",
    "train": "training.ranks",
}


def __getattr__(name: str) -> Any:
    if name == "quant":
        return import_module("videodit.quant")
    if name in _HOMES:
        return getattr(import_module(f"videodit.{_HOMES[name]}"), name)
    raise AttributeError(f"module 'videodit' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
