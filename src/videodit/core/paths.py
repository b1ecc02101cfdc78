"""Paths from the config, made independent of the working directory."""

import os.path


def absolute(path: str) -> str:
    """Symbolic links are kept: their targets differ between the nodes of some clusters."""
    return os.path.abspath(os.path.expanduser(path))  # noqa: PTH100, PTH111


def exists(path: str) -> bool:
    """Unlike `Path.exists`, this does not raise on text that is too long to be a path."""
    return bool(path) and os.path.exists(absolute(path))  # noqa: PTH110


def absolute_if_present(path_or_id: str) -> str:
    return absolute(path_or_id) if exists(path_or_id) else path_or_id
