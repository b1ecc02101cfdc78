"""Small results that are kept in the cache, and made again if they are missing or damaged."""

from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from videodit.core.errors import Damaged
from videodit.files.atomic import write_bytes, write_text
from videodit.files.checksums import checksum_of_file, seal, unseal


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
