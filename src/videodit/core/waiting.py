"""Waits that say what they are for once they grow long, and that a signal can cut short.

A run only notes a signal, and acts on it between steps. A wait that never ends would keep it from
ever getting there, so a thread watches the clock.
"""

import os
import signal
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cache, partial
from types import FrameType

from videodit.core import signals
from videodit.core.errors import RunError
from videodit.core.streams import drop_stalled_output

LONG_SECONDS = 30.0
PATIENCE_SECONDS = 5.0
"""How long a wait may go on after a signal."""
UPLOAD_SECONDS = 20.0
"""How long the last upload of logs may go on after a signal, between the save and the requeue."""
_WAKING = signal.SIGURG  # which is ignored by default, and so is free to use


class Abandoned(RunError):
    """A wait that a signal has cut short. `World.on_all` passes it on to the other ranks."""

    cause: signal.Signals


@dataclass
class _Wait:
    what: str
    patience: float
    began: float = field(default_factory=time.monotonic)
    is_announced: bool = False
    deadline: float = float("inf")


_waits: list[_Wait] = []
os.register_at_fork(after_in_child=_waits.clear)


@contextmanager
def waiting_for(what: str, patience: float = PATIENCE_SECONDS) -> Iterator[None]:
    """Name a wait if it is long, and raise `Abandoned` in it `patience` seconds after a signal."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    _start_watching(os.getpid())
    _waits.append(_Wait(what, patience))
    try:
        yield
    finally:
        del _waits[-1:]


@cache
def _start_watching(process: int) -> None:
    signal.signal(_WAKING, _abandon)
    with signals.held_back():  # so that the thread takes no signal from the main one
        threading.Thread(target=_watch, name="waits", daemon=True).start()


def _watch() -> None:
    while True:
        time.sleep(0.5)
        if signals.received() and drop_stalled_output():
            _wake()  # a write that is interrupted starts again, and now goes nowhere
        for wait in _waits[::-1]:
            now = time.monotonic()
            if signals.received():
                wait.deadline = min(wait.deadline, now + wait.patience)
            if now > wait.deadline:
                _wake()
            elif now - wait.began > LONG_SECONDS and not wait.is_announced:
                wait.is_announced = True
                notice = partial(print, f"Still waiting for {wait.what}.", file=sys.stderr)
                threading.Thread(target=notice, daemon=True).start()  # which may stall too


def _wake() -> None:
    signal.pthread_kill(threading.main_thread().ident or 0, _WAKING)


def _abandon(number: int, frame: FrameType | None) -> None:
    if frame and frame.f_globals.get("__name__") in (__name__, "contextlib"):
        return  # the wait may be ending, and must be taken off the list
    for wait in _waits:
        if time.monotonic() > wait.deadline and (cause := signals.strongest(signals.received())):
            error = Abandoned(f"{cause.name} ended the wait for {wait.what}")
            error.cause = cause
            raise error
