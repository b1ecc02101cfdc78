"""Everything that the user reads is printed here, so that it stays above a live progress bar."""

from collections.abc import Iterable

from rich.console import Console
from rich.text import Text

# No markup and no wrapping, so that names and captions stay as they are and paths can be copied.
console = Console(markup=False, highlight=False, emoji=False, soft_wrap=True)


def warn(message: str) -> None:
    console.print(Text.assemble(("warning: ", "yellow"), message))


def print_rows(title: str, rows: Iterable[tuple[str, str]]) -> None:
    console.print(title, style="bold")
    for label, value in rows:
        console.print(Text.assemble((f"  {label:<12}", "cyan"), value))


def format_duration(seconds: float) -> str:
    minutes, seconds = divmod(round(seconds), 60)
    hours, minutes = divmod(minutes, 60)
    return f"{hours}:{minutes:02d}:{seconds:02d}" if hours else f"{minutes}:{seconds:02d}"


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"
