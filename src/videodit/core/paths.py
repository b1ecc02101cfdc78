"""Paths from the config, made independent of the working directory."""

import os.path

from videodit.core.errors import UserError


def absolute(path: str) -> str:
    """Symbolic links are kept: their targets differ between the nodes of some clusters."""
    return os.path.abspath(os.path.expanduser(path))  # noqa: PTH100, PTH111


def location(path_or_url: str) -> str:
    """Of a run, a checkpoint or an export: an absolute path, or a URL in an object store."""
    protocol, separator, rest = path_or_url.partition("://")
    if not separator:
        return absolute(path_or_url)
    if protocol not in ("s3", "gs") or not rest.strip("/"):
        raise UserError(
            "is not a local path, s3://BUCKET/PATH or gs://BUCKET/PATH: use one of those"
        )
    return path_or_url.rstrip("/")


def exists(path: str) -> bool:
    """Unlike `Path.exists`, this does not raise on text that is too long to be a path."""
    return bool(path) and os.path.exists(absolute(path))  # noqa: PTH110


def absolute_if_present(path_or_id: str) -> str:
    return absolute(path_or_id) if exists(path_or_id) else path_or_id
