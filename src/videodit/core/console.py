"""The one console that all output goes through, so that it stays above a live progress bar."""

import os
import sys
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, TypeVar

from rich.console import Console
from rich.progress import track
from rich.text import Text

from videodit.core.streams import HarmlessStream

T = TypeVar("T")

SECONDS_BETWEEN_LINES = 30.0
"""How often progress is printed when the output is a log file."""


class _Console(Console):
    """Writes through a `HarmlessStream` in a Python session too, where no command has set one."""

    @property  # type: ignore[misc]
    def file(self) -> Any:
        return HarmlessStream(super().file)


# No markup and no wrapping, so that names and captions stay as they are and paths can be copied.
# A notebook gets plain lines: its kernel claims to be a terminal, and cannot redraw a bar.
console = _Console(
    markup=False,
    highlight=False,
    emoji=False,
    soft_wrap=True,
    force_jupyter=False,
    force_terminal=False if "JPY_PARENT_PID" in os.environ or "ipykernel" in sys.modules else None,
)


@contextmanager
def silenced(quiet: bool) -> Iterator[None]:
    """Print nothing if `quiet`, as on ranks that would only repeat what rank 0 prints."""
    before, console.quiet = console.quiet, quiet
    try:
        yield
    finally:
        console.quiet = before


def listed(words: Sequence[str]) -> str:
    """Join words as a sentence lists them, as in `a, b and c`."""
    return " and ".join(filter(None, [", ".join(words[:-1]), words[-1]]))


def warn(message: str) -> None:
    console.print(Text.assemble(("warning: ", "yellow"), message))


def print_rows(title: str, rows: Iterable[tuple[str, str]]) -> None:
    console.print(title, style="bold")
    for label, value in rows:
        console.print(Text.assemble((f"  {label:<11} ", "cyan"), value))


def print_table(title: str, header: list[str], rows: list[list[str]]) -> None:
    """Print a table whose cells are never wrapped or cut, so that paths can be copied."""
    widths = [max(map(len, column)) for column in zip(header, *rows, strict=True)]
    console.print(title, style="bold")
    for row in [header, *rows]:
        line = "  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True))
        console.print(f"  {line.rstrip()}", style="cyan" if row is header else None)


def format_duration(seconds: float) -> str:
    minutes, seconds = divmod(round(seconds), 60)
    hours, minutes = divmod(minutes, 60)
    return f"{hours}:{minutes:02d}:{seconds:02d}" if hours else f"{minutes}:{seconds:02d}"


def counted(number: int, noun: str) -> str:
    """Return a number with its noun, such as `1 clip` or `2,000 clips`."""
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def with_progress(items: Iterable[T], total: int, doing: str) -> Iterator[T]:
    """Yield the items, with a bar in a terminal or a plain line now and then in a log file."""
    if console.is_terminal and total > 1:
        yield from track(items, doing, total=total, console=console, transient=True)
        return
    printed = time.monotonic()
    for done, item in enumerate(items, start=1):
        yield item
        if time.monotonic() - printed > SECONDS_BETWEEN_LINES:
            console.print(f"{doing}: {done:,} of {total:,}")
            printed = time.monotonic()
