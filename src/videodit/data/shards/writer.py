"""Writing a WebDataset tar.

It uses tarfile, since webdataset's writer needs each video whole in memory.
"""

import io
import os
import tarfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any, BinaryIO

from videodit.core.checksums import seal
from videodit.data.shards.index import SHARD_FORMAT

OWN_SHARD = r"shard-(\d{6,})\.tar"
"""Matches what `shard_name` returns."""


class ShardWriter:
    """A tar that is being written, one member at a time."""

    def __init__(self, path: Path) -> None:
        self._archive = tarfile.open(path, "w", copybufsize=2**20)  # type: ignore[call-overload] # noqa: SIM115

    def __enter__(self) -> "ShardWriter":
        return self

    def __exit__(self, *details: object) -> None:
        self._archive.close()

    @property
    def size(self) -> int:
        return self._archive.offset

    def add(self, key: str, extension: str, content: bytes | BinaryIO) -> None:
        file = io.BytesIO(content) if isinstance(content, bytes) else content
        info = tarfile.TarInfo(f"{key}.{extension}")
        info.size = file.seek(0, os.SEEK_END)
        file.seek(0)
        self._archive.addfile(info, file)

    def describe(self, key: str, name: str, caption: str, record: Mapping[str, Any]) -> None:
        """Add the caption and the JSON record, which every sample of ours has."""
        self.add(key, "txt", caption.encode())
        described = {"videodit_format": SHARD_FORMAT, "name": name, **record}
        self.add(key, "json", seal(described))


def sample_key(number: int) -> str:
    """Return a sample's key. It is a number, since WebDataset would cut a name at its first dot."""
    return f"{number:09d}"


def shard_name(number: int) -> str:
    return f"shard-{number:06d}.tar"
