"""The cache of tars that training packs when `data.train` names loose files."""

import fcntl
from contextlib import suppress
from itertools import chain
from pathlib import Path
from typing import IO

from videodit.core import outputs
from videodit.core.checksums import checksum_of_file
from videodit.core.console import warn
from videodit.core.digest import digest_of
from videodit.core.limits import MAX_TEXT_BYTES
from videodit.core.storage import cache_dir, discard, remove_unfinished, write_text
from videodit.core.threads import map_in_threads
from videodit.core.waiting import locked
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
    out = copies / digest_of(stamp_of(dataset), captions_of(dataset))
    note = copies / f".{out.name}.state"
    with locked(copies / ".lock", f"packing {source}"):
        if earlier := _in_use.pop(copies, None):
            earlier.close()
        remove_unfinished(copies)
        outputs.clear_leftovers(copies)
        for copy in copies.glob("[!.]*"):
            if copy != out:
                _discard_if_unused(copy)
        if not (note.is_file() and note.read_bytes() == _state_of(out).encode()):
            if out.exists():
                warn(f"the cache in {out} has been changed or purged, so it is made again")
                discard(out)
            pack(dataset, source, out, options, max_skip_share)
            write_text(note, _state_of(out))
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
        own = [item.own] if item.own else []
        stamps.append(digest_of(item, [stamp(file) for file in files], *own))
    return digest_of(dataset.layout, dataset.has_captions, stamps)


def captions_of(dataset: Dataset) -> str:
    """Return a digest of the caption files' contents, since an edit can keep a file's stamp."""

    def read(file: Path) -> str | None:
        with suppress(OSError):  # packing says why
            return checksum_of_file(file) if file.stat().st_size <= MAX_TEXT_BYTES else None
        return None

    files = (item.caption for item in dataset.items if isinstance(item.caption, Path))
    return digest_of(list(map_in_threads(read, filter(Path.is_file, files))))


def _state_of(copy: Path) -> str:
    """Return a digest that any write to a copy changes, even one that restores the file's date."""
    found = ((file.name, file.stat()) for file in sorted(copy.glob("[!.]*")))
    return digest_of([(name, status.st_size, status.st_ctime_ns) for name, status in found])


def _discard_if_unused(copy: Path) -> None:
    with suppress(OSError), (copy / ".readers").open("a+") as readers:
        fcntl.flock(readers, fcntl.LOCK_EX | fcntl.LOCK_NB)
        discard(copy)
        copy.with_name(f".{copy.name}.state").unlink()
