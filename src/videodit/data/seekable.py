"""The base class of read-only files whose bytes come from a tar member or a remote store."""

import io
import os


class SeekableReader(io.RawIOBase):
    """A file of known size. A subclass adds `readinto`, which reads at `_position` and moves it."""

    def __init__(self, size: int) -> None:
        self._size, self._position = size, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._position = max(0, (0, self._position, self._size)[whence] + offset)
        return self._position
