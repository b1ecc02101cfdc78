"""The cache of tars that training packs when `data.train` names loose files."""

import fcntl
from contextlib import suppress
from itertools import chain
from pathlib import Path
from typing import IO

from filelock import FileLock

from videodit.core.digest import digest_of
from videodit.core.storage import cache_dir, discard, remove_unfinished
from videodit.data.layouts.dataset import Content, Dataset, LayoutOptions, visible_files
from videodit.data.pack import pack
from videodit.data.shards.index import SHARD_FORMAT

# A shared lock on the copy that this process reads of each source, held until it exits.
_in_use: dict[Path, IO[str]] = {}


def pack_into_cache(
    dataset: Dataset, source: str, options: LayoutOptions, max_skip_share: float
) -> Path:
    """Return the folder of a dataset's tars, packing it again only if it has changed."""
    copies = cache_dir(f"packed/{digest_of(SHARD_FORMAT, source, options)}")
    out = copies / stamp_of(dataset)
    with FileLock(copies / ".lock"):
        if earlier := _in_use.pop(copies, None):
            earlier.close()
        remove_unfinished(copies)
        for copy in copies.glob("[!.]*"):
            if copy != out:
                _discard_if_unused(copy)
        if not out.exists():
            pack(dataset, source, out, options, max_skip_share)
        _in_use[copies] = (out / ".readers").open("a+")
        with suppress(OSError):  # where nothing can be locked, nothing is discarded either
            fcntl.flock(_in_use[copies], fcntl.LOCK_SH)
    return out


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
        stamps.append(digest_of(item, [stamp(file) for file in files]))
    return digest_of(dataset.layout, dataset.has_captions, stamps)


def _discard_if_unused(copy: Path) -> None:
    with suppress(OSError), (copy / ".readers").open("a+") as readers:
        fcntl.flock(readers, fcntl.LOCK_EX | fcntl.LOCK_NB)
        discard(copy)
