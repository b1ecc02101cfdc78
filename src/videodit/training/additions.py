"""The callbacks and loggers that a user adds to a run, and the refusal of any that cannot work."""

import json
import pickle
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self, TypeVar

from lightning.pytorch import Callback
from lightning.pytorch import callbacks as stock
from lightning.pytorch.loggers import Logger

from videodit.config.specs import Config
from videodit.config.targets import instantiate
from videodit.core.errors import UserError, first_line
from videodit.training.callbacks import DiffusersExport, Progress

T = TypeVar("T")

_REPLACED: dict[type[Callback], str] = {
    stock.Checkpoint: "use checkpoint.every, checkpoint.keep and checkpoint.best",
    stock.BatchSizeFinder: "use `videodit plan`, and data.batch_size",
    stock.LearningRateFinder: "sweep optim.lr with -m",
    stock.GradientAccumulationScheduler: "use data.global_batch_size",
    stock.StochasticWeightAveraging: "use ema.decay",
    stock.WeightAveraging: "use ema.decay",
    stock.BaseFinetuning: "use optim.freeze, or adapter=lora",
    stock.ModelPruning: "prune the export, since checkpoints do not hold its masks",
    stock.BasePredictionWriter: "use `videodit sample`",
}
"""Lightning's callbacks that need its own checkpoints, epochs or optimization, and what to use."""


@dataclass(frozen=True)
class UserHooks:
    """The Lightning objects that `videodit.train` was given."""

    callbacks: Sequence[Callback] = ()
    loggers: Sequence[Logger] = ()

    @classmethod
    def of(cls, callbacks: object, logger: object) -> Self:
        return cls(_listed("callbacks", callbacks, Callback), _listed("logger", logger, Logger))  # type: ignore[type-abstract]

    def dumps(self) -> bytes:
        """Copy them for the ranks that this process starts, which then share no tensor."""
        try:
            return pickle.dumps(self)
        except (pickle.PicklingError, AttributeError, TypeError) as error:
            raise UserError(
                f"a callback or logger cannot be copied to the ranks ({first_line(error)}): define "
                "its class at the top of a module, and open files in its `setup` hook"
            ) from None

    @classmethod
    def loads(cls, data: bytes) -> Self:
        """Rebuild what the process that started this rank has copied."""
        try:
            return pickle.loads(data)
        except (AttributeError, ImportError) as error:
            raise UserError(
                f"the ranks cannot import a callback's or logger's class ({first_line(error)}): "
                "define it at the top of a module, not in a notebook"
            ) from None


def user_callbacks(config: Config, given: Sequence[Callback]) -> tuple[list[Callback], list[str]]:
    """Return the config's callbacks and the given ones, and names for any that may stop a run."""
    named = [
        (json.dumps(section, sort_keys=True), instantiate(f"callbacks.{key}", section, Callback))
        for key, section in config.callbacks.items()
        if section is not None
    ]
    named += [(callback.state_key, callback) for callback in given]
    callbacks = [callback for _, callback in named]
    for callback in callbacks:
        if fix := _what_to_use_instead(callback, config):
            raise UserError(f"the callback {type(callback).__name__} cannot work here: {fix}")
    _check_together(callbacks)
    if any(isinstance(callback, stock.ProgressBar) for callback in callbacks):
        callbacks = [callback for callback in callbacks if type(callback) is not Progress]
    return callbacks, [
        name for name, each in named if type(each) not in (DiffusersExport, Progress)
    ]


def _what_to_use_instead(callback: Callback, config: Config) -> str | None:
    if isinstance(callback, stock.EarlyStopping):
        if callback._check_on_train_epoch_end:
            return "a run is one epoch, so remove check_on_train_epoch_end"
        if not config.validation.every:
            return "it decides after each validation, so set validation.every"
    if isinstance(callback, stock.Timer) and callback._interval == "epoch":
        return "a run is one epoch, so use interval=step"
    is_monitor = isinstance(callback, stock.LearningRateMonitor | stock.DeviceStatsMonitor)
    if is_monitor and not config.log.every:
        return "it logs with the other metrics, so set log.every"
    return next((fix for kind, fix in _REPLACED.items() if isinstance(callback, kind)), None)


def _check_together(callbacks: Sequence[Callback]) -> None:
    if sum(isinstance(callback, stock.ProgressBar) for callback in callbacks) > 1:
        raise UserError("there are two of Lightning's progress bars: keep one")
    keys = [c.state_key for c in callbacks if type(c).state_dict is not Callback.state_dict]
    if shared := next((key for key in keys if keys.count(key) > 1), None):
        raise UserError(f"two callbacks would save their state as {shared}: give each a state_key")


def _listed(argument: str, given: Any, kind: type[T]) -> list[T]:
    items = list(given) if isinstance(given, list | tuple) else [given] if given else []
    for item in items:
        if not isinstance(item, kind):
            raise UserError(
                f"train({argument}=...) takes objects of {kind.__name__} from lightning.pytorch, "
                f"and got {item!r}"
            )
    return items
