"""`metrics.jsonl`, and the dashboard that mirrors it."""

import json
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TextIO

from videodit.core.console import warn
from videodit.core.storage import write_text
from videodit.runs.metrics import parse_rows
from videodit.tracking.logger import Dashboard, Video


class Journal:
    """Any rank may log, but only the one that is `writing` records anything."""

    def __init__(self) -> None:
        self.latest: dict[str, Any] = {}
        self.dashboard = Dashboard()
        self._steps: dict[str, int] = {}
        self._file: TextIO | None = None
        self._dashboard_failed = False

    @contextmanager
    def writing(self, path: Path, dashboard: Dashboard, resumed_at: int) -> Iterator[None]:
        """Drops the rows after `resumed_at`, so that no step is logged twice."""
        rows = parse_rows(path.read_bytes()) if resumed_at and path.exists() else []
        kept = [row for row in rows if row["step"] <= resumed_at]
        write_text(path, "".join(json.dumps(row) + "\n" for row in kept))
        for row in kept:
            self._remember(row)
        self._file, self.dashboard = path.open("a", encoding="utf-8", buffering=1), dashboard
        try:
            yield
        finally:
            self.close(succeeded=False)

    def close(self, succeeded: bool = True) -> None:
        file, self._file = self._file, None
        if file is not None:
            with self._tolerating_dashboard():
                self.dashboard.close(succeeded)
            file.close()

    def log(self, step: int, metrics: Mapping[str, Any]) -> None:
        self._remember(row := {"step": step, **metrics})
        if self._file is not None:
            self._file.write(json.dumps(row) + "\n")
        with self._tolerating_dashboard():
            self.dashboard.log_metrics(step, _numbers(metrics))

    def log_video(self, step: int, video: Video) -> None:
        with self._tolerating_dashboard():
            self.dashboard.log_video(step, video)

    def numbers_at(self, step: int) -> dict[str, float]:
        """What was logged at `step`, which must be the newest one."""
        return _numbers(
            {k: v for k, v in self.latest.items() if k != "step" and self._steps[k] == step}
        )

    def flush_to_disk(self) -> None:
        if self._file is not None:
            os.fsync(self._file.fileno())

    def _remember(self, row: dict[str, Any]) -> None:
        self.latest |= row
        self._steps |= dict.fromkeys(row, row["step"])

    @contextmanager
    def _tolerating_dashboard(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            if not self._dashboard_failed:
                warn(f"the logger failed ({error}); training and metrics.jsonl go on")
            self._dashboard_failed = True


def _numbers(metrics: Mapping[str, Any]) -> dict[str, float]:
    return {key: value for key, value in metrics.items() if isinstance(value, int | float)}
