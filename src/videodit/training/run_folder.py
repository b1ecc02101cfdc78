"""A run's folder: what it holds, who may write to it, and where training picks up."""

import errno
import fcntl
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from videodit.core.console import warn
from videodit.core.errors import UserError
from videodit.core.storage import discard, remove_unfinished, write_text
from videodit.training.checkpoints import Checkpoint, Checkpoints, step_folders, step_name
from videodit.training.record import EXPORT_FORMAT, Record

EXPORT_RECORD = "videodit.json"
_HEADER = "# The resolved config of this run, written by videodit.\n"
_LENGTH = "trainer.max_steps"


@dataclass(frozen=True)
class SavedState:
    """What earlier launches achieved."""

    checkpoint: Checkpoint | None
    exported_step: int

    @property
    def saved_step(self) -> int:
        return self.checkpoint.record.step if self.checkpoint else 0


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.config = path / "config.yaml"
        self.metrics = path / "metrics.jsonl"
        self.export = path / "export"
        self.checkpoints = Checkpoints(path / "checkpoints")

    def videos(self, step: int) -> Path:
        return self.path / "videos" / step_name(step)

    def newest_videos(self) -> list[Path]:
        folders = list(step_folders(self.path / "videos").values())
        return sorted(folders[-1].glob("*.mp4")) if folders else []

    @contextmanager
    def lock(self) -> Iterator[None]:
        """A POSIX lock dies with its process; flock would live on in the data workers."""
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            file = (self.path / ".lock").open("w")
        except OSError as error:
            raise UserError(
                f"run.dir={self.path} cannot be written to ({error.strerror}): choose another"
            ) from None
        with file:
            try:
                fcntl.lockf(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except OSError as error:
                if error.errno in (errno.EACCES, errno.EAGAIN):
                    raise UserError(
                        f"another process is training in {self.path}: wait for it, or set "
                        "another run.dir"
                    ) from None
                warn(f"{self.path} cannot be locked ({error.strerror}): start only one run in it")
            yield

    def saved_state(self, training_keys: dict[str, Any], data_fingerprint: list[str]) -> SavedState:
        """Refuses a folder whose contents this run would destroy, or continue wrongly."""
        checkpoint = self.checkpoints.newest()
        exported = Record.load(self.export / EXPORT_RECORD, EXPORT_FORMAT)
        ours = self.config.is_file() and self.config.read_bytes().startswith(_HEADER.encode())
        if not (ours or checkpoint or exported):
            for path in (self.config, self.metrics, self.export, self.path / "videos"):
                if path.exists():
                    raise UserError(f"{path} is not from a videodit run: set another run.dir")

        records = [record for record in (checkpoint and checkpoint.record, exported) if record]
        for record in records:
            self._check_same_run(record, training_keys, data_fingerprint)
        state = SavedState(checkpoint, exported.step if exported else 0)
        if state.saved_step < state.exported_step < training_keys[_LENGTH]:
            raise UserError(
                f"{self.export} is from step {state.exported_step}, which has no checkpoint: set "
                f"another run.dir, or move it away to train on from step {state.saved_step}"
            )
        return state

    def begin(self, config_yaml: str, step: int) -> None:
        """Forget what a killed launch wrote after `step`, which is about to be done again."""
        write_text(self.config, _HEADER + config_yaml)
        for folder in (self.path, self.checkpoints.folder, self.path / "videos"):
            remove_unfinished(folder)
        for later, path in step_folders(self.path / "videos").items():
            if later > step or step == 0:
                discard(path)

    def _check_same_run(self, before: Record, now: dict[str, Any], fingerprint: list[str]) -> None:
        was = before.training_keys
        changed = {key for key in was.keys() | now.keys() if was.get(key) != now.get(key)}
        if now[_LENGTH] > was[_LENGTH]:
            changed.remove(_LENGTH)
        if fingerprint == before.data_fingerprint:
            changed -= {"data.train", "data.root"}  # the same clips, moved
        elif not changed:
            raise UserError(
                f"the clips or captions of data.train have changed since the run in {self.path} "
                "began: restore them, or set a new run.dir"
            )
        if changed:
            lines = [
                f"  {key}: was {was.get(key, 'the default')}, is now {now.get(key, 'the default')}"
                for key in sorted(changed)
            ]
            heading = (
                f"{self.path} holds a run with other settings: restore them, or set a new run.dir"
            )
            raise UserError("\n".join([heading, *lines]))
