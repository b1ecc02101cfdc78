"""Errors that the command line reports as a short message, without a traceback."""


class UserError(ValueError):
    """A mistake that the user can fix. The message names the key or file, and the fix."""


class RunError(RuntimeError):
    """A well-configured run that cannot go on, such as one whose loss is not finite."""


class Unusable(Exception):
    """A sample that must be skipped. The message is the reason, without the file's name."""


def first_line(error: BaseException) -> str:
    """Return the first line of a library's error, to quote as a reason."""
    return str(error).strip().partition("\n")[0] or type(error).__name__


EXPECTED = (UserError, RunError, OSError)
"""The errors that can end a run without a bug in videodit."""
