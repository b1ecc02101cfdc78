"""`metrics.jsonl`, and the dashboard that mirrors it."""

import json
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Self

from videodit.core.console import warn
from videodit.core.storage import write_text
from videodit.tracking.logger import Dashboard, Video


def read_rows(path: Path) -> list[dict[str, Any]]:
    """A line that a kill cut short is left out."""
    rows = []
    for line in path.read_bytes().splitlines() if path.exists() else []:
        try:
            rows.append(json.loads(line))
        except ValueError:
            continue
    return rows


def latest_values(rows: list[dict[str, Any]]) -> dict[str, Any]:
    return {key: value for row in rows for key, value in row.items()}


class Journal:
    def __init__(self, path: Path, dashboard: Dashboard, resumed_at: int) -> None:
        """Drops the rows after `resumed_at`, so that no step is logged twice."""
        kept = [row for row in read_rows(path) if resumed_at and row["step"] <= resumed_at]
        write_text(path, "".join(json.dumps(row) + "\n" for row in kept))
        self.latest = latest_values(kept)
        self._file = path.open("a", encoding="utf-8", buffering=1)
        self._dashboard = dashboard
        self._dashboard_failed = False

    def log(self, step: int, metrics: Mapping[str, Any]) -> None:
        row = {"step": step, **metrics}
        self._file.write(json.dumps(row) + "\n")
        self.latest |= row
        with self._tolerating_dashboard():
            numbers = {key: v for key, v in metrics.items() if isinstance(v, int | float)}
            self._dashboard.log_metrics(step, numbers)

    def log_video(self, step: int, video: Video) -> None:
        with self._tolerating_dashboard():
            self._dashboard.log_video(step, video)

    def flush_to_disk(self) -> None:
        os.fsync(self._file.fileno())

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error_type: type[BaseException] | None, *details: object) -> None:
        with self._tolerating_dashboard():
            self._dashboard.close(succeeded=error_type is None)
        self._file.close()

    @contextmanager
    def _tolerating_dashboard(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            if not self._dashboard_failed:
                warn(f"the logger failed ({error}); training and metrics.jsonl go on")
            self._dashboard_failed = True
