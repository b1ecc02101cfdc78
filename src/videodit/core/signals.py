"""Signals that ask a run to stop. A handler only notes them: saving inside one can deadlock."""

import os
import signal
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from signal import Signals

ENDING = (Signals.SIGTERM, Signals.SIGINT, Signals.SIGHUP, Signals.SIGQUIT, Signals.SIGXCPU)
REQUEUEING = (Signals.SIGUSR1, Signals.SIGUSR2)  # the second is submitit's
ALL = (*ENDING, *REQUEUEING)

_received: set[Signals] = set()
_repeats_abort = True


class Stopped(SystemExit):
    """A signal ended a run that is not finished. The status is 0 only if its job was requeued."""

    def __init__(self, cause: Signals, requeued: bool = False) -> None:
        super().__init__(cause, requeued)
        self.cause, self.code = cause, 0 if requeued else 128 + cause


@contextmanager
def catching(signals: Iterable[Signals]) -> Iterator[None]:
    """Note these signals instead of dying of them. It nests, and only the main thread can do it."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    under_nohup = signal.getsignal(Signals.SIGHUP) == signal.SIG_IGN
    wanted = [number for number in signals if not (number == Signals.SIGHUP and under_nohup)]
    before = {number: signal.signal(number, _note) for number in wanted}
    try:
        yield
    finally:
        for number, handler in before.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)
            if handler is not _note:
                _received.discard(number)


@contextmanager
def interrupting() -> Iterator[None]:
    """Raise `Stopped` at once on a requeueing signal. It is for work that has nothing to save."""

    def stop(number: int, frame: object) -> None:
        for each in REQUEUEING:
            signal.signal(each, _note)
        raise Stopped(Signals(number))

    with catching(REQUEUEING):
        stop_if_received()
        if threading.current_thread() is threading.main_thread():
            for number in REQUEUEING:
                signal.signal(number, stop)
        yield


@contextmanager
def before_dying(clean_up: Callable[[], None]) -> Iterator[None]:
    """Call `clean_up` if a signal that nothing handles is about to end the process."""

    def die(number: int, frame: object) -> None:
        try:
            clean_up()
        finally:
            signal.signal(number, signal.SIG_DFL)
            signal.raise_signal(number)

    is_main = threading.current_thread() is threading.main_thread()
    deadly = [number for number in ALL if is_main and signal.getsignal(number) == signal.SIG_DFL]
    for number in deadly:
        signal.signal(number, die)
    try:
        yield
    finally:
        for number in deadly:
            signal.signal(number, signal.SIG_DFL)


@contextmanager
def held_back() -> Iterator[None]:
    """Block the signals, so that processes started here keep them pending until `let_through`."""
    before = signal.pthread_sigmask(signal.SIG_BLOCK, ALL)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


def let_through() -> None:
    signal.pthread_sigmask(signal.SIG_UNBLOCK, ALL)


def received() -> set[Signals]:
    return set(_received)


def stop_if_received() -> None:
    """Raise `Stopped` if a signal has been noted. It is for work in one process."""
    if cause := strongest(_received):
        raise Stopped(cause)


def strongest(signals: Iterable[Signals]) -> Signals | None:
    """Return the signal to obey. Ending outranks requeueing, so a cancelled job stays cancelled."""
    return min(signals, key=ALL.index, default=None)


def ignore_repeats() -> None:
    """Stop a second Ctrl-C from aborting a process that gets each from its parent as well."""
    global _repeats_abort
    _repeats_abort = False


def obey_only_parent() -> None:
    """Make a data worker ignore every signal but its parent's SIGTERM.

    Slurm signals every process, and a dead worker would fail the save.
    """
    parent = os.getppid()

    def wait() -> None:
        while (info := signal.sigwaitinfo(ALL)).si_pid != parent or info.si_signo != signal.SIGTERM:
            pass
        os._exit(0)

    signal.pthread_sigmask(signal.SIG_BLOCK, ALL)
    if hasattr(signal, "sigwaitinfo"):
        threading.Thread(target=wait, daemon=True).start()
    else:
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGTERM])


def _note(number: int, frame: object) -> None:
    if number == signal.SIGINT and number in _received and _repeats_abort:
        raise KeyboardInterrupt
    _received.add(Signals(number))
