"""`metrics.jsonl` as a Lightning logger, and the way from metrics and videos to all loggers."""

import json
import os
import shlex
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from signal import Signals
from tempfile import TemporaryDirectory
from typing import Any, BinaryIO, cast

from lightning.fabric.utilities.apply_func import convert_tensors_to_scalars
from lightning.pytorch.loggers import Logger, TensorBoardLogger, WandbLogger
from torch import Tensor

from videodit.core import signals
from videodit.core.batch import Sound
from videodit.core.console import warn
from videodit.core.errors import redact_urls
from videodit.core.waiting import PATIENCE_SECONDS, UPLOAD_SECONDS, Abandoned, waiting_for
from videodit.files.atomic import naming, write_text
from videodit.media.write import encode_gif, write_mp4
from videodit.runs.folder import parse_rows
from videodit.tracking import keep_private


@dataclass(frozen=True)
class LoggedVideo:
    """A validation video to log. pixels: [T, H, W, 3], uint8 RGB."""

    name: str
    caption: str | None
    pixels: Tensor
    fps: float
    sound: Sound | None


class JsonlLogger(Logger):
    """The run's record of its metrics. Any rank may log, but only rank 0 has a file and loggers.

    Attributes:
        latest: The last value of each key.
        loggers: The user's loggers, which get what `log` and `log_video` are given.
        run_id: The logging service's name for the run, which checkpoints keep.
    """

    name, version = "jsonl", ""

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
        loggers = [*given, *([opened] if opened else [])]
        self.loggers = [cast(Logger, _Guarded(logger, self._tolerate)) for logger in loggers]
        for logger in loggers:
            self._tolerate(keep_private, logger)
            self._tolerate(logger.log_hyperparams, config)
            self.location = self._tolerate(_location, logger) or self.location
        if isinstance(opened, WandbLogger):
            self.run_id = opened.version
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

    def log_video(self, step: int, video: LoggedVideo) -> None:
        for logger in self.loggers:
            self._tolerate(_log_video, logger, step, video)

    def numbers_at(self, step: int) -> dict[str, float]:
        """Return what was logged at `step`, which must be the newest one."""
        return _numbers(
            {k: v for k, v in self.latest.items() if k != "step" and self._steps[k] == step}
        )

    def flush_to_disk(self) -> None:
        if self._file is not None:
            os.fsync(self._file.fileno())

    def log_metrics(self, metrics: Mapping[str, Any], step: int | None = None) -> None:
        """Write a row alone. Lightning and its callbacks call each of `trainer.loggers` in turn."""
        step = self.latest.get("step", 0) if step is None else step
        numbers = _numbers(convert_tensors_to_scalars(_without_epoch(metrics)))
        if new := {key: value for key, value in numbers.items() if self._steps.get(key) != step}:
            self._write(step, new)

    def log_hyperparams(self, params: Any, *args: Any, **kwargs: Any) -> None:
        """Do nothing: the run folder has `config.yaml`."""

    def finalize(self, status: str) -> None:
        """Let go of the other loggers, which Lightning has finalized before this one."""
        if self._opened:
            self._tolerate(_finish, self._opened, status == "success")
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
        is_last = call is _finish or getattr(call, "__name__", "") == "finalize"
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


class _Guarded:
    """Stands for a user's logger in the Trainer, so that a failure in it cannot end the run.

    It passes for that logger under `isinstance` and `==`, since callbacks look at its class.
    """

    def __init__(self, logger: Logger, tolerate: Callable[..., Any]) -> None:
        vars(self).update(_guarded=logger, _tolerate=tolerate)

    def __getattr__(self, name: str) -> Any:
        found = getattr(vars(self)["_guarded"], name)
        is_called_by_lightning = name in ("log_hyperparams", "save", "finalize")
        return partial(self._tolerate, found) if is_called_by_lightning else found

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self._guarded, name, value)

    @property  # type: ignore[misc]
    def __class__(self) -> type:  # type: ignore[override]
        return type(self._guarded)

    def __eq__(self, other: object) -> bool:
        return other is self or other is self._guarded

    def __hash__(self) -> int:
        return hash(self._guarded)

    def log_metrics(self, metrics: Mapping[str, Any], step: int | None = None) -> None:
        self._tolerate(self._guarded.log_metrics, _without_epoch(metrics), step)


def _log_video(logger: Logger, step: int, video: LoggedVideo) -> None:
    """Send a video to a logger, if it is one that can show it."""
    if isinstance(logger, WandbLogger):
        import wandb

        with TemporaryDirectory() as scratch:  # W&B copies the file when it is logged
            write_mp4(mp4 := Path(scratch, "video.mp4"), video.pixels, video.fps, sound=video.sound)
            # Not its `log_video`, which would make a gallery of one.
            media = wandb.Video(str(mp4), caption=video.caption, format="mp4")
            logger.log_metrics({video.name: media}, step)
    elif isinstance(logger, TensorBoardLogger):
        from tensorboard.compat.proto.summary_pb2 import Summary

        # A GIF is the only video that TensorBoard plays, and `add_video` would need moviepy.
        height, width = video.pixels.shape[1:3]
        gif = encode_gif(video.pixels, video.fps)
        image = Summary.Image(height=height, width=width, colorspace=3, encoded_image_string=gif)
        summary = Summary(value=[Summary.Value(tag=video.name, image=image)])
        writer: Any = logger.experiment
        writer._get_file_writer().add_summary(summary, step)


def _location(logger: Logger) -> str | None:
    """Return what to open or run to see a logger's curves."""
    if isinstance(logger, WandbLogger):
        run = logger.experiment
        return f"wandb sync {shlex.quote(str(Path(run.dir).parent))}" if run.offline else run.url
    if isinstance(logger, TensorBoardLogger):
        return f"tensorboard --logdir {shlex.quote(logger.log_dir)}"
    return logger.log_dir


def _finish(logger: Logger, succeeded: bool) -> None:
    """End a W&B run. Lightning leaves it open, and the next job of a sweep would write into it."""
    if isinstance(logger, WandbLogger):
        if not succeeded and signals.received() - {Signals.SIGINT}:
            logger.experiment.mark_preempting()  # or each requeue would show as a failure
        logger.experiment.finish(exit_code=0 if succeeded else 1)


def _without_epoch(metrics: Mapping[str, Any]) -> dict[str, Any]:
    """Drop the `epoch` that Lightning adds to its rows. The whole run is its epoch 0."""
    return {key: value for key, value in metrics.items() if key != "epoch" or value}


def _numbers(metrics: Mapping[str, Any]) -> dict[str, float]:
    return {key: value for key, value in metrics.items() if isinstance(value, int | float)}
