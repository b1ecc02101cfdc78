"""Checkpoints: `step-000500/` holds `checkpoint.json` and a folder of safetensors for each role."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from videodit.core.console import warn
from videodit.core.errors import UserError
from videodit.core.storage import atomic, discard
from videodit.core.tensor_files import is_whole, load_tensors, save_tensors
from videodit.models.family import Weights
from videodit.training.record import CHECKPOINT_FORMAT, Record

_RECORD = "checkpoint.json"
_PARTS = "parts.txt"


def step_name(step: int) -> str:
    """No `=` as in Lightning's names, so that every path works unquoted as an override."""
    return f"step-{step:06d}"


def step_folders(parent: Path) -> dict[int, Path]:
    """By step, oldest first."""
    matches = ((re.fullmatch(r"step-(\d+)", path.name), path) for path in parent.glob("step-*"))
    return dict(sorted((int(match[1]), path) for match, path in matches if match))


@dataclass(frozen=True)
class Checkpoint:
    path: Path
    record: Record

    def read(self, part: str) -> Weights:
        """`part` is a name that `Checkpoints.save` was given, such as `student/transformer`."""
        return load_tensors(self.path / f"{part}.safetensors")


class Checkpoints:
    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def save(self, record: Record, parts: Mapping[str, Weights], keep: int) -> None:
        with atomic(self.folder / step_name(record.step)) as scratch:
            for part, tensors in parts.items():
                (scratch / part).parent.mkdir(parents=True, exist_ok=True)
                save_tensors(scratch / f"{part}.safetensors", tensors)
            (scratch / _PARTS).write_text("".join(f"{part}\n" for part in parts))
            record.save(scratch / _RECORD, CHECKPOINT_FORMAT)
        # Any later folder is one that `newest` found damaged, and must not count as kept.
        earlier = [path for step, path in step_folders(self.folder).items() if step <= record.step]
        for path in earlier[:-keep] if keep else []:
            discard(path)

    def newest(self) -> Checkpoint | None:
        """The newest whole one. Saving never leaves a partial one, but an unfinished copy can."""
        paths = list(step_folders(self.folder).values())
        for path in reversed(paths):
            record = Record.load(path / _RECORD, CHECKPOINT_FORMAT)
            parts = (path / _PARTS).read_text().split() if (path / _PARTS).exists() else []
            if record and parts and all(is_whole(path / f"{p}.safetensors") for p in parts):
                return Checkpoint(path, record)
            warn(f"{path} is incomplete, and is passed over")
        if paths:
            raise UserError(
                f"no checkpoint in {self.folder} is whole: restore one, or delete that folder "
                "to start again"
            )
        return None
