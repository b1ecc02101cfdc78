"""`metrics.jsonl` as a Lightning logger, and the way from videodit's own metrics to all loggers."""

import json
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import Any, BinaryIO

from lightning.fabric.utilities.apply_func import convert_tensors_to_scalars
from lightning.pytorch.loggers import Logger

from videodit.core.console import warn
from videodit.core.paths import redact_urls
from videodit.core.storage import naming, write_text
from videodit.core.waiting import PATIENCE_SECONDS, UPLOAD_SECONDS, Abandoned, waiting_for
from videodit.runs.metrics import parse_rows
from videodit.tracking import services
from videodit.tracking.logger import Video

_CALLED_BY_LIGHTNING = ("log_metrics", "log_hyperparams", "save", "finalize")


class Journal(Logger):
    """The run's record of its metrics. Any rank may log, but only rank 0 has a file and loggers.

    Attributes:
        latest: The last value of each key.
        loggers: The user's loggers, which get what `log` and `log_video` are given.
    """

    name, version = "journal", ""

    def __init__(self, loggers: Sequence[Logger] = ()) -> None:
        super().__init__()
        self.latest: dict[str, Any] = {}
        self.loggers = list(loggers)
        self.location: str | None = None
        self.run_id: str | None = None
        self._steps: dict[str, int] = {}
        self._file: BinaryIO | None = None
        self._opened: Logger | None = None
        self._has_warned = self._has_hung = False
        self._folder: str | None = None

    @property
    def save_dir(self) -> str | None:
        return self._folder

    @contextmanager
    def writing(self, path: Path, resumed_at: int) -> Iterator[None]:
        """Open the file, and drop its rows after `resumed_at` so that no step is logged twice."""
        self._folder = str(path.parent)
        kept = []
        for line in path.read_bytes().splitlines() if resumed_at and path.exists() else ():
            for row in parse_rows(line):
                if row["step"] <= resumed_at:
                    self._remember(row)
                    kept.append(redact_urls(line.decode()) + "\n")
        write_text(path, "".join(kept))
        with path.open("ab", buffering=0) as self._file:
            try:
                yield
            finally:
                self._file = None

    @contextmanager
    def sending_to(
        self, opened: Logger | None, given: Sequence[Logger], config: dict[str, Any]
    ) -> Iterator[None]:
        """Log to the config's logger and to those given as objects. None can fail the run."""
        self._opened = opened
        self.loggers = [*given, *([self._opened] if self._opened else [])]
        with ExitStack() as stack:
            for logger in self.loggers:
                # On the object itself: Lightning calls it too, and callbacks look at its class.
                for name in _CALLED_BY_LIGHTNING:
                    setattr(logger, name, partial(self._tolerate, getattr(logger, name)))
                    stack.callback(delattr, logger, name)
                self._tolerate(services.keep_private, logger)
                logger.log_hyperparams(config)
                self.location = self._tolerate(services.location, logger) or self.location
            if self._opened:
                self.run_id = services.run_id(self._opened)
            try:
                yield
            finally:
                for logger in [*self.loggers, self]:  # none is left if Lightning got that far
                    logger.finalize("failed")

    def log(self, step: int, metrics: Mapping[str, Any]) -> None:
        """Write a row, and give its numbers to every logger."""
        metrics = convert_tensors_to_scalars(metrics)
        self._write(step, metrics)
        for logger in self.loggers:
            logger.log_metrics(_numbers(metrics), step)
            logger.save()

    def log_video(self, step: int, video: Video) -> None:
        for logger in self.loggers:
            self._tolerate(services.log_video, logger, step, video)

    def numbers_at(self, step: int) -> dict[str, float]:
        """Return what was logged at `step`, which must be the newest one."""
        return _numbers(
            {k: v for k, v in self.latest.items() if k != "step" and self._steps[k] == step}
        )

    def flush_to_disk(self) -> None:
        if self._file is not None:
            os.fsync(self._file.fileno())

    def log_metrics(self, metrics: Mapping[str, Any], step: int | None = None) -> None:
        """Write a row alone. Stock callbacks call this on each of `trainer.loggers` in turn."""
        step = self.latest.get("step", 0) if step is None else step
        numbers = _numbers(convert_tensors_to_scalars(metrics))
        if new := {key: value for key, value in numbers.items() if self._steps.get(key) != step}:
            self._write(step, new)

    def log_hyperparams(self, params: Any, *args: Any, **kwargs: Any) -> None:
        """Do nothing: the run folder has `config.yaml`."""

    def finalize(self, status: str) -> None:
        """Let go of the other loggers, which Lightning has finalized before this one."""
        if self._opened:
            self._tolerate(services.finish, self._opened, status == "success")
        self.loggers, self._opened = [], None

    def _write(self, step: int, metrics: Mapping[str, Any]) -> None:
        self._remember(row := {"step": step, **metrics})
        if self._file is not None:
            line = json.dumps(redact_urls(row)).encode() + b"\n"
            with naming(Path(self._file.name)):
                while line:  # a disk that fills up takes a part, and fails at the rest
                    line = line[self._file.write(line) :]

    def _remember(self, row: dict[str, Any]) -> None:
        self.latest |= row
        self._steps |= dict.fromkeys(row, row["step"])

    def _tolerate(self, call: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Call a logger, which can neither fail the run nor hold up its stop."""
        is_last = call is services.finish or getattr(call, "__name__", "") == "finalize"
        if self._has_hung:
            return None
        try:
            with waiting_for("the logger", UPLOAD_SECONDS if is_last else PATIENCE_SECONDS):
                return call(*args, **kwargs)
        except Exception as error:
            self._has_hung = isinstance(error, Abandoned)
            if not self._has_warned:
                warn(f"the logger failed ({error}); training and metrics.jsonl go on")
            self._has_warned = True
            return None


def _numbers(metrics: Mapping[str, Any]) -> dict[str, float]:
    return {key: value for key, value in metrics.items() if isinstance(value, int | float)}
