"""Packing a dataset in any known layout into indexed WebDataset tars.

`layouts/detect.py` lists the samples, and `shards/writer.py` writes them. Files are copied as they
are, not re-encoded. `videodit pack` calls this, and so does training, through `pack_cache.py`.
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
    LayoutOptions,
    Slice,
    extension,
    in_natural_order,
)
from videodit.data.rules import NO_CAPTION
from videodit.data.shards.index import PACKED, ShardIndex, Skip, index_beside
from videodit.data.shards.store import load_index
from videodit.data.shards.tar import index_tar, read_caption
from videodit.data.shards.writer import ShardWriter, sample_key, shard_name
from videodit.data.text import check_caption_size, decode_caption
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
    key: str
    item: Item
    caption: str
    info: MediaInfo | None


def pack(
    dataset: Dataset,
    source: str,
    out: Path,
    options: LayoutOptions,
    max_skip_share: float,
    shard_bytes: int = SHARD_BYTES,
) -> Packed:
    """Write `out/shard-000000.tar` and so on. The folder appears only when it is complete."""
    needs_captions = dataset.has_captions and not options.allow_empty_captions
    results = map_in_threads(partial(_check, needs_captions), enumerate(dataset.items))
    skipped: list[Skip] = []

    def usable() -> Iterator[_Checked]:
        for result in with_progress(results, len(dataset.items), "Packing"):
            if isinstance(result, Skip):
                skipped.append(result)
            else:
                yield result

    samples, shards = usable(), 0
    with outputs.folder(out) as folder:
        for first in samples:
            tar = folder / shard_name(shards)
            probed = _write_shard(tar, chain([first], samples), shard_bytes)
            index = replace(index_tar(File.at(tar), probed), layout=PACKED + dataset.layout)
            index_beside(tar).write_text(index.dumps())
            shards += 1
        check_skips(source, len(dataset.items), len(skipped), skipped, max_skip_share)
        # The skips travel with the last shard, so that every run on these tars reports them.
        index_beside(tar).write_text(replace(index, skipped=index.skipped + skipped).dumps())
        first_index = index_beside(folder / shard_name(0))
        head = ShardIndex.loads(first_index.read_bytes(), str(first_index))
        assert head is not None
        first_index.write_text(replace(head, shards=shards).dumps())
    return Packed(shards, len(dataset.items) - len(skipped), skipped)


def _check(needs_caption: bool, numbered: tuple[int, Item]) -> _Checked | Skip:
    """Read a sample's caption and probe its target, or return the reason to skip it."""
    number, item = numbered
    try:
        if item.problem:
            raise Unusable(item.problem)
        if isinstance(caption := item.caption, Path):
            check_caption_size(caption.stat().st_size)
            caption = decode_caption(caption.read_bytes())
        check_caption_size(len(caption.encode()))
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
    return _Checked(sample_key(number), item, caption, info)


def _write_shard(tar: Path, samples: Iterator[_Checked], limit: int) -> dict[str, MediaInfo]:
    """Take samples until the tar holds `limit` bytes, and return what is known of their targets."""
    probed = {}
    with ShardWriter(tar) as writer:
        for sample in samples:
            item, key = sample.item, sample.key
            members = {
                f"{role}.{number}.{_extension(content)}": content
                for role, contents in item.extras.items()
                for number, content in enumerate(contents)
            }
            if item.target is not None and sample.info is not None:
                probed[key], kind = sample.info, _extension(item.target)
                # Decoding goes by content, so any known extension will do for an unknown one.
                known = kind in (*MEDIA_EXTENSIONS, FRAME_FOLDER_EXTENSION)
                members = {kind if known else "mp4": item.target, **members}
            for name, content in members.items():
                with _open(content) as file:
                    writer.add(key, name, file)
            flags = {"prompt_only": item.target is None, "caption_optional": not sample.caption}
            facts = {**flags, "columns": item.columns, "own": item.own}
            record = {name: value for name, value in facts.items() if value}
            writer.describe(key, item.name, sample.caption, record)
            if writer.size >= limit:
                break
    return probed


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
