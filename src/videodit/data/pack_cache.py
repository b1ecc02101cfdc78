"""The cache of tars that training packs when `data.train` names loose files.

Each tar lies in `packed/FIRST/COUNT-ALL/`, named by the digests of its first item and of all of
them. So any dataset that has those items in a row uses it again, wherever its folder now is.
"""

import fcntl
import os
import uuid
from collections.abc import Collection
from contextlib import suppress
from functools import partial
from itertools import chain
from pathlib import Path
from typing import IO

from videodit.core.checksums import checksum_of_file
from videodit.core.console import warn
from videodit.core.digest import digest_of
from videodit.core.limits import MAX_TEXT_BYTES
from videodit.core.storage import (
    cache_dir,
    discard,
    naming,
    remove_unfinished,
    scratch_name,
    take_lock,
    write_text,
)
from videodit.core.threads import map_in_threads
from videodit.core.version import __version__
from videodit.core.waiting import locked
from videodit.data.files import File
from videodit.data.layouts.dataset import Content, Dataset, Item, LayoutOptions, visible_files
from videodit.data.pack import SHARD_BYTES, pack_shard
from videodit.data.remote import cache_cap
from videodit.data.shards.writer import shard_name

_LEASES: dict[object, IO[str]] = {}
"""The lease of each source: a file, locked until exit, that lists the cached tars in use."""


def pack_into_cache(dataset: Dataset, source: str, options: LayoutOptions) -> list[File]:
    """Return a dataset's tars, having packed those that the cache lacks."""
    root, skips_uncaptioned = cache_dir("packed"), not options.allow_empty_captions
    common = (__version__, dataset.layout, dataset.has_captions, skips_uncaptioned)
    keys = list(map_in_threads(partial(_key_of, common), dataset.items))
    shelf_lock = partial(locked, root / ".lock", "tidying the cache")
    with shelf_lock():
        lease = (root / f".lease-{uuid.uuid4().hex}").open("a+")
        take_lock(lease, fcntl.LOCK_SH)
    if earlier := _LEASES.get((source, options)):
        earlier.close()
    _LEASES[source, options] = lease

    def name_of(first: int, count: int) -> str:
        # The next item counts too, since it decides where the tar ends.
        return f"{count}-{digest_of(keys[first : first + count + 1])}"

    shards, done = [], 0
    while done < len(keys):
        (versions := root / keys[done]).mkdir(exist_ok=True)
        with locked(versions / ".lock", f"packing {source}"):
            remove_unfinished(versions)
            with shelf_lock():
                found = (v for v in versions.glob("[0-9]*-*") if v.name == name_of(done, _count(v)))
                if folder := next(found, None):
                    print(folder.name, file=lease, flush=True)
            if folder and not _is_intact(folder):
                warn(f"the cache in {folder} has been changed or purged, so it is made again")
                discard(folder)
            if not (folder and folder.exists()):
                with shelf_lock():
                    _evict(root, spared=set(keys[done + 1 :]))
                (scratch := scratch_name(versions / "tar")).mkdir()
                with naming(root):
                    tar = scratch / shard_name(0)
                    _, count = pack_shard(dataset, done, tar, SHARD_BYTES, skips_uncaptioned)
                write_text(scratch / ".state", _state_of(scratch))
                with shelf_lock():
                    print(name_of(done, count), file=lease, flush=True)
                    folder = scratch.rename(versions / name_of(done, count))
        os.utime(folder)
        shards.append(File.at(folder / shard_name(0)))
        done += _count(folder)
    with shelf_lock():
        _evict(root)
    return shards


def _key_of(common: object, item: Item) -> str:
    """Return a digest of all that packing takes from an item, but for where its folder is."""

    def state(content: Content | None) -> object:
        if not isinstance(content, Path) or not content.exists():
            return str(content)
        files = visible_files(content) if content.is_dir() else [content]
        # The inode tells apart two datasets' files of one name, size and date.
        found = ((file.name, file.stat()) for file in files)
        return [(name, s.st_ino, s.st_size, s.st_mtime_ns, s.st_mode) for name, s in found]

    caption = item.caption
    text = (state(caption), _checksum(caption)) if isinstance(caption, Path) else caption
    extras = {role: list(map(state, files)) for role, files in item.extras.items()}
    facts = (item.name, item.columns, item.own, item.problem)
    return digest_of(common, facts, state(item.target), extras, text)


def _evict(root: Path, spared: Collection[str] = ()) -> None:
    """Delete the least recently used tars that no process reads, until the cache fits its cap.

    Those whose first item is among `spared` stay, since the caller may be about to use them.
    """
    own, in_use = {lease.name for lease in _LEASES.values()}, set[str]()
    for path in root.glob(".lease-*"):
        with path.open("a+", errors="replace") as lease:
            try:
                if str(path) not in own:
                    fcntl.flock(lease, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    path.unlink()
                    continue
            except OSError:  # its process lives, or else this file system cannot tell
                pass
            lease.seek(0)
            in_use.update(lease.read().split())
    sizes = {}
    for folder in root.glob("[!.]*/[!.]*"):
        with suppress(FileNotFoundError):  # another process is making it again
            size = sum(file.stat().st_size for file in folder.iterdir())
            sizes[folder.stat().st_mtime_ns, folder] = size
    excess = sum(sizes.values()) - cache_cap()
    for (_, folder), size in sorted(sizes.items()):
        if excess > 0 and folder.name not in in_use and folder.parent.name not in spared:
            discard(folder)
            excess -= size


def _count(folder: Path) -> int:
    return int(folder.name.partition("-")[0])


def _is_intact(folder: Path) -> bool:
    note = folder / ".state"
    return note.is_file() and note.read_bytes() == _state_of(folder).encode()


def stamp_of(dataset: Dataset) -> str:
    """Return a digest that changes when a caption or a file does. No file's contents are read."""

    def stamp(content: Content | str | None) -> object:
        if not isinstance(content, Path) or not content.exists():
            return None
        files = visible_files(content) if content.is_dir() else [content]
        # The mode counts, since a file that could not be read may be repaired by chmod alone.
        return [(s.st_size, s.st_mtime_ns, s.st_mode) for s in map(Path.stat, files)]

    stamps = []
    for item in dataset.items:
        files = [item.target, item.caption, *chain.from_iterable(item.extras.values())]
        own = [item.own] if item.own else []
        stamps.append(digest_of(item, [stamp(file) for file in files], *own))
    return digest_of(dataset.layout, dataset.has_captions, stamps)


def captions_of(dataset: Dataset) -> str:
    """Return a digest of the caption files' contents, since an edit can keep a file's stamp."""
    files = (item.caption for item in dataset.items if isinstance(item.caption, Path))
    return digest_of(list(map_in_threads(_checksum, filter(Path.is_file, files))))


def _checksum(caption: Path) -> str | None:
    with suppress(OSError):  # packing says why
        if caption.is_file() and caption.stat().st_size <= MAX_TEXT_BYTES:
            return checksum_of_file(caption)
    return None


def _state_of(copy: Path) -> str:
    """Return a digest that any write to a copy changes, even one that restores the file's date."""
    found = ((file.name, file.stat()) for file in sorted(copy.glob("[!.]*")))
    return digest_of([(name, status.st_size, status.st_ctime_ns) for name, status in found])
