"""Train video diffusion transformers in bf16 or with NVFP4 quantization-aware training."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from videodit.core.errors import RunError, UserError
from videodit.core.version import __version__

if TYPE_CHECKING:
    from videodit.api import Model, compare, load
    from videodit.config.compose import compose
    from videodit.config.specs import Config
    from videodit.evaluation.report import Report
    from videodit.inference.generation import Video
    from videodit.methods.method import Method
    from videodit.models.family import Family
    from videodit.notebook import samples
    from videodit.ptq.quantize import QuantizeResult
    from videodit.runs.history import history, show
    from videodit.sweeps.runner import JobResult
    from videodit.sweeps.sweep import sweep
    from videodit.tasks.task import Task
    from videodit.training.datamodule import VideoDataModule
    from videodit.training.module import RunCallback
    from videodit.training.own_trainer import VideoModule
    from videodit.training.train import TrainResult, train

__all__ = [
    "Config", "Family", "JobResult", "Method", "Model", "QuantizeResult", "Report", "RunCallback",
    "RunError", "Task", "TrainResult", "UserError", "Video", "VideoDataModule", "VideoModule",
    "__version__", "compare", "compose", "extend", "history", "load", "quant", "samples", "show",
    "sweep", "train",
]  # fmt: skip

# Imported on first use, so that `videodit --help` does not wait for torch.
_HOMES = {
    "Config": "config.specs",
    "Family": "models.family",
    "JobResult": "sweeps.runner",
    "Method": "methods.method",
    "Model": "api",
    "QuantizeResult": "ptq.quantize",
    "Report": "evaluation.report",
    "RunCallback": "training.module",
    "Task": "tasks.task",
    "TrainResult": "training.train",
    "Video": "inference.generation",
    "VideoDataModule": "training.datamodule",
    "VideoModule": "training.own_trainer",
    "compare": "api",
    "compose": "config.compose",
    "history": "runs.history",
    "load": "api",
    "samples": "notebook",
    "show": "runs.history",
    "sweep": "sweeps.sweep",
    "train": "training.train",
}


def __getattr__(name: str) -> Any:
    if name in ("extend", "quant"):
        return import_module(f"videodit.{name}")
    if name in _HOMES:
        return getattr(import_module(f"videodit.{_HOMES[name]}"), name)
    raise AttributeError(f"module 'videodit' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
