"""A run's folder: what it holds, and how that gets to an object store."""

import json
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from videodit.core.console import warn
from videodit.core.errors import UserError
from videodit.files.atomic import write_text
from videodit.files.cache import cache_dir
from videodit.files.checksums import digest_of
from videodit.files.inventory import RUN_CONFIG, RUN_HEADER, SAMPLE_MARK
from videodit.files.run_lock import run_lock
from videodit.files.store import ObjectStore, Store
from videodit.runs.checkpoints import Checkpoints, step_folders, step_name
from videodit.runs.record import ADAPTERS, IN_CHECKPOINT, IN_EXPORT, Record

CONFIG, METRICS, PAGE = RUN_CONFIG, "metrics.jsonl", "index.html"


class RunFolder:
    """A run's folder. Only rank 0 changes it, apart from each rank's share of a checkpoint."""

    def __init__(self, location: Path | str) -> None:
        self.store = Store.at(location)
        self.export, self.adapters = self.store / "export", self.store / ADAPTERS
        self.checkpoints = Checkpoints(self.store / "checkpoints")
        self.is_remote = isinstance(self.store, ObjectStore)
        self.path = Path(location)
        """Where small files are written. For a remote run it is a copy, which `sync` uploads."""
        if self.is_remote:
            self.path = cache_dir("runs") / digest_of(str(location)) / self.store.name
        self.check_lock: Callable[[], None] = lambda: None
        self._uploaded: dict[Path, tuple[int, int]] = {}

    def videos(self, step: int) -> Path:
        return self.path / "videos" / step_name(step)

    def newest_videos(self) -> list[Store]:
        folders = list(step_folders(self.store / "videos").values())[-1:]
        return [f / name for f in folders for name in f.names() if name.endswith(".mp4")]

    def newest_record(self) -> Record | None:
        """Return the record of the last checkpoint, or else of the export. No file is checked."""
        steps = reversed(step_folders(self.checkpoints.folder).values())
        places = [*((step, IN_CHECKPOINT) for step in steps), (self.export, IN_EXPORT)]
        records = (Record.load_if_whole(*place) for place in places)
        return next((record for record in records if record and record.training_keys), None)

    @contextmanager
    def lock(self) -> Iterator[None]:
        with run_lock(self.store) as self.check_lock:
            yield

    def refuse_foreign_files(self) -> None:
        if not (self.store.read(CONFIG) or b"").startswith(RUN_HEADER.encode()):
            for name in sorted(
                {CONFIG, METRICS, "base", "export", "videos"} & set(self.store.names())
            ):
                raise UserError(
                    f"{self.store / name} is not from a videodit run: set another run.dir"
                )

    def set_aside(self, from_step: int) -> None:
        """Make room for training these steps again, and lose nothing."""
        later = [f for n, f in step_folders(self.checkpoints.folder).items() if n >= from_step]
        exports = [self.store / n for n in self.store.names() if n.partition("-")[0] == "export"]
        adapters = [f for n, f in step_folders(self.adapters).items() if n >= from_step]
        written = [each for each in [*exports, *adapters] if each.size(IN_EXPORT) is not None]
        if folders := [*later, *written]:
            replaced = self.store / "replaced"
            aside = replaced / str(
                1 + max(map(int, filter(str.isdecimal, replaced.names())), default=0)
            )
            aside.write(METRICS, self.store.read(METRICS) or b"")
            for folder in folders:
                folder.move((aside / ADAPTERS if folder in adapters else aside) / folder.name)
            warn(f"what the run had saved from step {from_step} on is now in {aside}")

    def begin(self, config_yaml: str, step: int) -> None:
        """Forget what a killed launch wrote after `step`, which is about to be done again."""
        videos = self.store / "videos"
        if self.is_remote:  # fetch what a launch continues, such as the metrics and a logger's id
            shutil.rmtree(self.path, ignore_errors=True)
            self.path.mkdir(parents=True)
            for name in self.store.names():
                if not name.startswith(".") and self.store.size(name) is not None:
                    (self.path / name).write_bytes(self.store.read(name) or b"")
        write_text(self.path / CONFIG, RUN_HEADER + config_yaml)
        self.store.remove_unfinished()
        self.checkpoints.remove_unfinished()
        self.adapters.remove_unfinished()
        videos.remove_unfinished()
        for later, folder in step_folders(videos).items():
            if later >= step:
                folder.remove_unfinished()
            if later > step or step == 0:
                mark = SAMPLE_MARK.encode()
                shown = (name for name in folder.names() if name.endswith((".mp4", ".png")))
                folder.delete([name for name in shown if mark in (folder.read(name) or b"")])

    def sync(self, pattern: str = "*") -> None:
        """Upload those of a remote run's small files that have changed."""
        if not self.is_remote:
            return
        self.check_lock()
        for path in sorted(self.path.rglob(pattern)):
            with suppress(FileNotFoundError):  # a logger's own threads write here too
                if path.is_file() and not path.is_symlink():
                    status = path.stat()
                    if self._uploaded.get(path) != (stamp := (status.st_size, status.st_mtime_ns)):
                        self.store.write(path.relative_to(self.path).as_posix(), path.read_bytes())
                        self._uploaded[path] = stamp


def parse_rows(text: bytes | None) -> list[dict[str, Any]]:
    """Parse the rows, leaving out a line that a kill cut short."""
    rows = []
    for line in (text or b"").splitlines():
        try:
            rows.append(json.loads(line))
        except ValueError:
            continue
    return rows


def latest_values(rows: list[dict[str, Any]]) -> dict[str, Any]:
    return {key: value for row in rows for key, value in row.items()}
