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

from videodit.core.batch import Sound
from videodit.core.errors import UserError, first_line
from videodit.core.paths import exists, with_texts
from videodit.core.spec import Component

if TYPE_CHECKING:  # reading a config, as `videodit plan` does, should not wait for Lightning
    from lightning.pytorch.loggers import Logger as LightningLogger

_PRIVATE = ("run", "logger", "callbacks")  # the last two may hold an account, or its key
_PRIVATE_DATA = ("train", "val", "default_caption")


@dataclass(frozen=True)
class Video:
    """A validation video to log. pixels: [T, H, W, 3], uint8 RGB."""

    name: str
    caption: str | None
    pixels: Tensor
    fps: float
    sound: Sound | None


def hyperparameters(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Return a config's settings as loggers get them: with no path, URL, account or caption."""

    def hidden(text: str) -> str:
        is_location = text.startswith(("/", "~")) or "://" in text or ("/" in text and exists(text))
        return "(hidden)" if is_location else text

    public = {key: value for key, value in settings.items() if key not in _PRIVATE}
    public["data"] = {k: v for k, v in settings["data"].items() if k not in _PRIVATE_DATA}
    return with_texts(public, hidden)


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
