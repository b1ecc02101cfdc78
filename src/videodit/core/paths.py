"""Paths from the config, made independent of the working directory, and URLs without secrets."""

import os.path
import re
from collections.abc import Callable
from typing import Any, TypeVar, cast

from videodit.core.errors import UserError

T = TypeVar("T")

# A query ends with its word, at the `::` of a chained URL, at a brace that it did not open, or at
# a comma before another source. A sentence's punctuation after it is not part of it.
_QUERY = r"""(?:\{[^{}\s]*\}|,(?=[^\s/?]*[=&])|(?!::)[^\s,"'<>{}\\\x1b])+(?<![.:;)\]])"""
_HTTP_QUERY = re.compile(rf"""(https?://(?:(?!://)[^\s"?])*)\?{_QUERY}""", re.IGNORECASE)
_NAMED_QUERY = re.compile(rf"\?(?=[\w%.-]+=){_QUERY}")  # a bare `?` is a glob in an object store
_USER = re.compile(r"""(?<!\bhf)://[^\s/"]*@""")  # on the Hub, `@` comes before a revision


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


def with_texts(settings: Any, change: Callable[[str], str]) -> Any:
    """Return nested settings with `change` applied to each string value in them."""
    if isinstance(settings, dict):
        return {key: with_texts(value, change) for key, value in settings.items()}
    if type(settings) in (list, tuple):
        return type(settings)(with_texts(value, change) for value in settings)
    return change(settings) if isinstance(settings, str) else settings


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


def redact_urls(value: T) -> T:
    """Return a text, or nested settings, without the query and the user information of any URL.

    That is where signatures and passwords are. A text that has no URL stays as it is.
    """

    def redact(text: str) -> str:
        if "://" not in text:
            return text
        return _USER.sub("://", _NAMED_QUERY.sub("", _HTTP_QUERY.sub(r"\1", text)))

    return cast("T", with_texts(value, redact))
