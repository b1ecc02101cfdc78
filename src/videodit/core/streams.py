"""Standard output that shows no URL's signature, and can neither fail nor hold up a command.

Ctrl-C on `train | tee log` ends `tee` first, and a closed terminal fails every write.
"""

import os
import select
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stderr, redirect_stdout, suppress
from typing import IO, Any

from videodit.core.errors import redact_urls

_STALLED_SECONDS = 1.0


@contextmanager
def harmless_output() -> Iterator[None]:
    """Pass all output through a `HarmlessStream`, whichever library or callback prints it."""
    streams: list[Any] = [HarmlessStream(sys.stdout), HarmlessStream(sys.stderr)]
    with redirect_stdout(streams[0]), redirect_stderr(streams[1]):
        try:
            yield
        finally:
            for stream in streams:
                stream.flush()  # a failure when Python exits would change the status to 120


def drop_stalled_output() -> bool:
    """Give up an output that takes nothing, as under a paused `less`. True if there was one."""
    stalled = []
    for descriptor in (1, 2):
        with suppress(OSError):
            if not select.select([], [descriptor], [], _STALLED_SECONDS)[1]:
                _discard(descriptor)
                stalled.append(descriptor)
    return bool(stalled)


class HarmlessStream:
    """A text stream that redacts URLs, and drops whatever cannot be printed."""

    def __init__(self, stream: IO[str]) -> None:
        self._stream = stream

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def write(self, text: str) -> int:
        if isinstance(text, str) and not text.isascii():  # such as a file's name that is not UTF-8
            encoding = getattr(self._stream, "encoding", None) or "utf-8"
            text = text.encode(encoding, "replace").decode(encoding)
        self._try(lambda: self._stream.write(redact_urls(text)))
        return len(text)

    def flush(self) -> None:
        self._try(lambda: self._stream.flush())

    def _try(self, call: Callable[[], object]) -> None:
        if self._stream is None:  # the process was started with it closed
            return
        try:
            call()
        except OSError:
            with suppress(OSError):
                _discard(self._stream.fileno())


def _discard(descriptor: int) -> None:
    null = os.open(os.devnull, os.O_WRONLY)
    os.dup2(null, descriptor)
    os.close(null)
