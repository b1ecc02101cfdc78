"""Packing a dataset in any known layout into indexed tars, on request or into the cache.

`layouts/detect.py` lists the samples, and `shards/tar.py` writes them. Files are copied as they
are, not re-encoded. `videodit pack` calls `pack`, and a run on loose files `pack_into_cache`.

Each cached tar lies in `packed/FIRST/COUNT-ALL/`, named by the digests of its first item and of all
of them. So any dataset that has those items in a row uses it again, wherever its folder now is.
"""

import os
import tempfile
import uuid
import zipfile
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain
from pathlib import Path
from typing import IO, BinaryIO, cast

from videodit.core.console import warn, with_progress
from videodit.core.errors import Unusable, UserError
from videodit.core.limits import MAX_MEDIA_BYTES, in_mib
from videodit.core.threads import map_in_threads
from videodit.core.version import __version__
from videodit.data.captions import caption_checksum, caption_text
from videodit.data.layouts.dataset import (
    Content,
    Dataset,
    Item,
    LayoutOptions,
    Slice,
    extension,
    in_natural_order,
    visible_files,
)
from videodit.data.rules import NO_CAPTION
from videodit.data.shards.index import PACKED, ShardIndex, Skip, index_beside
from videodit.data.shards.store import load_index
from videodit.data.shards.tar import ShardWriter, index_tar, read_caption, sample_key, shard_name
from videodit.data.source import check_skips
from videodit.files import outputs
from videodit.files.atomic import discard, naming, remove_unfinished, scratch_name, write_text
from videodit.files.cache import cache_dir
from videodit.files.checksums import digest_of
from videodit.files.locks import locked, take_lock
from videodit.files.read import File, window
from videodit.files.remote import cache_cap
from videodit.media.frames import MediaInfo
from videodit.media.read import FRAME_FOLDER_EXTENSION, IMAGE_EXTENSIONS, MEDIA_EXTENSIONS, probe

SHARD_BYTES = 2**30
_PINS: dict[object, IO[str]] = {}
"""The pins of each source: a file, locked until exit, that lists the cached tars in use."""


@dataclass(frozen=True)
class PackResult:
    """How many shards and samples `pack` wrote, and what it skipped."""

    shards: int
    samples: int
    skipped: list[Skip]


@dataclass(frozen=True)
class _Checked:
    item: Item
    caption: str
    info: MediaInfo | None


def pack(
    dataset: Dataset, source: str, out: Path, max_skip_share: float, shard_bytes: int = SHARD_BYTES
) -> PackResult:
    """Write `out/shard-000000.tar` and so on. The folder appears only when it is complete."""
    indexes, done, total = list[ShardIndex](), 0, len(dataset.items)
    with outputs.folder(out) as folder:
        while done < total:
            index, count = _pack_shard(
                dataset, done, folder / shard_name(len(indexes)), shard_bytes
            )
            indexes.append(index)
            done += count
        skipped = [skip for index in indexes for skip in index.skipped]
        check_skips(source, total, len(skipped), skipped, max_skip_share)
        first = replace(indexes[0], shards=len(indexes))
        index_beside(folder / shard_name(0)).write_text(first.dumps())
    return PackResult(len(indexes), total - len(skipped), skipped)


def _pack_shard(
    dataset: Dataset, first: int, tar: Path, limit: int, skips_uncaptioned: bool = False
) -> tuple[ShardIndex, int]:
    """Write a tar and its index, of the items from `first` on, until it holds `limit` bytes.

    Return the index, which lists the skipped items, and how many items were taken or skipped.
    """
    check = partial(_check, skips_uncaptioned and dataset.has_captions)
    items, probed, skipped, count = dataset.items[first:], {}, [], 0
    with ShardWriter(tar) as writer:
        for sample in with_progress(map_in_threads(check, items), len(items), "Packing"):
            if isinstance(sample, Skip):
                skipped.append(sample)
            elif writer.size and writer.size >= limit:
                break
            else:
                _write_sample(
                    writer, key := sample_key(first + count), sample, dataset.has_captions
                )
                if sample.info:
                    probed[key] = sample.info
            count += 1
    index = index_tar(File.at(tar), probed)
    index = replace(index, layout=PACKED + dataset.layout, skipped=index.skipped + skipped)
    index_beside(tar).write_text(index.dumps())
    return index, count


def _check(needs_caption: bool, item: Item) -> _Checked | Skip:
    """Read a sample's caption and probe its target, or return the reason to skip it."""
    try:
        if item.problem:
            raise Unusable(item.problem)
        caption = caption_text(item.caption)
        if needs_caption and not caption:
            raise Unusable(NO_CAPTION)
        for extra in chain.from_iterable(item.extras.values()):
            _check_file(extra)
        info = None
        if item.target is not None:
            with _open(item.target) as file:
                info = probe(file)
    except (Unusable, OSError) as reason:
        return Skip(item.name, str(reason))
    return _Checked(item, caption, info)


def _write_sample(writer: ShardWriter, key: str, sample: _Checked, has_captions: bool) -> None:
    item = sample.item
    members = {
        f"{extra}.{number}.{_extension(content)}": content
        for extra, contents in item.extras.items()
        for number, content in enumerate(contents)
    }
    if item.target is not None:
        kind = _extension(item.target)
        # Decoding goes by content, so any known extension will do for an unknown one.
        known = kind in (*MEDIA_EXTENSIONS, FRAME_FOLDER_EXTENSION)
        members = {kind if known else "mp4": item.target, **members}
    for name, content in members.items():
        with _open(content) as file:
            writer.add(key, name, file)
    facts = {
        "prompt_only": item.target is None,
        "caption_optional": not (sample.caption or has_captions),
        "columns": item.columns,
        "own": item.own,
    }
    writer.describe(key, item.name, sample.caption, {k: v for k, v in facts.items() if v})


def _extension(content: Content) -> str:
    if isinstance(content, Slice):
        return content.extension
    if content.is_dir():
        return FRAME_FOLDER_EXTENSION
    return extension(content) if extension(content).isalnum() else "bin"


def _check_file(content: Content) -> None:
    if isinstance(content, Slice):
        return
    if content.is_dir():
        _frames_in(content)
    elif not content.is_file():
        raise Unusable(f"{content} is not an ordinary file")
    elif (size := content.stat().st_size) > MAX_MEDIA_BYTES:
        raise Unusable(f"it holds {in_mib(size)}, over the limit of {in_mib(MAX_MEDIA_BYTES)}")


@contextmanager
def _open(content: Content) -> Iterator[BinaryIO]:
    """Open a file or a tar member, or zip a folder of frames into a temporary file."""
    _check_file(content)
    if isinstance(content, Slice):
        with content.file.open() as file:
            yield window(file, content.offset, content.size)
    elif content.is_dir():
        with tempfile.TemporaryFile() as zipped:
            with zipfile.ZipFile(zipped, "w") as archive:
                for frame in _frames_in(content):
                    archive.writestr(zipfile.ZipInfo(frame.name), frame.read_bytes())
            yield cast(BinaryIO, zipped)
    else:
        with content.open("rb") as file:
            yield file


def _frames_in(folder: Path) -> Sequence[Path]:
    images = [f for f in folder.iterdir() if extension(f) in IMAGE_EXTENSIONS and f.name[0] != "."]
    if not images:
        raise Unusable(f"the folder {folder} holds no frames")
    return in_natural_order(images)


def from_shards(shards: Sequence[File]) -> Dataset:
    """List the samples of existing tars as a dataset, to be packed again."""
    items, unused, layout, has_captions = [], [], "", False
    for shard in shards:
        index = load_index(shard)
        layout = layout or index.layout
        unused += index.unused
        items += [Item(skip.name, None, problem=skip.reason) for skip in index.skipped]
        with shard.open() as file:
            for entry in index.entries:
                if entry.kind not in ("media", "prompt"):
                    raise UserError(
                        f"{shard.location} is one of {index.layout}, which need no packing: "
                        "give them to data.train as they are"
                    )
                parts = defaultdict(list)
                for name, member in entry.members.items():
                    part = Slice(shard, member.offset, member.size, member.extension)
                    parts[name.split(".")[0]].append(part)
                parts.pop("caption", None)
                target = next(iter(parts.pop("target", [])), None)
                caption = read_caption(file, entry.members)
                items.append(Item(entry.name, target, caption, parts, own=entry.own))
                has_captions |= not entry.details.get("caption_optional")
    return Dataset(layout, items, has_captions, unused=unused)


def pack_into_cache(dataset: Dataset, source: str, options: LayoutOptions) -> list[File]:
    """Return a dataset's tars, having packed those that the cache lacks."""
    root, skips_uncaptioned = cache_dir("packed"), not options.allow_empty_captions
    common = (__version__, dataset.layout, dataset.has_captions, skips_uncaptioned)
    keys = list(map_in_threads(partial(_key_of, common), dataset.items))
    shelf_lock = partial(locked, root / ".lock", "tidying the cache")
    with shelf_lock():
        pins = (root / f".pins-{uuid.uuid4().hex}").open("a+")
        take_lock(pins, shared=True)
    if earlier := _PINS.get((source, options)):
        earlier.close()
    _PINS[source, options] = pins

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
                    print(folder.name, file=pins, flush=True)
            if folder and not (
                (note := folder / ".state").is_file()
                and note.read_bytes() == _state_of(folder).encode()
            ):
                warn(f"the cache in {folder} has been changed or purged, so it is made again")
                discard(folder)
            if not (folder and folder.exists()):
                with shelf_lock():
                    _evict(root, spared=set(keys[done + 1 :]))
                (scratch := scratch_name(versions / "tar")).mkdir()
                with naming(root):
                    tar = scratch / shard_name(0)
                    _, count = _pack_shard(dataset, done, tar, SHARD_BYTES, skips_uncaptioned)
                write_text(scratch / ".state", _state_of(scratch))
                with shelf_lock():
                    print(name_of(done, count), file=pins, flush=True)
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
    text = (state(caption), caption_checksum(caption)) if isinstance(caption, Path) else caption
    extras = {kind: list(map(state, files)) for kind, files in item.extras.items()}
    facts = (item.name, item.columns, item.own, item.problem)
    return digest_of(common, facts, state(item.target), extras, text)


def _evict(root: Path, spared: Collection[str] = ()) -> None:
    """Delete the least recently used tars that no process reads, until the cache fits its cap.

    Those whose first item is among `spared` stay, since the caller may be about to use them.
    """
    in_use = set[str]()
    for path in root.glob(".pins-*"):
        with path.open("a+", errors="replace") as pins:
            if take_lock(pins) == "taken":
                path.unlink()
            else:  # its process lives, or else this file system cannot tell
                pins.seek(0)
                in_use.update(pins.read().split())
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


def _state_of(copy: Path) -> str:
    """Return a digest that any write to a copy changes, even one that restores the file's date."""
    found = ((file.name, file.stat()) for file in sorted(copy.glob("[!.]*")))
    return digest_of([(name, status.st_size, status.st_ctime_ns) for name, status in found])
