"""Errors that the command line reports briefly, and keeping URLs' secrets out of text."""

import re
from collections.abc import Callable
from typing import Any, TypeVar, cast

T = TypeVar("T")

# A query ends with its word, at the `::` of a chained URL, at a brace that it did not open, or at
# a comma before another source. A sentence's punctuation after it is not part of it.
_QUERY = r"""(?:\{[^{}\s]*\}|,(?=[^\s/?]*[=&])|(?!::)[^\s,"'<>{}\\\x1b])+(?<![.:;)\]])"""
_HTTP_QUERY = re.compile(rf"""(https?://(?:(?!://)[^\s"?])*)\?{_QUERY}""", re.IGNORECASE)
_NAMED_QUERY = re.compile(rf"\?(?=[\w%.-]+=){_QUERY}")  # a bare `?` is a glob in an object store
_USER = re.compile(r"""(?<!\bhf)://[^\s/"]*@""")  # on the Hub, `@` comes before a revision

_NO_MEMORY = re.compile(
    "out of memory|OutOfMemoryError|MemoryError|(can't|Cannot) allocate memory|bad_alloc"
    "|ALLOC_FAILED|Failed to CUDA c?alloc"
)
"""How Python, torch, CUDA, cuBLAS, cuDNN and NCCL say that an allocation has failed."""


def with_texts(settings: Any, change: Callable[[str], str]) -> Any:
    """Return nested settings with `change` applied to each string value in them."""
    if isinstance(settings, dict):
        return {key: with_texts(value, change) for key, value in settings.items()}
    if type(settings) in (list, tuple):
        return type(settings)(with_texts(value, change) for value in settings)
    return change(settings) if isinstance(settings, str) else settings


def redact_urls(value: T) -> T:
    """Return a text, or nested settings, without the query and the user information of any URL.

    That is where signatures and passwords are. A text that has no URL stays as it is.
    """

    def redact(text: str) -> str:
        if "://" not in text:
            return text
        return _USER.sub("://", _NAMED_QUERY.sub("", _HTTP_QUERY.sub(r"\1", text)))

    return cast("T", with_texts(value, redact))


class _Redacted(Exception):
    """An error whose message holds no URL's signature, wherever it is shown."""

    def __init__(self, *args: object) -> None:
        super().__init__(*redact_urls(args))


class UserError(_Redacted, ValueError):
    """A mistake that the user can fix. The message names the key or file, and the fix."""


class RunError(_Redacted, RuntimeError):
    """A well-configured run that cannot go on, such as one whose loss is not finite."""


class Damaged(UserError):
    """A file that no longer holds what videodit wrote. The message names it."""

    location: str

    @classmethod
    def file(cls, location: object, fix: str = "restore it from a copy") -> "Damaged":
        error = cls(f"{location} is missing, cut short, damaged or changed: {fix}")
        error.location = str(location)
        return error


class Unusable(Exception):
    """A sample that must be skipped. The message is the reason, without the file's name."""


def first_line(error: BaseException) -> str:
    """Return the first line of a library's error, to quote as a reason."""
    return str(error).strip().partition("\n")[0] or type(error).__name__


def is_out_of_memory(error: BaseException) -> bool:
    """Return whether the host or a GPU has run out of memory, here or in a rank that reports it."""
    is_raised_so = isinstance(error, MemoryError | RuntimeError | OSError)
    return is_raised_so and bool(_NO_MEMORY.search(f"{type(error).__name__}: {error}"))


EXPECTED = (UserError, RunError, OSError)
"""The errors that can end a run without a bug in videodit."""
