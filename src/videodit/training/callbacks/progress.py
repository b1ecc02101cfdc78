"""A live bar in a terminal, and a plain line now and then in a log file."""

import time
from collections import deque
from statistics import fmean
from typing import Any

from rich import progress

from videodit.core.batch import Batch
from videodit.core.console import SECONDS_BETWEEN_LINES, console, format_duration
from videodit.data.stream import Stream
from videodit.training.callbacks.base import RunCallback
from videodit.training.module import VideoModule


class Progress(RunCallback):
    """Shows the step, the mean loss and the time left. A Lightning progress bar replaces it."""

    def __init__(self) -> None:
        self._losses: deque[float] = deque(maxlen=50)  # one step's loss depends mostly on its sigma
        self._bar: progress.Progress | None = None

    def before_training(self, module: VideoModule) -> None:
        self._stream: Stream = module.trainer.datamodule.stream  # type: ignore[attr-defined]
        self._first_step = module.step
        self._started = self._printed = time.monotonic()
        if console.is_terminal and not console.quiet:
            steps = module.config.trainer.max_steps
            status = progress.TextColumn("{task.description}", markup=False)
            self._bar = progress.Progress(
                progress.BarColumn(None), status, console=console, refresh_per_second=2, expand=True
            )
            self._task = self._bar.add_task("", total=steps, completed=module.step)
            self._bar.start()
        self._show(module, as_line=True)

    def after_step(
        self, module: VideoModule, metrics: dict[str, Any], batches: list[Batch]
    ) -> None:
        if "train/loss" in metrics:
            self._losses.append(metrics["train/loss"])
        if module.dense_steps and module.step == module.dense_steps:
            console.print(f"Quantization is on from step {module.step + 1}.")
        overdue = time.monotonic() - self._printed > SECONDS_BETWEEN_LINES
        last = module.step == module.last_step
        self._show(module, as_line=overdue or last or module.due(module.config.validation.every))

    def after_training(self, module: VideoModule) -> None:
        self._stop()

    def on_exception(self, *args: Any, **kwargs: Any) -> None:
        self._stop()

    def _show(self, module: VideoModule, as_line: bool) -> None:
        if self._bar is not None:
            self._bar.update(self._task, completed=module.step, description=self._status(module))
        elif as_line:
            console.print(self._status(module))
            self._printed = time.monotonic()

    def _status(self, module: VideoModule) -> str:
        steps, latest = module.config.trainer.max_steps, module.launch.journal.latest
        parts = [f"step {module.step}/{steps}"]
        if module.launch.samples > module.config.global_batch_size:
            parts.append(f"epoch {self._stream.epochs(module.step):.2f}")
        if self._losses:
            parts.append(f"loss {fmean(self._losses):.4f}")
        if "val/ms_ssim" in latest:
            parts.append(f"MS-SSIM {latest['val/ms_ssim']:.3f}")
        if done := module.step - self._first_step:
            left = (time.monotonic() - self._started) / done * (steps - module.step)
            parts.append(f"{format_duration(left)} left")
        return "  ".join(parts)

    def _stop(self) -> None:
        if self._bar is not None:
            self._bar.stop()
