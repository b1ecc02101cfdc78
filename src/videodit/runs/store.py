"""A folder on a disk, or a prefix on s3:// or gs://, behind one interface."""

import re
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cache, partial
from operator import methodcaller
from pathlib import Path
from typing import Any, TypeVar

from videodit.core import storage
from videodit.core.digest import digest_of
from videodit.data.files import is_remote
from videodit.data.remote import with_retries

T = TypeVar("T")

_WORTH_RANGES = 16 * 2**20  # bytes; a smaller file arrives sooner whole than in many requests


@dataclass(frozen=True)
class Store:
    """A folder on a disk, and the base class of ObjectStore. A `name` is a relative path."""

    location: str

    @staticmethod
    def at(location: str | Path) -> "Store":
        """Return the store of the right kind for a path or a URL."""
        return (ObjectStore if is_remote(str(location)) else Store)(str(location))

    def __truediv__(self, name: str) -> "Store":
        return type(self)(f"{self.location}/{name}")

    def __str__(self) -> str:
        return self.location

    @property
    def name(self) -> str:
        return self.location.rpartition("/")[2]

    @property
    def parent(self) -> "Store":
        return type(self)(self.location.rpartition("/")[0] or "/")

    def is_same(self, other: "Store") -> bool:
        """Return whether both are the same folder, whatever links their paths go through."""
        return self == other or Path(self.location).resolve() == Path(other.location).resolve()

    def holds(self, other: "Store") -> bool:
        """Return whether `other` is this folder or lies inside it."""
        return Path(other.location).resolve().is_relative_to(Path(self.location).resolve())

    def is_file(self) -> bool:
        parent, _, name = self.location.rpartition("/")
        return not parent.endswith(":/") and type(self)(parent or "/").size(name) is not None

    def names(self) -> list[str]:
        """Return the sorted names of the files and folders directly inside."""
        path = Path(self.location)
        return sorted(child.name for child in path.iterdir()) if path.is_dir() else []

    def size(self, name: str) -> int | None:
        """Return a file's size in bytes, or None if there is no such file."""
        path = Path(self.location, name)
        return path.stat().st_size if path.is_file() else None

    def read(self, name: str) -> bytes | None:
        """Return a file's contents, or None if there is no such file."""
        try:
            return Path(self.location, name).read_bytes()
        except (FileNotFoundError, NotADirectoryError, IsADirectoryError):
            return None

    def read_range(self, name: str, start: int, stop: int) -> bytearray:
        data = bytearray(stop - start)
        with Path(self.location, name).open("rb") as file:
            file.seek(start)
            del data[file.readinto(data) :]
        return data

    def range_reader(self, name: str) -> Callable[[int, int], bytearray]:
        """Return a function from a start and a stop to those bytes, for many reads of a file."""
        return partial(self.read_range, name)

    def write(self, name: str, data: bytes) -> None:
        """Write a file atomically: a reader sees all of it or none."""
        with storage.atomic(Path(self.location, name)) as scratch:
            scratch.write_bytes(data)

    @contextmanager
    def creating(self, name: str) -> Iterator[Path]:
        """Yield a local path for a large file, which is safely stored by the end."""
        path = Path(self.location, name)
        path.parent.mkdir(parents=True, exist_ok=True)
        yield path
        storage.flush(path)
        storage.flush(path.parent)

    @contextmanager
    def replacing(self, marker: str) -> Iterator[Path]:
        """Yield a local folder to make, with the file `marker`, which then replaces this one."""
        with storage.atomic(Path(self.location)) as scratch:
            yield scratch

    @contextmanager
    def adding(self) -> Iterator[Path]:
        """Yield a local folder to make, whose files then move into this one, each of them whole."""
        scratch = storage.scratch_name(Path(self.location, "files"))
        scratch.mkdir(parents=True)
        try:
            yield scratch
            for file in scratch.iterdir():
                storage.flush(file)
                file.replace(scratch.with_name(file.name))
        finally:
            shutil.rmtree(scratch)

    def staging(self) -> "Store":
        """Return where several processes can write this folder's files, until `publish`."""
        return Store(str(storage.scratch_name(Path(self.location))))

    def publish(self, staging: "Store") -> None:
        """Make the files in `staging` this folder's."""
        staging.move(self)

    def move(self, to: "Store") -> None:
        parent = Path(to.location).parent
        parent.mkdir(parents=True, exist_ok=True)
        Path(self.location).rename(to.location)
        storage.flush(parent)

    def delete(self, marker: str | None = None) -> None:
        """Delete the folder. If that is cut short, what is left lacks the file `marker`."""
        if Path(self.location).exists():
            storage.discard(Path(self.location))

    def remove_unfinished(self, marker: str | None = None) -> None:
        """Clear what a killed writer left inside. Whole folders have the file `marker`."""
        storage.remove_unfinished(Path(self.location))


class ObjectStore(Store):
    """A prefix on s3:// or gs://.

    These have no rename. A folder counts once its marker file is there, so that is written last.
    """

    def names(self) -> list[str]:
        with suppress(FileNotFoundError):
            paths = self._ask(lambda store: store.ls(self.location, detail=False))
            prefix = f"{self.location.partition('://')[2]}/"
            inside = {
                path.removeprefix(prefix).strip("/") for path in paths if path.startswith(prefix)
            }
            return sorted(inside - {""})
        return []

    def size(self, name: str) -> int | None:
        with suppress(FileNotFoundError):
            info = self._ask(lambda store: store.info(f"{self}/{name}"))
            return info["size"] if info["type"] == "file" else None
        return None

    def read(self, name: str) -> bytes | None:
        with suppress(FileNotFoundError):
            return self._ask(lambda store: store.cat_file(f"{self}/{name}"))
        return None

    def read_range(self, name: str, start: int, stop: int) -> bytearray:
        return bytearray(self._ask(lambda s: s.cat_file(f"{self}/{name}", start=start, end=stop)))

    def range_reader(self, name: str) -> Callable[[int, int], bytearray]:
        if (size := self.size(name) or 0) > _WORTH_RANGES:
            return super().range_reader(name)
        whole = cache(partial(self.read_range, name, 0, size))
        return lambda start, stop: whole()[start:stop]

    def write(self, name: str, data: bytes) -> None:
        self._ask(lambda store: store.pipe_file(f"{self}/{name}", data), "written")

    @contextmanager
    def creating(self, name: str) -> Iterator[Path]:
        with _scratch(f"{self}/{name}") as scratch:
            yield scratch / "file"
            self._upload(scratch / "file", name)

    @contextmanager
    def replacing(self, marker: str) -> Iterator[Path]:
        with _scratch(self.location) as scratch:
            folder = scratch / "folder"
            yield folder
            self.delete(marker)
            files = [path for path in folder.rglob("*") if path.is_file()]
            for path in sorted(files, key=lambda path: path == folder / marker):
                self._upload(path, path.relative_to(folder).as_posix())

    @contextmanager
    def adding(self) -> Iterator[Path]:
        with _scratch(self.location) as scratch:
            yield scratch
            for file in scratch.iterdir():
                self._upload(file, file.name)

    def staging(self) -> Store:
        return self

    def publish(self, staging: Store) -> None:
        pass

    def move(self, to: Store) -> None:
        for name in self._files():
            self._ask(methodcaller("cp_file", f"{self}/{name}", f"{to}/{name}"), "copied")
        self.delete()

    def delete(self, marker: str | None = None) -> None:
        for name in sorted(self._files(), key=lambda name: name != marker):
            with suppress(FileNotFoundError):
                self._ask(methodcaller("rm_file", f"{self}/{name}".rstrip("/")), "deleted")

    def remove_unfinished(self, marker: str | None = None) -> None:
        if marker is None:
            return
        for name in self.names():
            if name.startswith("step-") and self.size(f"{name}/{marker}") is None:
                (self / name).delete()

    def _files(self) -> list[str]:
        prefix = self.location.partition("://")[2]
        found = self._ask(lambda store: store.find(self.location))
        return [path.removeprefix(prefix).lstrip("/") for path in found]

    def _upload(self, path: Path, name: str) -> None:
        self._ask(lambda store: store.put_file(str(path), f"{self}/{name}"), "written")

    def _ask(self, request: Callable[[Any], T], done: str = "read") -> T:
        def afresh(store: Any) -> T:
            store.invalidate_cache()  # other ranks write here too
            return request(store)

        return with_retries(self.location, afresh, done)


@contextmanager
def _scratch(url: str) -> Iterator[Path]:
    """Yield an empty local folder for an upload.

    It is the same at every step, so that the next save clears what a killed one left.
    """
    folder = storage.cache_dir("uploads") / digest_of(re.sub(r"/step-\d+/", "/", url))
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir()
    try:
        yield folder
    finally:
        shutil.rmtree(folder, ignore_errors=True)
