"""Clips and captions to indexed WebDataset tars. Videos are copied as they are, not re-encoded."""

import hashlib
import json
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import chain
from pathlib import Path
from typing import Any

from filelock import FileLock
from rich.progress import track

from videodit.core.console import console
from videodit.core.errors import UserError
from videodit.core.storage import atomic, cache_dir
from videodit.data.captions import UnreadableCaption, decode_caption
from videodit.data.index import SHARD_FORMAT, Skip, build_index, index_beside
from videodit.data.layouts import ClipFiles
from videodit.media.read import VIDEO_EXTENSIONS, UnusableVideo, VideoInfo, probe

SHARD_BYTES = 2**30

Sample = tuple[dict[str, Any], VideoInfo]


@dataclass(frozen=True)
class Packed:
    shards: int
    clips: int
    skipped: list[Skip]


def pack(
    clips: Sequence[ClipFiles], source: Path, out: Path, shard_bytes: int = SHARD_BYTES
) -> Packed:
    """Write `out/shard-000000.tar` and so on. The folder appears only when it is complete."""
    if out.exists() and (not out.is_dir() or any(out.iterdir())):
        raise UserError(f"{out} already exists: name a new or empty folder")
    skipped: list[Skip] = []
    hidden = len(clips) == 1 or not console.is_terminal
    shown = track(clips, "Packing", console=console, transient=True, disable=hidden)
    samples = _load(shown, skipped)
    shards = 0
    with atomic(out) as folder:
        folder.mkdir()
        for first in samples:
            tar = folder / f"shard-{shards:06d}.tar"
            index = build_index(tar, _write_shard(tar, chain([first], samples), shard_bytes))
            index.save(index_beside(tar))
            shards += 1
        if not shards:
            raise UserError(nothing_usable(str(source), skipped))
        # The skips travel with the last shard, so that every run on these tars reports them.
        replace(index, skipped=skipped).save(index_beside(tar))
    return Packed(shards, len(clips) - len(skipped), skipped)


def pack_into_cache(clips: Sequence[ClipFiles], source: Path) -> Path:
    """The folder of tars for these files, packed again only after one of them has changed."""
    files = [path for clip in clips for path in (clip.video, clip.caption) if path]
    stamps = [(str(path.resolve()), _stamp(path)) for path in files]
    key = repr((SHARD_FORMAT, [(clip.name, clip.needs_caption) for clip in clips], stamps))
    out = cache_dir("packed") / hashlib.sha256(key.encode()).hexdigest()[:24]
    with FileLock(out.with_suffix(".lock")):
        if not out.exists():
            pack(clips, source, out)
    return out


def nothing_usable(source: str, skipped: Sequence[Skip]) -> str:
    if not skipped:
        return f"{source} holds no tars and no videos ({', '.join(VIDEO_EXTENSIONS)})"
    more = [f"and {len(skipped) - 5} more"] if len(skipped) > 5 else []
    return "\n  ".join([f"{source} has no usable clip:", *map(str, skipped[:5]), *more])


def _stamp(path: Path) -> tuple[int, int] | None:
    return (path.stat().st_size, path.stat().st_mtime_ns) if path.exists() else None


def _load(clips: Iterable[ClipFiles], skipped: list[Skip]) -> Iterator[Sample]:
    for number, clip in enumerate(clips):
        try:
            caption = decode_caption(clip.caption.read_bytes()) if clip.caption else ""
            if clip.needs_caption and not caption:
                raise UnreadableCaption(f"it has no caption: write one in {clip.video.stem}.txt")
            video = clip.video.read_bytes()
            info = probe(video)
        except (UnusableVideo, UnreadableCaption, OSError) as reason:
            skipped.append(Skip(clip.name, str(reason)))
            continue
        # Keys are numbers, because WebDataset would cut a name at its first dot.
        members = {
            "__key__": f"{number:09d}",
            clip.video.suffix[1:].lower(): video,
            "txt": caption.encode(),
            "json": json.dumps({"videodit_format": SHARD_FORMAT, "name": clip.name}).encode(),
        }
        yield members, info


def _write_shard(tar: Path, samples: Iterator[Sample], limit: int) -> dict[str, VideoInfo]:
    """Take samples until the tar holds `limit` bytes, and return what is known of their videos."""
    from webdataset import TarWriter

    probed, size = {}, 0
    with tar.open("wb") as file, TarWriter(file, encoder=False, mtime=0) as writer:
        for members, info in samples:
            probed[members["__key__"]] = info
            size += writer.write(members)
            if size >= limit:
                break
    return probed
