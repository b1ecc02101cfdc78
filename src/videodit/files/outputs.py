"""The one way to write a folder or a file where a user points.

An output is made in a hidden staging folder, whose lock keeps a second writer out. A new folder is
then renamed into place. An existing one may be a mount point, a shell's working folder or hold a
user's files, so the staging folder is inside it, and the files move one by one. That move begins
with one rename, and after a kill whoever comes next finishes it.
"""

import filecmp
import itertools
import json
import os
import shutil
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO

from videodit.core import signals
from videodit.core.console import warn
from videodit.core.errors import UserError
from videodit.files import atomic, inventory
from videodit.files.checksums import checksum_of
from videodit.files.locks import take_lock

_INSIDE = f"{atomic.UNFINISHED}folder"
_LOCK, _NEW, _READY, _OBSOLETE = "lock", "new", "ready", "obsolete.json"


@contextmanager
def folder(
    out: Path, marker: str | None = None, check: Callable[[], None] | None = None
) -> Iterator[Path]:
    """Yield an empty folder, whose files then replace those of any earlier output in `out`.

    `marker` is the JSON file that gets the list of them. `check` runs once no other writer can
    start, and raises if `out` may not be written. By default it must be new or empty.
    """
    out = out.resolve()  # a link to another disk stays a link
    beside = _staging_for(out)
    if out.is_dir() and beside.exists():  # it was begun before there was an `out`
        with _staged(beside, out):
            pass
    with _staged(out / _INSIDE if out.is_dir() else beside, out) as new:
        if check:
            check()
        else:
            check_new(out)
        yield new
        if marker:
            inventory.add_list(new, marker)
        if new.parent != beside:
            _replace_in(out, new, marker)
        elif out.exists():  # someone has made it meanwhile
            with _staged(out / _INSIDE, out) as inside:
                shutil.move(new, inside.parent / "moved")
                _replace_in(out, inside.parent / "moved", marker)
        else:
            _flush(new)
            new.rename(out)
            atomic.flush(out.parent)


@contextmanager
def files(
    out: Path, may_replace: Callable[[Path], bool], check: Callable[[], None] = lambda: None
) -> Iterator[Path]:
    """Yield an empty folder for the file `out` and any that go with it, which then move beside it.

    A file that is in the way and that `may_replace` does not accept is renamed.
    """
    with _staged(_staging_for(out), out) as new:
        check()
        yield new
        taken = (name for name in atomic.files_in(new) if (out.parent / name).exists())
        move_in(new, out.parent, [name for name in taken if may_replace(out.parent / name)])


@contextmanager
def file(out: Path, mark: str | None = None, force: bool = True) -> Iterator[Path]:
    """Yield a path for a file that then becomes `out`, under the rules of `check_file`."""
    real = out.resolve()

    def check() -> None:
        check_file(out, mark, force)

    with files(real, lambda there: force and _is_replaceable(there, mark), check) as new:
        yield new / out.name
        (new / out.name).rename(new / real.name)


def write_text(out: Path, text: str, mark: str | None = None) -> None:
    with file(out, mark) as scratch:
        scratch.write_text(text, encoding="utf-8", errors="replace")


def check_file(out: Path, mark: str | None = None, force: bool = True) -> None:
    """Raise UserError unless `out` is new or, with `force`, an earlier output that has `mark`."""
    if out.exists() and not _is_replaceable(out, mark):
        whose = ", and this command did not write it" if mark else ""
        raise UserError(f"{out} exists{whose}: choose another name")
    if out.exists() and not force:
        raise UserError(f"{out} exists: choose another name, or add --force")
    check_writable(out.parent, out)


def check_new(out: Path) -> None:
    """Raise UserError unless `out` is a new or empty folder that can be written."""
    if out.exists() and not is_empty(out):
        raise UserError(f"{out} already exists and is not an empty folder: choose another")
    check_writable(out, out)


def check_writable(place: Path, out: Path) -> None:
    """Raise UserError, naming `out`, unless the folder `place` can be made or written to."""
    nearest = next(each for each in (place.absolute(), *place.absolute().parents) if each.exists())
    if not (nearest.is_dir() and os.access(nearest, os.W_OK)):
        raise UserError(f"{out} cannot be written, since {nearest} is not a writable folder")


def names_in(out: Path) -> list[str]:
    """List what a folder holds, apart from unfinished work and what a new disk comes with."""
    settle(out)
    names = [path.name for path in out.iterdir()] if out.is_dir() else []
    return [n for n in names if not n.startswith(atomic.UNFINISHED) and n != "lost+found"]


def is_empty(out: Path) -> bool:
    """Return whether `out` is a folder in which `names_in` finds nothing."""
    return out.is_dir() and not names_in(out)


def settle(out: Path) -> None:
    """Finish a move into `out` that a kill has cut short. Call it before reading an output."""
    if os.path.isdir(out / _INSIDE / _READY):  # noqa: PTH112 (which takes any text for a name)
        lock = _lock(out / _INSIDE, wait=True)
        assert lock is not None
        _release(out / _INSIDE, lock)


def move_in(new: Path, out: Path, replaced: Collection[str] = ()) -> None:
    """Move the files of `new` into `out`. Any in their way but the `replaced` ones are renamed."""
    _flush(new)
    _make_way(new, out, replaced)
    _move(new, out)


def _is_replaceable(path: Path, mark: str | None) -> bool:
    if mark is None or not path.is_file():
        return False
    return not path.stat().st_size or inventory.has_mark(path, mark)


def _staging_for(out: Path) -> Path:
    return out.with_name(f"{atomic.UNFINISHED}{checksum_of(os.fsencode(out.name))}")


@contextmanager
def _staged(staging: Path, out: Path) -> Iterator[Path]:
    """Hold a staging folder, clear what a killed writer left in it, and yield a folder to fill."""
    with atomic.naming(out):
        if (lock := _lock(staging)) is None:
            raise UserError(f"another process is writing {out}: wait for it, or choose another")
        try:
            with signals.before_dying(lambda: _release(staging, lock)):
                _clear(staging)
                (staging / _NEW).mkdir()
                yield staging / _NEW
        finally:
            _release(staging, lock)


def _lock(staging: Path, wait: bool = False) -> IO[str] | None:
    """Return the staging folder's open lock file, or None if a live process has it."""
    while True:
        try:
            staging.mkdir(parents=True, exist_ok=True)
            lock = (staging / _LOCK).open("a")
        except FileNotFoundError:  # its last holder is just removing the folder
            if not staging.parent.exists():
                raise
            continue
        if take_lock(lock, wait=wait) == "busy":
            lock.close()
            return None
        if os.fstat(lock.fileno()).st_nlink:
            return lock
        lock.close()


def _release(staging: Path, lock: IO[str]) -> None:
    with lock:
        _clear(staging)
        (staging / _LOCK).unlink(missing_ok=True)
    with suppress(OSError):
        staging.rmdir()


def _clear(staging: Path) -> None:
    """Finish any move that has begun, and delete all else but the lock."""
    obsolete = staging / _OBSOLETE
    if (staging / _READY).exists():
        if obsolete.exists():  # all of them go first, so that old and new files never mix
            atomic.remove_files(staging.parent, json.loads(obsolete.read_bytes()))
            obsolete.unlink()
        _move(staging / _READY, staging.parent)
    for entry in staging.iterdir():
        if entry.is_dir():
            shutil.rmtree(entry)
        elif entry.name != _LOCK:
            entry.unlink()


def _replace_in(out: Path, new: Path, marker: str | None) -> None:
    """Mark `new` as ready to take the place of the earlier output. `_clear` then moves it."""
    listed: Mapping[str, str | None] = {}
    if marker:
        listed = inventory.own_files(atomic.files_in(out), lambda n: (out / n).read_bytes(), marker)
    obsolete = []
    for name, checksum in sorted(listed.items(), key=lambda item: item[0] != marker):
        if not inventory.is_edited(out / name, checksum):
            obsolete.append(name)
        elif name.endswith(".md") and (new / name).exists():  # no program needs ours
            (new / name).unlink()
            warn(f"{out / name} has been edited, so it stays as it is")
    _flush(new)
    _make_way(new, out, obsolete)
    atomic.write_text(new.with_name(_OBSOLETE), json.dumps(obsolete))
    new.rename(new.with_name(_READY))
    atomic.flush(new.parent)


def _make_way(new: Path, out: Path, replaced: Collection[str]) -> None:
    for name in atomic.files_in(new):
        there = out / name
        parents = (out / parent for parent in Path(name).parents[:-1])
        in_the_way = [path for path in parents if path.is_symlink() or path.is_file()]
        if not in_the_way and name not in replaced and os.path.lexists(there):
            is_equal = there.is_file() and filecmp.cmp(there, new / name, shallow=False)
            in_the_way = [] if is_equal else [there]
        for path in in_the_way:
            names = (path.with_name(f"{path.name}.kept{n or ''}") for n in itertools.count())
            kept = path.rename(next(each for each in names if not os.path.lexists(each)))
            warn(f"{path} was in the way, and is not known to be videodit's: it is now {kept.name}")


def _move(new: Path, out: Path) -> None:
    """Move a folder's files into another. The JSON at its top, which vouches for them, is last."""
    names = sorted(atomic.files_in(new), key=lambda name: "/" not in name and name.endswith("json"))
    for name in names:
        (out / name).parent.mkdir(parents=True, exist_ok=True)
        (new / name).replace(out / name)
    for parent in {(out / name).parent for name in names}:
        atomic.flush(parent)


def _flush(new: Path) -> None:
    for path in [*new.rglob("*"), new]:
        atomic.flush(path)
