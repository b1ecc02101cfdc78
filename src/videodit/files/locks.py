"""The one kind of lock between processes. It ends with its holder, so a killed job jams nothing.

It is Linux's lock on an open file description. `flock` does not reach other nodes on GPFS, and
`lockf` neither keeps threads apart nor survives when its process closes the file anywhere else.
"""

import errno
import fcntl
import os
import struct
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import IO, Any, Literal
from weakref import WeakSet

from videodit.core.waiting import waiting_for

BEAT_SECONDS = 4.0
MISSED_BEATS = 4
"""Where there are no locks, a holder that gives no sign of life for so many beats has died."""

_lock_files = WeakSet[IO[Any]]()


@contextmanager
def locked(path: Path, work: str) -> Iterator[None]:
    """Hold a lock file, after waiting for any other process that is doing `work`."""
    with ExitStack() as held:
        with waiting_for(f"another process, which is {work}"):
            while not held.enter_context(try_lock(path)):
                held.close()
                time.sleep(0.05)
        yield


@contextmanager
def try_lock(path: Path) -> Iterator[bool]:
    """Hold a lock file and yield True, or yield False at once if another has it."""
    with path.open("a") as file:
        if (outcome := take_lock(file)) != "unsupported":
            yield outcome == "taken"
            return
    with _try_marker(path) as is_taken:
        yield is_taken


def take_lock(
    file: IO[Any], shared: bool = False, wait: bool = False
) -> Literal["taken", "busy", "unsupported"]:
    """Lock a file until it is closed. It must be open for writing, or for reading if `shared`.

    A file system may have no locks: Lustre, for one, can be mounted so.
    """
    _lock_files.add(file)
    try:
        if hasattr(fcntl, "F_OFD_SETLK"):
            whole_file = struct.pack(
                "hhqqi4x", fcntl.F_RDLCK if shared else fcntl.F_WRLCK, 0, 0, 0, 0
            )
            fcntl.fcntl(file, fcntl.F_OFD_SETLKW if wait else fcntl.F_OFD_SETLK, whole_file)
        else:  # macOS, where `flock` behaves alike
            kind = fcntl.LOCK_SH if shared else fcntl.LOCK_EX
            fcntl.flock(file, kind if wait else kind | fcntl.LOCK_NB)
    except OSError as error:
        return "busy" if error.errno in (errno.EACCES, errno.EAGAIN) else "unsupported"
    return "taken"


@contextmanager
def _try_marker(path: Path) -> Iterator[bool]:
    """Stand in for a lock with a file that only one process can make, and that it keeps fresh."""
    marker, done = path.with_name(f"{path.name}.held"), threading.Event()
    path.touch()  # to read the file system's own clock, since the nodes' may differ
    with suppress(FileNotFoundError):
        if path.stat().st_mtime - marker.stat().st_mtime > MISSED_BEATS * BEAT_SECONDS:
            marker.unlink()
    try:
        marker.touch(exist_ok=False)
    except FileExistsError:
        yield False
        return

    def keep_beating() -> None:
        while not done.wait(BEAT_SECONDS):
            with suppress(OSError):
                os.utime(marker)

    threading.Thread(target=keep_beating, daemon=True).start()
    try:
        yield True
    finally:
        done.set()
        marker.unlink(missing_ok=True)


def _leave_locks_to_parent() -> None:
    """Drop a forked child's share in each lock, or a data worker would keep a killed job's."""
    with open(os.devnull, "r+b") as null:  # noqa: PTH123
        for file in _lock_files:
            if not file.closed:
                os.dup2(null.fileno(), file.fileno(), inheritable=False)


os.register_at_fork(after_in_child=_leave_locks_to_parent)
