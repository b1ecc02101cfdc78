"""Importing libraries that may be missing, or that are noisy."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec

from videodit.core.errors import UserError


def require(module: str, *, extra: str, needed_for: str) -> None:
    if find_spec(module) is None:
        raise UserError(
            f"{needed_for} needs the {module} package: "
            f"run pip install '.[{extra}]' in the videodit checkout"
        )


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
