"""Importing libraries that may be missing, or that are noisy."""

import logging
import os
import re
import shlex
import sys
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from importlib.metadata import PackageNotFoundError, requires
from importlib.util import find_spec
from pathlib import Path

from videodit.core.errors import UserError


def require(module: str, *, extra: str, needed_for: str) -> None:
    """Raise UserError, with the command that installs it, if an optional module is missing."""
    if find_spec(module) is None:
        raise UserError(f"{needed_for} needs the {module} package: {install_hint(extra)}")


def install_hint(extra: str) -> str:
    """Return how to install an extra: first by its packages' names, which needs no checkout."""
    in_checkout = f"pip install '.[{extra}]' in the videodit checkout"
    if not (packages := extras().get(extra)):
        return f"run {in_checkout}"
    return f"run {shlex.join(['pip', 'install', *packages])}, or {in_checkout}"


def extras() -> dict[str, list[str]]:
    """Return the requirements of each of videodit's extras."""
    found = defaultdict(list)
    lines = None
    with suppress(PackageNotFoundError):  # it may run from a checkout that was never installed
        lines = requires("videodit")
    for line in lines or ():
        requirement, _, marker = line.partition(";")
        if extra := re.search(r"extra == .([\w-]+)", marker):
            found[extra[1]].append(requirement.strip())
    return found


@contextmanager
def quiet_import() -> Iterator[None]:
    """Drop what is logged while importing torchao, which diffusers does if it is installed.

    On a CPU build of torch it reports CUDA libraries that it cannot load, and that we never use.
    """
    before = logging.root.manager.disable
    logging.disable(logging.WARNING)
    try:
        yield
    finally:
        logging.disable(before)


def quiet_profiler() -> None:
    """Stop the profiler printing a line at each start and stop. Call it before the first use."""
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")


def make_importable(folders: Iterable[Path]) -> None:
    """Add folders to `sys.path` for a user's `_target_`: last, so that they shadow no library."""
    sys.path += [name for name in map(str, folders) if name not in sys.path]
