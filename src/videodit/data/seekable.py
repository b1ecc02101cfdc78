"""The part of a read-only file that does not depend on where its bytes come from."""

import io
import os


class SeekableReader(io.RawIOBase):
    """A subclass adds `readinto`, which reads from `_position` and advances it."""

    def __init__(self, size: int) -> None:
        self._size, self._position = size, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._position = max(0, (0, self._position, self._size)[whence] + offset)
        return self._position
