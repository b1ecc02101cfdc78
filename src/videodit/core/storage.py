"""Writing files so that a kill at any moment leaves the old state or the new one, never half."""

import os
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

_UNFINISHED = ".unfinished-"


def cache_dir(purpose: str) -> Path:
    """Return a folder for files that can be rebuilt, in $VIDEODIT_CACHE or ~/.cache/videodit."""
    home = os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache"
    folder = Path(os.environ.get("VIDEODIT_CACHE") or Path(home, "videodit"), purpose).absolute()
    folder.mkdir(parents=True, exist_ok=True)
    return folder


@contextmanager
def atomic(path: Path) -> Iterator[Path]:
    """Yield a scratch path. The file or folder made there is flushed, then renamed to `path`."""
    path = path.resolve()  # a link to another disk stays a link
    path.parent.mkdir(parents=True, exist_ok=True)
    scratch = scratch_name(path)
    try:
        yield scratch
        for written in [*scratch.rglob("*"), scratch] if scratch.is_dir() else [scratch]:
            flush(written)
        old = path.rename(scratch_name(path)) if path.is_dir() else None
        scratch.replace(path)
        flush(path.parent)
        if old is not None:
            _delete(old)
    finally:
        _delete(scratch)


def write_text(path: Path, text: str) -> None:
    with atomic(path) as scratch:
        scratch.write_text(text, encoding="utf-8")


def discard(path: Path) -> None:
    """Delete by way of a rename, so that a half-deleted folder never passes for a whole one."""
    _delete(path.rename(scratch_name(path)))


def remove_unfinished(folder: Path) -> None:
    """Delete what a killed writer left in a folder. No other process may be writing to it."""
    for leftover in list(folder.glob(f"{_UNFINISHED}*")):
        _delete(leftover)


def scratch_name(path: Path) -> Path:
    return path.with_name(f"{_UNFINISHED}{uuid.uuid4().hex[:8]}-{path.name}")


def _delete(path: Path) -> None:
    if path.is_dir():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


def flush(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
