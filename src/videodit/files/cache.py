"""The cache's folder, and results in it that are made again if they are missing or damaged."""

import os
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from videodit.core.errors import Damaged
from videodit.files.atomic import write_bytes, write_text
from videodit.files.checksums import checksum_of_file, seal, unseal


def cache_root() -> Path:
    """Return $VIDEODIT_CACHE, or else ~/.cache/videodit."""
    home = os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache"
    return Path(os.environ.get("VIDEODIT_CACHE") or Path(home, "videodit")).absolute()


def cache_dir(purpose: str) -> Path:
    """Return a folder for files that can be rebuilt."""
    (folder := cache_root() / purpose).mkdir(parents=True, exist_ok=True)
    return folder


def cached_json(path: Path, compute: Callable[[], Any]) -> Any:
    """Return the value that is kept at `path`, or else compute and keep it. It must suit JSON."""
    with suppress(FileNotFoundError, Damaged):
        return unseal(path.read_bytes(), path)["value"]
    write_bytes(path, sealed := seal({"value": compute()}))
    return unseal(sealed, path)["value"]


def cached_file(path: Path, write: Callable[[Path], object]) -> Path:
    """Return `path`, having called `write` on it unless it is there with its checksum."""
    note = path.with_name(f".{path.name}.checksum")
    if not (
        path.is_file() and note.is_file() and note.read_bytes() == checksum_of_file(path).encode()
    ):
        write(path)
        write_text(note, checksum_of_file(path))
    return path
