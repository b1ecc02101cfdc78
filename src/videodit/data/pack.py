"""Packing a dataset in any known layout into indexed WebDataset tars.

`layouts/detect.py` lists the samples, and `shards/writer.py` writes them. Files are copied as they
are, not re-encoded. `videodit pack` calls `pack`, and `pack_cache.py` calls `pack_shard`.
"""

import tempfile
import zipfile
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain
from pathlib import Path
from typing import BinaryIO, cast

from videodit.core import outputs
from videodit.core.console import with_progress
from videodit.core.errors import Unusable, UserError
from videodit.core.limits import MAX_MEDIA_BYTES, in_mib
from videodit.core.threads import map_in_threads
from videodit.data.counts import check_skips
from videodit.data.files import File, window
from videodit.data.layouts.dataset import (
    Content,
    Dataset,
    Item,
    Slice,
    extension,
    in_natural_order,
)
from videodit.data.rules import NO_CAPTION
from videodit.data.shards.index import PACKED, ShardIndex, Skip, index_beside
from videodit.data.shards.store import load_index
from videodit.data.shards.tar import index_tar, read_caption
from videodit.data.shards.writer import ShardWriter, sample_key, shard_name
from videodit.data.text import caption_text
from videodit.media.frames import MediaInfo
from videodit.media.read import FRAME_FOLDER_EXTENSION, IMAGE_EXTENSIONS, MEDIA_EXTENSIONS, probe

SHARD_BYTES = 2**30


@dataclass(frozen=True)
class Packed:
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
) -> Packed:
    """Write `out/shard-000000.tar` and so on. The folder appears only when it is complete."""
    indexes, done, total = list[ShardIndex](), 0, len(dataset.items)
    with outputs.folder(out) as folder:
        while done < total:
            index, count = pack_shard(dataset, done, folder / shard_name(len(indexes)), shard_bytes)
            indexes.append(index)
            done += count
        skipped = [skip for index in indexes for skip in index.skipped]
        check_skips(source, total, len(skipped), skipped, max_skip_share)
        first = replace(indexes[0], shards=len(indexes))
        index_beside(folder / shard_name(0)).write_text(first.dumps())
    return Packed(len(indexes), total - len(skipped), skipped)


def pack_shard(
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
        f"{role}.{number}.{_extension(content)}": content
        for role, contents in item.extras.items()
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
                for role, member in entry.members.items():
                    part = Slice(shard, member.offset, member.size, member.extension)
                    parts[role.split(".")[0]].append(part)
                parts.pop("caption", None)
                target = next(iter(parts.pop("target", [])), None)
                caption = read_caption(file, entry.members)
                items.append(Item(entry.name, target, caption, parts, own=entry.own))
                has_captions |= not entry.details.get("caption_optional")
    return Dataset(layout, items, has_captions, unused=unused)
