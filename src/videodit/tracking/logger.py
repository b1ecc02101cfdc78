"""The seam for a choice of `logger`."""

from abc import abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch import Tensor

from videodit.core.spec import Component


@dataclass(frozen=True)
class Video:
    """One video in both forms. pixels: [T, H, W, 3], uint8 RGB; mp4: already written."""

    name: str
    caption: str
    pixels: Tensor
    fps: float
    mp4: Path


class Dashboard:
    """An open connection to a logging service. This base class sends nothing anywhere."""

    location: str | None = None
    """What to open or run to see it."""
    run_id: str | None = None
    """The service's name for this run, which checkpoints keep."""

    def log_metrics(self, step: int, metrics: Mapping[str, float]) -> None:
        pass

    def log_video(self, step: int, video: Video) -> None:
        pass

    def close(self, succeeded: bool) -> None:
        pass


class Logger(Component):
    @abstractmethod
    def open(
        self, run_dir: Path, config: Mapping[str, Any], resumed_at: int, run_id: str | None
    ) -> Dashboard:
        """Called before weights load. Steps after `resumed_at` may have been logged before.

        `run_id` is what the dashboard was called when the checkpoint of that step was saved.
        """


class Local(Logger):
    """Only the run folder's `metrics.jsonl` and videos, which are written under every logger."""

    def open(
        self, run_dir: Path, config: Mapping[str, Any], resumed_at: int, run_id: str | None
    ) -> Dashboard:
        return Dashboard()
