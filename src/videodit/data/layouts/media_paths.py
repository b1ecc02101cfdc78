"""Resolving the media paths in a metadata file's rows, which may come from another machine."""

import re
import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from videodit.core.errors import UserError
from videodit.core.paths import exists

_ON_WINDOWS = re.compile(r"[A-Za-z]:/|//")
_NAMES_TRIED = 200


@dataclass(frozen=True)
class Base:
    """The folder at which a metadata file's relative paths start.

    All rows share it, so that none can resolve to a file of the same name in another folder.
    """

    folder: Path
    windows_depth: int = 1
    """How many leading parts of an absolute Windows path stand for `folder`."""

    def locate(self, written: str) -> Path | None:
        """Return the file that a path stands for, or None. Both Unicode normal forms are tried."""
        name = as_posix(written)
        if _ON_WINDOWS.match(name) and not exists(name):
            name = "/".join(_parts(name)[self.windows_depth :])
        spellings = [
            name,
            written.strip(),
            *(unicodedata.normalize(f, name) for f in ("NFC", "NFD")),
        ]
        return next(
            (self.folder / s for s in spellings if s and exists(str(self.folder / s))), None
        )

    def not_found(self, written: str) -> str:
        return (
            f"{as_posix(written)} is not found from {self.folder} (if paths start elsewhere, set "
            "data.root, or --root for `videodit pack`)"
        )


def as_posix(written: str) -> str:
    return re.sub(r"^(\./)+", "", written.strip().replace("\\", "/"))


def choose_base(names: Sequence[str], folders: Sequence[Path], root: Path | None = None) -> Base:
    """Return the first of `folders` under which most of the names exist. A `root` replaces them."""
    if root is not None and not root.is_dir():
        raise UserError(f"the root {root} is not a folder: check the path")
    names = names[:_NAMES_TRIED]
    deepest = max((len(_parts(n)) for n in map(as_posix, names) if _ON_WINDOWS.match(n)), default=2)
    bases = [
        Base(f, depth) for depth in range(1, max(2, deepest)) for f in ([root] if root else folders)
    ]
    return max(bases, key=lambda base: sum(base.locate(name) is not None for name in names))


def _parts(name: str) -> list[str]:
    return [part for part in name.split("/") if part]
