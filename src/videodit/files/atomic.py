"""Writing files so that a kill at any moment leaves the old state or the new one, never half."""

import errno
import os
import shutil
import uuid
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

UNFINISHED = ".unfinished-"
_SCRATCH = f"{UNFINISHED}{'[0-9a-f]' * 8}-"


@contextmanager
def naming(path: Path) -> Iterator[None]:
    """Have a full disk's error name `path`. Python's names no file, or only a hidden one."""
    try:
        yield
    except OSError as error:
        is_named = error.filename and UNFINISHED not in str(error.filename)
        if is_named or error.errno not in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EIO):
            raise
        raise OSError(error.errno, os.strerror(error.errno), str(path)) from error


@contextmanager
def atomic(path: Path) -> Iterator[Path]:
    """Yield a scratch path. The file made there is flushed, then renamed to `path`.

    It is for files in folders of videodit's own. `outputs.py` writes where a user points.
    """
    path = path.resolve()  # a link to another disk stays a link
    path.parent.mkdir(parents=True, exist_ok=True)
    scratch = scratch_name(path)
    try:
        with naming(path):
            yield scratch
            flush(scratch)
            scratch.replace(path)
            flush(path.parent)
    finally:
        _delete(scratch)


def write_bytes(path: Path, data: bytes) -> None:
    with atomic(path) as scratch:
        scratch.write_bytes(data)


def write_text(path: Path, text: str) -> None:
    write_bytes(path, text.encode(errors="replace"))  # a file's name need not be valid Unicode


def read_range(path: Path, start: int, stop: int) -> bytearray:
    data = bytearray(stop - start)
    with path.open("rb") as file:
        file.seek(start)
        del data[file.readinto(data) :]
    return data


def files_in(folder: Path) -> list[str]:
    """List a folder's files and links at any depth, by their relative paths. Follow no link."""
    found = (path for path in folder.rglob("*") if path.is_symlink() or not path.is_dir())
    return sorted(path.relative_to(folder).as_posix() for path in found)


def remove_files(folder: Path, names: Iterable[str]) -> None:
    """Delete these files of a folder in order, and each subfolder that is then empty."""
    for name in names:
        (folder / name).unlink(missing_ok=True)
        with suppress(OSError):
            for parent in Path(name).parents[:-1]:
                (folder / parent).rmdir()


def discard(path: Path) -> None:
    """Delete by way of a rename, so that a half-deleted folder never passes for a whole one."""
    _delete(path.rename(scratch_name(path)))


def remove_unfinished(folder: Path) -> None:
    """Delete what a killed writer left in a folder. None may be at work."""
    for leftover in list(folder.glob(_SCRATCH + "*")):
        _delete(leftover)


def scratch_name(path: Path) -> Path:
    return path.with_name(f"{UNFINISHED}{uuid.uuid4().hex[:8]}-{path.name}")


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
