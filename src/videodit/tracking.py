"""Where metrics and videos go, beside the run folder."""

import inspect
import os
import uuid
from abc import abstractmethod
from collections.abc import Mapping
from pathlib import Path
from pkgutil import resolve_name
from typing import TYPE_CHECKING, Any, Literal

from pydantic import ConfigDict

from videodit.core.console import warn
from videodit.core.errors import UserError, first_line, with_texts
from videodit.core.imports import require
from videodit.core.spec import Component
from videodit.files.atomic import write_text
from videodit.files.paths import exists

if TYPE_CHECKING:
    from lightning.pytorch.loggers import Logger as LightningLogger
    from lightning.pytorch.loggers import TensorBoardLogger, WandbLogger


_PRIVATE = ("run", "logger", "callbacks")  # the last two may hold an account, or its key
_PRIVATE_DATA = ("train", "val", "default_caption")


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


class TensorBoard(Logger):
    """`logger=tensorboard`: Lightning's TensorBoardLogger, writing to `RUN/tensorboard`."""

    def open(
        self, run_dir: Path, config: Mapping[str, Any], resumed_at: int, run_id: str | None
    ) -> "TensorBoardLogger":
        require("tensorboard", extra="tensorboard", needed_for="logger=tensorboard")
        from lightning.pytorch.loggers import TensorBoardLogger

        return TensorBoardLogger(
            run_dir,
            name="",
            version="tensorboard",
            default_hp_metric=False,
            # This hides the steps that a killed run logged after its last checkpoint.
            purge_step=resumed_at + 1 if resumed_at else 0,
        )


_UPLOAD_SECONDS = 30


_WANDB_PRIVATE = {
    "console": "off",
    "x_disable_meta": True,
    "disable_git": True,
    "disable_code": True,
}
"""The settings that stop W&B recording the command line, output, paths and the user's name."""


def keep_private(logger: "LightningLogger") -> None:
    """Keep a logger that has not started from collecting more than it is given."""
    from lightning.pytorch.loggers import WandbLogger

    if isinstance(logger, WandbLogger):
        import wandb

        # Lightning keeps the arguments of `wandb.init` here. What the user has set there wins.
        given = logger._wandb_init.get("settings") or {}
        if isinstance(given, wandb.Settings):
            given = {key: getattr(given, key) for key in given.model_fields_set}
        logger._wandb_init["settings"] = wandb.Settings(**_WANDB_PRIVATE | given)


class Wandb(Logger):
    """`logger=wandb`: Lightning's WandbLogger, which keeps its run id across launches."""

    project: str
    name: str | None
    entity: str | None
    mode: Literal["online", "offline", "disabled"] | None

    def open(
        self, run_dir: Path, config: Mapping[str, Any], resumed_at: int, run_id: str | None
    ) -> "WandbLogger | None":
        mode = self.mode or os.environ.get("WANDB_MODE", "online")
        if mode == "disabled":
            return None
        require("wandb", extra="wandb", needed_for="logger=wandb")
        import wandb
        from lightning.pytorch.loggers import WandbLogger

        id_file = run_dir / "wandb-id"
        if not id_file.exists():
            write_text(id_file, run_id or uuid.uuid4().hex[:12])
        # W&B would wait for its uploads without end, and a job must requeue within its grace time.
        patience = _UPLOAD_SECONDS if "SLURM_JOB_ID" in os.environ else 0

        def start(mode: str) -> WandbLogger:
            logger = WandbLogger(
                project=self.project,
                entity=self.entity,
                name=self.name or run_dir.name,
                id=id_file.read_text().strip(),
                resume="allow" if mode == "online" else None,
                mode=mode,
                save_dir=run_dir,
                settings=wandb.Settings(silent=True, finish_timeout=patience),
            )
            keep_private(logger)
            _ = logger.experiment  # which starts the run
            return logger

        try:
            return start(mode)
        except wandb.Error as error:
            if not (resumed_at and mode == "online"):
                raise UserError(
                    f"W&B did not start ({error}): run `wandb login`, or use logger.mode=offline"
                ) from None
            warn(f"W&B did not start ({error}), so this launch logs offline: `wandb sync` it later")
            return start("offline")
