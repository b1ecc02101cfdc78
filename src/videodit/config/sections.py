"""The config's small sections."""

from pathlib import Path
from typing import Literal, Self

from pydantic import NonNegativeInt, PositiveFloat, field_validator, model_validator

from videodit.config.optim import Beta
from videodit.core.paths import location
from videodit.core.spec import Spec


def is_a_cost(metric: str) -> bool:
    """Return whether a metric's name says that lower is better: a loss or a Fréchet distance."""
    return any(word in metric for word in ("loss", "/fid", "/fd_"))


class RunSpec(Spec):
    dir: Path | str | None
    """The run folder, which is a string if it is in an object store."""

    @field_validator("dir", mode="before")
    @classmethod
    def _absolute(cls, path: object) -> Path | str | None:
        if path == "":
            raise ValueError("is empty: give a folder, or null for the default one")
        if path is None:
            return None
        return location(str(path)) if "://" in str(path) else Path(location(str(path)))


class CheckpointSpec(Spec):
    every: NonNegativeInt
    keep: NonNegativeInt
    best: str | None
    best_is: Literal["auto", "max", "min"]
    optimizer: bool
    asynchronous: bool

    @property
    def best_is_least(self) -> bool:
        return self.best_is == "min" or (self.best_is == "auto" and is_a_cost(str(self.best)))

    def resolved(self, loss_is_held_out: bool) -> Self:
        """Return these settings with a metric, or None, in place of `best: auto`."""
        if self.best != "auto":
            return self
        return self.model_copy(update={"best": "val/loss" if loss_is_held_out else None})

    @model_validator(mode="after")
    def _direction_has_a_metric(self) -> Self:
        if self.best == "auto" and self.best_is != "auto":
            raise ValueError("checkpoint.best_is needs a metric: add checkpoint.best=METRIC")
        return self


class EmaSpec(Spec):
    decay: Beta


class SlurmSpec(Spec):
    requeue: bool


class LogSpec(Spec):
    every: NonNegativeInt
    sample_keys: bool
    footage: bool
    quantization_every: NonNegativeInt
    peak_tflops: PositiveFloat | None


class ProfileSpec(Spec):
    skip: NonNegativeInt = 5
    steps: NonNegativeInt
