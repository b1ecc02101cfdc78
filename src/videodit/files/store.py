"""A folder on a disk, or a prefix on s3:// or gs://, behind one interface."""

import re
import shutil
from collections.abc import Callable, Collection, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from dataclasses import dataclass
from functools import cache, partial
from operator import methodcaller
from pathlib import Path
from typing import Any, TypeVar

from videodit.files import atomic, inventory, outputs
from videodit.files.cache import cache_dir
from videodit.files.checksums import checksum_of, digest_of
from videodit.files.locks import take_lock
from videodit.files.read import is_remote
from videodit.files.remote import with_retries

T = TypeVar("T")

Check = Callable[[], None]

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
    def path_or_url(self) -> Path | str:
        """The location as users are given it: a `Path`, or the URL of an object store."""
        return self.location if is_remote(self.location) else Path(self.location)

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

    def files(self) -> list[str]:
        """Return the relative paths of the files at any depth."""
        return atomic.files_in(Path(self.location))

    def is_empty(self) -> bool:
        """Return whether nothing is here, or only a folder that could take an output."""
        return not Path(self.location).exists() or outputs.is_empty(Path(self.location))

    def settle(self) -> None:
        """Finish the writing of an output here, if a kill cut it short at its very end."""
        outputs.settle(Path(self.location))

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
        return atomic.read_range(Path(self.location, name), start, stop)

    def range_reader(self, name: str) -> Callable[[int, int], bytearray]:
        """Return a function from a start and a stop to those bytes, for many reads of a file."""
        return partial(self.read_range, name)

    def write(self, name: str, data: bytes) -> None:
        """Write a file atomically: a reader sees all of it or none."""
        atomic.write_bytes(Path(self.location, name), data)

    @contextmanager
    def creating(self, name: str) -> Iterator[Path]:
        """Yield a local path for a large file, which is safely stored by the end."""
        path = Path(self.location, name)
        path.parent.mkdir(parents=True, exist_ok=True)
        with atomic.naming(path):
            yield path
            atomic.flush(path)
            atomic.flush(path.parent)

    def replacing(self, marker: str, check: Check = lambda: None) -> AbstractContextManager[Path]:
        """Yield an empty local folder, whose files then replace those that videodit wrote here.

        One of them is `marker`, which gets their list. `check` runs first, and may refuse.
        """
        return outputs.folder(Path(self.location), marker, check)

    def adding(
        self, name: str, may_replace: Callable[[Path], bool], check: Check = lambda: None
    ) -> AbstractContextManager[Path]:
        """Yield an empty local folder for the file `name` and any others, which then move here."""
        return outputs.files(Path(self.location, name), may_replace, check)

    @contextmanager
    def locking(self, name: str, shared: bool) -> Iterator[bool]:
        """Lock a file, and yield False if another's lock is in the way. It may lock nothing."""
        with ExitStack() as stack:
            is_free = True
            with suppress(OSError):  # there is no such file on a disk
                file = stack.enter_context(
                    Path(self.location, name).open("rb" if shared else "rb+")
                )
                is_free = take_lock(file, shared) != "busy"
            yield is_free

    def staging(self) -> "Store":
        """Return where several processes can write this folder's files, until `publish`."""
        return Store(str(atomic.scratch_name(Path(self.location))))

    def publish(self, staging: "Store") -> None:
        """Make the files in `staging` this folder's, beside any that it has."""
        if self.names():
            outputs.move_in(Path(staging.location), Path(self.location))
            staging.delete(())
        else:
            staging.move(self)

    def move(self, to: "Store") -> None:
        parent = Path(to.location).parent
        parent.mkdir(parents=True, exist_ok=True)
        Path(self.location).rename(to.location)
        atomic.flush(parent)

    def delete(self, names: Collection[str]) -> None:
        """Delete these files in their order, and the folder unless it holds any other."""
        path = Path(self.location)
        if not set(self.files()) <= set(names):
            atomic.remove_files(path, names)
        elif path.exists():
            atomic.discard(path)

    def remove(self, name: str) -> None:
        Path(self.location, name).unlink(missing_ok=True)

    def remove_unfinished(self) -> None:
        """Clear what a killed writer left inside."""
        atomic.remove_unfinished(Path(self.location))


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

    def files(self) -> list[str]:
        prefix = f"{self.location.partition('://')[2]}/"
        found = self._ask(lambda store: store.find(self.location))
        return [path.removeprefix(prefix) for path in found if path.startswith(prefix)]

    def is_empty(self) -> bool:
        return not self.names() and not self.is_file()

    def settle(self) -> None:
        pass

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
    def replacing(self, marker: str, check: Check = lambda: None) -> Iterator[Path]:
        def read(name: str) -> bytes:
            return self.read(name) or b""

        check()
        with _scratch(self.location) as folder:
            yield folder
            inventory.add_list(folder, marker)
            earlier = inventory.own_files(self.files(), read, marker)
            edited = {
                name
                for name, checksum in earlier.items()
                if name.endswith(".md") and checksum != checksum_of(read(name))
            }
            self.delete(sorted(earlier.keys() - edited, key=lambda name: name != marker))
            for name in sorted({*atomic.files_in(folder)} - edited, key=lambda n: n == marker):
                self._upload(folder / name, name)

    @contextmanager
    def adding(
        self, name: str, may_replace: Callable[[Path], bool], check: Check = lambda: None
    ) -> Iterator[Path]:
        check()
        with _scratch(f"{self}/{name}") as folder:
            yield folder
            for each in atomic.files_in(folder):
                self._upload(folder / each, each)

    def staging(self) -> Store:
        return self

    def publish(self, staging: Store) -> None:
        pass

    def move(self, to: Store) -> None:
        for name in (names := self.files()):
            self._ask(methodcaller("cp_file", f"{self}/{name}", f"{to}/{name}"), "copied")
        self.delete(names)

    def delete(self, names: Collection[str]) -> None:
        for name in names:
            self.remove(name)

    def remove(self, name: str) -> None:
        with suppress(FileNotFoundError):
            self._ask(methodcaller("rm_file", f"{self}/{name}"), "deleted")

    def remove_unfinished(self) -> None:
        pass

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
    folder = cache_dir("uploads") / digest_of(re.sub(r"/step-\d+/", "/", url))
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir()
    try:
        yield folder
    finally:
        shutil.rmtree(folder, ignore_errors=True)
