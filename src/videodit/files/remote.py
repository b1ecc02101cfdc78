"""Files on s3://, gs://, hf:// and https://, read in blocks through a size-capped local cache."""

import io
import math
import os
import re
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar
from urllib.parse import parse_qsl

from videodit.core.errors import RunError, UserError, redact_urls
from videodit.core.imports import install_hint
from videodit.core.waiting import Abandoned, waiting_for
from videodit.files.atomic import naming
from videodit.files.cache import cache_dir
from videodit.files.checksums import digest_of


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


BLOCK_BYTES = 8 * 2**20
RETRY_DELAYS = (0.5, 1, 2, 4, 8, 16, 32)  # seconds

_SIGNING = re.compile(
    r"x-amz-.*|x-goog-.*|.*(signature|token|accesskeyid|accessid)|expires|policy|key-pair-id|keyname"
    r"|sig|s[eiprstv]|sip|spr|srt|sk(oid|tid|[tesv])",
    re.IGNORECASE,
)
"""The parameters with which S3, Google Cloud, CloudFront and Azure sign a URL."""
_RESERVED_SHARE = 0.005
"""How much more of the cache a process frees than it needs, since listing thousands is slow."""
_reserved: dict[tuple[Path, float], float] = {}

T = TypeVar("T")


def key_of(location: str, size: int, stamp: str) -> str:
    """Return a digest of one version of a file, without what signs its URL.

    The rest of a query counts, since it may be all that tells two files apart.
    """
    query = parse_qsl(location.partition("?")[2]) if location.startswith("http") else []
    naming = [pair for pair in query if not _SIGNING.fullmatch(pair[0])]
    return digest_of(redact_urls(location), size, stamp, *naming)


def filesystem(url: str) -> Any:
    """Return fsspec's file system for a URL.

    Endpoints and keys come from the environment, so that they never reach a saved config.
    """
    import fsspec

    protocol = url.partition("://")[0]
    try:
        return fsspec.filesystem(protocol)
    except ImportError as error:
        extra = "gcs" if protocol in ("gs", "gcs") else "s3"
        fix = install_hint(extra)
        raise UserError(f"{url} needs a package that is missing ({error}): {fix}") from None
    except ValueError:
        raise UserError(f"{url} has no known protocol: use s3, gs, hf or https") from None


def with_retries(url: str, request: Callable[[Any], T], done: str = "read") -> T:
    """Call `request` with the URL's file system, and retry failures that may pass.

    A missing file raises FileNotFoundError at once. `done` is the verb for the messages.
    """
    delays = iter(RETRY_DELAYS)
    while True:
        store = filesystem(url)
        try:
            with waiting_for(redact_urls(url), patience=math.inf):
                return request(store)
        except Abandoned:
            raise
        except Exception as error:  # each store's client has its own
            # fsspec's HTTP file system reports any failure as a missing file, with the real cause.
            cause = error.__cause__ if url.startswith("http") and error.__cause__ else error
            status = getattr(cause, "status", None)
            if isinstance(cause, FileNotFoundError) or status == 404:
                raise FileNotFoundError(redact_urls(url)) from None
            refused = isinstance(cause, PermissionError) or "Credentials" in type(cause).__name__
            if refused or status in (400, 401, 403):
                raise UserError(
                    f"{url} cannot be {done} ({cause}): check the credentials"
                ) from None
            if (delay := next(delays, None)) is None:
                raise RunError(
                    f"{url} could not be {done} in {len(RETRY_DELAYS) + 1} tries ({cause!r}): "
                    "run the same command again once it is reachable"
                ) from None
            time.sleep(delay)


class RemoteFile(SeekableReader):
    """A read-only, seekable remote file. A new `stamp` retires the blocks cached under the old."""

    def __init__(self, url: str, size: int, stamp: str) -> None:
        super().__init__(size)
        self._url, self._key = url, digest_of(key_of(url, size, stamp), BLOCK_BYTES)
        self._folder = cache_dir("remote")

    def readinto(self, buffer: Any) -> int:
        number, offset = divmod(self._position, BLOCK_BYTES)
        count = min(len(buffer), BLOCK_BYTES - offset, self._size - self._position)
        if count <= 0:
            return 0
        data: bytes | memoryview = b""
        with suppress(FileNotFoundError), self._path(number).open("rb", buffering=0) as block:
            os.utime(block.fileno())
            data = os.pread(block.fileno(), count, offset)
        if len(data) != count:  # the block was evicted, or cut short by a crash
            data = self._fetch(number)[offset:][:count]
        buffer[:count] = data
        self._position += count
        return count

    def forget(self) -> None:
        for block in self._folder.glob(f"{self._key}-*"):
            block.unlink(missing_ok=True)

    def _fetch(self, number: int) -> memoryview:
        start = number * BLOCK_BYTES
        end = min(start + BLOCK_BYTES, self._size)

        def request(store: Any) -> memoryview:
            data = memoryview(store.cat_file(self._url, start=start, end=end))
            if len(data) not in (end - start, self._size):
                raise OSError(f"{len(data)} of {end - start} bytes arrived")
            return data

        data = with_retries(self._url, request)
        if len(data) > end - start:  # the server ignores ranges, so keep all that it sent
            for first in range(0, self._size, BLOCK_BYTES):
                self._store(first // BLOCK_BYTES, data[first : first + BLOCK_BYTES])
            return data[start:end]
        self._store(number, data)
        return data

    def _store(self, number: int, data: memoryview) -> None:
        if _make_room(self._folder, len(data)):
            scratch = self._folder / f"{self._key}.{os.getpid()}.{id(self)}"
            with naming(self._folder):
                scratch.write_bytes(data)
            with suppress(FileNotFoundError):
                scratch.replace(self._path(number))

    def _path(self, number: int) -> Path:
        return self._folder / f"{self._key}-{number}"


def cache_cap() -> float:
    """Return the bytes that remote blocks may take of the cache, and packed tars as many again."""
    setting = os.environ.get("VIDEODIT_CACHE_GB", "50")
    try:
        return float(setting) * 1e9
    except ValueError:
        raise UserError(f"VIDEODIT_CACHE_GB={setting} should be a number, such as 50") from None


def _make_room(folder: Path, wanted: int) -> bool:
    """Evict the least recently used blocks, and return whether `wanted` bytes fit the cap."""
    cap = cache_cap()
    if (left := _reserved.get((folder, cap), 0) - wanted) >= 0:
        _reserved[folder, cap] = left
        return True
    room, blocks = cap - wanted, []
    _reserved[folder, cap] = max(0, min(room, cap * _RESERVED_SHARE))
    room -= _reserved[folder, cap]
    for entry in os.scandir(folder):
        with suppress(FileNotFoundError):
            blocks.append((entry.stat().st_mtime_ns, entry.stat().st_size, entry.path))
    used = sum(size for _, size, _ in blocks)
    for _, size, path in sorted(blocks):
        if used <= room:
            break
        Path(path).unlink(missing_ok=True)
        used -= size
    return room >= 0
