"""The base class of a choice of `logger`, and the choices that need no service."""

import inspect
from abc import abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from pkgutil import resolve_name
from typing import TYPE_CHECKING, Any

from pydantic import ConfigDict
from torch import Tensor

from videodit.core.errors import UserError, first_line
from videodit.core.spec import Component

if TYPE_CHECKING:  # reading a config, as `videodit plan` does, should not wait for Lightning
    from lightning.pytorch.loggers import Logger as LightningLogger


@dataclass(frozen=True)
class Video:
    """A validation video to log. pixels: [T, H, W, 3], uint8 RGB; mp4: already written."""

    name: str
    caption: str
    pixels: Tensor
    fps: float
    mp4: Path


class Logger(Component):
    """The settings of a logger, from which each launch opens one on rank 0."""

    @abstractmethod
    def open(
        self, run_dir: Path, config: Mapping[str, Any], resumed_at: int, run_id: str | None
    ) -> "LightningLogger | None":
        """Return the logger, before weights load. Steps after `resumed_at` may be logged again.

        `run_id` is the service's name for the run, as the checkpoint of that step has it.
        """


class Local(Logger):
    """`logger=local`: only `metrics.jsonl` and the videos, which every run writes."""

    def open(
        self, run_dir: Path, config: Mapping[str, Any], resumed_at: int, run_id: str | None
    ) -> None:
        return None


class AnyLightningLogger(Logger):
    """A `_target_` that names one of Lightning's loggers. The other keys are its arguments."""

    model_config = ConfigDict(extra="allow")

    def open(
        self, run_dir: Path, config: Mapping[str, Any], resumed_at: int, run_id: str | None
    ) -> "LightningLogger":
        kind, arguments = resolve_name(self.target), dict(self.model_extra or {})
        if "save_dir" in inspect.signature(kind).parameters:
            arguments.setdefault("save_dir", str(run_dir))
        if run_id and kind.__name__ == "WandbLogger" and "version" not in arguments:
            arguments.setdefault("id", run_id)
        try:
            return kind(**arguments)
        except (ImportError, TypeError) as error:
            raise UserError(f"logger: {self.target} did not start: {first_line(error)}") from None
