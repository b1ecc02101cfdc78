"""Finding the files that a metadata file names, wherever it was written."""

import re
import unicodedata
from collections.abc import Sequence
from pathlib import Path

from videodit.core.errors import UserError
from videodit.core.paths import exists

_ON_WINDOWS = re.compile(r"[A-Za-z]:/|//")
_NAMES_TRIED = 200


def as_posix(written: str) -> str:
    return re.sub(r"^(\./)+", "", written.strip().replace("\\", "/"))


def locate(written: str, base: Path) -> Path | None:
    name = as_posix(written)
    spellings = [name, written.strip(), *(unicodedata.normalize(f, name) for f in ("NFC", "NFD"))]
    if _ON_WINDOWS.match(name):
        # That drive is not here, so look for ever shorter tails of the path under the base.
        parts = [part for part in name.split("/")[1:] if part]
        spellings += ["/".join(parts[start:]) for start in range(len(parts))]
    return next((base / s for s in spellings if s and exists(str(base / s))), None)


def choose_base(names: Sequence[str], candidates: Sequence[Path], root: Path | None) -> Path:
    """`root` if given, or else the first candidate under which most of the names exist."""
    if root is not None:
        if not root.is_dir():
            raise UserError(f"the root {root} is not a folder: check the path")
        return root
    return max(candidates, key=lambda b: sum(bool(locate(n, b)) for n in names[:_NAMES_TRIED]))


def not_found(written: str, base: Path) -> str:
    return (
        f"{as_posix(written)} is not found from {base} (if paths start elsewhere, set data.root, "
        "or --root for `videodit pack`)"
    )
