"""Keeping a second live job out of a run folder, in ways that a killed job cannot jam."""

import threading
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from videodit.core.console import console
from videodit.core.errors import EXPECTED, RunError, UserError
from videodit.files import locks
from videodit.files.store import ObjectStore, Store

_LEASE = ".lease"


@contextmanager
def run_lock(folder: Store) -> Iterator[Callable[[], None]]:
    """Hold a run folder, or raise UserError if a live job does.

    It yields a check that the folder is still ours, to be called before each lasting change.
    """
    if not isinstance(folder, ObjectStore):
        try:
            Path(folder.location).mkdir(parents=True, exist_ok=True)
            file = Path(folder.location, ".lock").open("w")  # noqa: SIM115
        except OSError as error:
            raise UserError(
                f"run.dir={folder} cannot be written to ({error.strerror}): choose another"
            ) from None
        with file:
            if (outcome := locks.take_lock(file)) == "busy":
                raise _taken(folder)
            if outcome == "taken":
                yield lambda: None
                return
    with _Lease(folder).held() as check:
        yield check


class _Lease:
    """A file that its holder keeps changing, for object stores and file systems without locks.

    No clocks are compared: a rival only watches whether the file changes. Unlike a lock it can be
    lost, by a holder that stalls.
    """

    def __init__(self, folder: Store) -> None:
        self._folder, self._token = folder, uuid.uuid4().hex.encode()
        self._done = threading.Event()

    @contextmanager
    def held(self) -> Iterator[Callable[[], None]]:
        if (before := self._folder.read(_LEASE)) is not None:
            patience = locks.MISSED_BEATS * locks.BEAT_SECONDS
            console.print(
                f"Waiting {patience:g} s to see whether the last job in {self._folder} lives."
            )
            for _ in range(4 * locks.MISSED_BEATS):
                time.sleep(locks.BEAT_SECONDS / 4)
                if (now := self._folder.read(_LEASE)) is None:
                    break
                if now != before:
                    raise _taken(self._folder)
        try:
            self._beat()
        except FileNotFoundError:
            raise UserError(
                f"run.dir={self._folder} is in a bucket that does not exist: make it"
            ) from None
        time.sleep(locks.BEAT_SECONDS / 4)  # of two jobs that start together, the later write wins
        if not self._is_ours():
            raise _taken(self._folder)
        heart = threading.Thread(target=self._keep_beating, daemon=True)
        heart.start()
        try:
            yield self._check
        finally:
            self._done.set()
            heart.join()
            with suppress(*EXPECTED):
                if self._is_ours():
                    self._folder.remove(_LEASE)

    def _beat(self) -> None:
        self._folder.write(_LEASE, b"%s %d" % (self._token, time.time_ns()))

    def _keep_beating(self) -> None:
        while not self._done.wait(locks.BEAT_SECONDS):
            with suppress(*EXPECTED):
                if not self._is_ours():
                    return
                self._beat()

    def _is_ours(self) -> bool:
        return (self._folder.read(_LEASE) or b"").startswith(self._token)

    def _check(self) -> None:
        if not self._is_ours():
            raise RunError(f"another job has taken over {self._folder}, so this one has stopped")


def _taken(folder: Store) -> UserError:
    return UserError(
        f"another process is training in {folder}: wait for it, or set another run.dir"
    )
