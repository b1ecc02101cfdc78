"""The package's version, and the guard for the format versions of the files that it writes."""

from pathlib import Path

from videodit.core.errors import UserError

__version__ = "0.2.0"


def check_format(found: int, supported: int, path: Path | str) -> None:
    """Refuse a file from a later release, which this one might misread."""
    if found > supported:
        raise UserError(
            f"{path} has format version {found}, and videodit {__version__} reads up to "
            f"{supported}: upgrade videodit"
        )
