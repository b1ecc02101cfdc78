"""A source: the tars behind one entry of `data.train`, with each usable sample addressable."""

import functools
import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from videodit.core.batch import Clip
from videodit.core.errors import UserError
from videodit.core.shapes import ClipShape
from videodit.core.storage import cache_dir, write_text
from videodit.data.captions import decode_caption
from videodit.data.index import Entry, Skip, checksum, load_index
from videodit.data.layouts import find_clips
from videodit.data.pack import nothing_usable, pack_into_cache
from videodit.data.patterns import expand
from videodit.media import demo
from videodit.media.read import UnusableVideo, read_clip
from videodit.media.write import write_mp4


@dataclass(frozen=True)
class SampleRef:
    tar: Path
    entry: Entry

    def read(self, shape: ClipShape) -> Clip:
        with self.tar.open("rb") as file:
            parts = []
            for offset, size in (self.entry.video, self.entry.caption):
                file.seek(offset)
                parts.append(file.read(size))
        video, caption = parts
        if checksum(video, caption) != self.entry.checksum:
            raise UnusableVideo(f"its bytes in {self.tar} have changed since it was indexed")
        return Clip(self.entry.name, decode_caption(caption), read_clip(video, shape))


class Source:
    """Holds a count for each tar, never a list of all samples."""

    def __init__(self, pattern: str, shape: ClipShape) -> None:
        self.pattern, self.shape = pattern, shape
        self.tars: list[Path] = []
        self.counts: list[int] = []
        self.skipped: list[Skip] = []
        self.uncaptioned = 0
        self.fingerprint = 0
        """Changes with the samples and their order, but not with where the files are."""
        for tar in (tar for path in expand(pattern) for tar in _tars(path)):
            entries, skipped = _usable(tar, _stamp(tar), shape)
            self.skipped += skipped
            if entries:
                self.tars.append(tar)
                self.counts.append(len(entries))
                self.uncaptioned += sum(entry.caption[1] == 0 for entry in entries)
                checksums = repr([entry.checksum for entry in entries]).encode()
                self.fingerprint = zlib.crc32(checksums, self.fingerprint)
        if not self.tars:
            raise UserError(nothing_usable(pattern, self.skipped))

    def __len__(self) -> int:
        return sum(self.counts)

    def samples(self) -> Iterator[SampleRef]:
        """In stored order."""
        for shard, count in enumerate(self.counts):
            yield from (self.sample(shard, number) for number in range(count))

    def sample(self, shard: int, number: int) -> SampleRef:
        tar = self.tars[shard]
        entries, _ = _usable(tar, _stamp(tar), self.shape)
        if len(entries) != self.counts[shard]:
            raise UserError(f"{tar} has changed while the run was reading it: put it back")
        return SampleRef(tar, entries[number])


def demo_video(shape: ClipShape) -> Path:
    """The demo's clip at this size, as an mp4 with its caption beside it."""
    size = f"{shape.frames}x{shape.height}x{shape.width}-{shape.fps:g}fps"
    video = cache_dir("demo") / f"v{demo.REVISION}-{size}" / "balloon.mp4"
    if not video.exists():
        write_text(video.with_suffix(".txt"), demo.CAPTION)
        write_mp4(video, demo.draw_demo(shape), shape.fps)
    return video


def _tars(path: Path) -> list[Path]:
    if path.is_file() and path.suffix.lower() == ".tar":
        return [path]
    if path.is_dir() and (tars := sorted(path.glob("[!.]*.tar"))):
        return tars
    return sorted(pack_into_cache(find_clips(path), path).glob("*.tar"))


def _stamp(tar: Path) -> int:
    return tar.stat().st_mtime_ns


@functools.lru_cache(maxsize=64)
def _usable(tar: Path, stamp: int, shape: ClipShape) -> tuple[list[Entry], list[Skip]]:
    """`stamp` is only a cache key, for a process that outlives the file, such as a notebook's."""
    index = load_index(tar)
    entries, skipped = [], list(index.skipped)
    for entry in index.entries:
        if reason := entry.info.too_short_for(shape):
            skipped.append(Skip(entry.name, reason))
        else:
            entries.append(entry)
    return entries, skipped
