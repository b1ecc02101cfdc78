"""Errors that the command line reports as a short message, without a traceback."""

import re

_NO_MEMORY = re.compile(
    "out of memory|OutOfMemoryError|MemoryError|(can't|Cannot) allocate memory|bad_alloc"
    "|ALLOC_FAILED|Failed to CUDA c?alloc"
)
"""How Python, torch, CUDA, cuBLAS, cuDNN and NCCL say that an allocation has failed."""


class _Redacted(Exception):
    """An error whose message holds no URL's signature, wherever it is shown."""

    def __init__(self, *args: object) -> None:
        from videodit.core.paths import redact_urls  # which imports this module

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
