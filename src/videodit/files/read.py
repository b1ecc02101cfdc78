"""Local and remote files behind one interface."""

import io
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, BinaryIO, cast

from videodit.core.errors import UserError
from videodit.files.remote import RemoteFile, SeekableReader, key_of, with_retries

_VERSION_FIELDS = ("ETag", "etag", "generation", "blob_id", "Last-Modified", "mtime")


def is_remote(location: str) -> bool:
    return "://" in location


@dataclass(frozen=True)
class File:
    """A local path or a URL, with the size and version that it had when it was found."""

    location: str
    size: int
    stamp: str
    """The modification time, or the store's version tag: it changes when the file does."""

    @classmethod
    def at(cls, location: str | Path) -> "File":
        """Look up the file at a path or URL, or raise FileNotFoundError."""
        location = str(location)
        if not is_remote(location):
            status = Path(location).stat()
            return cls(location, status.st_size, str(status.st_mtime_ns))
        return cls.described(location, with_retries(location, lambda store: store.info(location)))

    @classmethod
    def described(cls, url: str, info: dict[str, Any]) -> "File":
        """Make a `File` from fsspec's `info` about a URL."""
        if info["size"] is None:
            raise UserError(f"the server does not tell the size of {url}: download it first")
        return cls(
            url, info["size"], next((str(info[k]) for k in _VERSION_FIELDS if k in info), "")
        )

    @cached_property
    def key(self) -> str:
        """A digest of this version of the file, which stays the same if its URL is signed anew."""
        return key_of(self.location, self.size, self.stamp)

    @property
    def name(self) -> str:
        return self._path.rpartition("/")[2]

    def sibling(self, name: str) -> str:
        return f"{self._path.rpartition('/')[0]}/{name}"

    def open(self) -> BinaryIO:
        if is_remote(self.location):
            return cast(
                BinaryIO, io.BufferedReader(RemoteFile(self.location, self.size, self.stamp))
            )
        return open(self.location, "rb")  # noqa: PTH123 (once for each sample, so no Path is built)

    def has_changed(self) -> bool:
        """Return whether a local file has been written to since it was found."""
        return not is_remote(self.location) and File.at(self.location) != self

    def forget(self) -> None:
        """Drop what the cache holds of a remote file."""
        if is_remote(self.location):
            RemoteFile(self.location, self.size, self.stamp).forget()

    @property
    def _path(self) -> str:
        """The location without a signed URL's query."""
        return (
            self.location.partition("?")[0] if self.location.startswith("http") else self.location
        )


def read_if_present(location: str) -> bytes | None:
    try:
        if is_remote(location):
            return with_retries(location, lambda store: store.cat_file(location))
        return Path(location).read_bytes()
    except (FileNotFoundError, UserError):  # a store may answer "forbidden" for what is not there
        return None


class Window(SeekableReader):
    """A stretch of an open file as a file of its own, so that a long video is never read whole."""

    def __init__(self, file: BinaryIO, offset: int, size: int) -> None:
        super().__init__(size)
        self._file, self._offset = file, offset

    def readinto(self, buffer: Any) -> int:
        self._file.seek(self._offset + self._position)
        wanted = memoryview(buffer).cast("B")[: max(0, self._size - self._position)]
        count = cast(Any, self._file).readinto(wanted)
        self._position += count
        return count


def window(file: BinaryIO, offset: int, size: int) -> BinaryIO:
    return cast(BinaryIO, Window(file, offset, size))
