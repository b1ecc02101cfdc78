"""Paths from the config, made independent of the working directory."""

import os.path
from collections.abc import Callable
from typing import Any

from videodit.core.errors import UserError, with_texts


def absolute(path: str) -> str:
    """Make a path absolute. Symbolic links are kept: their targets can differ between nodes."""
    return os.path.abspath(os.path.expanduser(path))  # noqa: PTH100, PTH111


def location(path_or_url: str) -> str:
    """Return where a run, checkpoint or export is: an absolute path, or an object store's URL."""
    protocol, separator, rest = path_or_url.partition("://")
    if not separator:
        return absolute(path_or_url)
    if protocol not in ("s3", "gs") or not rest.strip("/"):
        raise UserError(
            "is not a local path, s3://BUCKET/PATH or gs://BUCKET/PATH: use one of those"
        )
    return path_or_url.rstrip("/")


def exists(path: str) -> bool:
    """Return whether a path exists. Unlike `Path.exists`, it does not raise on overlong text."""
    return bool(path) and os.path.exists(absolute(path))  # noqa: PTH110


def absolute_if_present(path_or_id: str) -> str:
    """Make the text absolute if it names a file or folder, and leave a Hub id as it is."""
    return absolute(path_or_id) if exists(path_or_id) else path_or_id


def rebased(path: str, old: str, new: str) -> str:
    """Return the path that lies as far from the folder `new` as `path` lies from `old`."""
    return os.path.normpath(f"{new}/{os.path.relpath(path, old)}")


def with_paths(settings: Any, change: Callable[[str], str]) -> Any:
    """Return nested settings with `change` applied to each absolute path in them."""
    return with_texts(settings, lambda text: change(text) if text[:1] == "/" else text)


def paths_in(settings: Any) -> list[str]:
    """Return the absolute paths in nested settings, in order."""
    found: list[str] = []

    def note(path: str) -> str:
        found.append(path)
        return path

    with_paths(settings, note)
    return found
