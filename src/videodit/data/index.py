"""A tar's index: where each sample lies and what it holds, so that any one can be read directly."""

import hashlib
import json
import tarfile
import zlib
from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from videodit.core.errors import UserError
from videodit.core.storage import cache_dir, write_text
from videodit.core.version import check_format
from videodit.data.captions import UnreadableCaption, decode_caption
from videodit.media.read import VIDEO_EXTENSIONS, UnusableVideo, VideoInfo, probe

SHARD_FORMAT = 1
"""Of the tars that `pack` writes and of all indexes."""

Member = tuple[int, int]
"""Offset and size in the tar, in bytes."""


@dataclass(frozen=True)
class Skip:
    name: str
    reason: str

    def __str__(self) -> str:
        return f"{self.name}: {self.reason}"


@dataclass(frozen=True)
class Entry:
    name: str
    video: Member
    caption: Member
    checksum: int
    info: VideoInfo


@dataclass(frozen=True)
class ShardIndex:
    tar_size: int
    entries: list[Entry]
    skipped: list[Skip]

    def save(self, path: Path) -> None:
        write_text(path, json.dumps({"format_version": SHARD_FORMAT, **asdict(self)}))

    @classmethod
    def load(cls, path: Path) -> "ShardIndex":
        stored = json.loads(path.read_text(encoding="utf-8"))
        check_format(stored["format_version"], SHARD_FORMAT, path)
        entries = [
            Entry(
                e["name"], tuple(e["video"]), tuple(e["caption"]), e["checksum"],
                VideoInfo(**e["info"]),
            )
            for e in stored["entries"]
        ]  # fmt: skip
        return cls(stored["tar_size"], entries, [Skip(**skip) for skip in stored["skipped"]])


def checksum(video: bytes, caption: bytes) -> int:
    return zlib.crc32(caption, zlib.crc32(video))


def index_beside(tar: Path) -> Path:
    return tar.with_name(f"{tar.name}.index.json")


def load_index(tar: Path) -> ShardIndex:
    """The index that `pack` wrote, or one built once in the cache. The tar's folder stays as is."""
    status = tar.stat()
    key = repr((str(tar.resolve()), status.st_size, status.st_mtime_ns))
    cached = cache_dir("indexes") / f"{hashlib.sha256(key.encode()).hexdigest()[:24]}.json"
    for path in (index_beside(tar), cached):
        try:
            index = ShardIndex.load(path)
        except (FileNotFoundError, json.JSONDecodeError, UnicodeDecodeError, KeyError, TypeError):
            continue
        if index.tar_size == status.st_size:
            return index
    index = build_index(tar)
    index.save(cached)
    return index


def build_index(tar: Path, probed: Mapping[str, VideoInfo] | None = None) -> ShardIndex:
    """`probed` holds what the caller already knows about the videos, by sample key."""
    from webdataset.tariterators import base_plus_ext

    entries, skipped = [], []
    try:
        with tarfile.open(tar, "r:") as archive:

            def read(member: tarfile.TarInfo) -> bytes:
                file = archive.extractfile(member)
                assert file is not None
                return file.read()

            samples: dict[str, dict[str, tarfile.TarInfo]] = defaultdict(dict)
            for member in archive:
                key, extension = base_plus_ext(member.name)
                if member.isfile() and key and not Path(member.name).name.startswith("."):
                    samples[key][extension.lower()] = member
            # tarfile takes a file that stops between two members for a whole one.
            if archive.offset + tarfile.BLOCKSIZE > tar.stat().st_size:
                raise tarfile.ReadError("it has no end marker")
            for key, members in samples.items():
                try:
                    entries.append(_entry(tar, key, members, read, (probed or {}).get(key)))
                except (UnusableVideo, UnreadableCaption) as reason:
                    skipped.append(Skip(f"{tar.name}/{key}", str(reason)))
    except tarfile.TarError as error:
        raise UserError(
            f"{tar} is not a whole, uncompressed tar ({error}): copy it again, or decompress it"
        ) from None
    return ShardIndex(tar.stat().st_size, entries, skipped)


def _entry(
    tar: Path,
    key: str,
    members: dict[str, tarfile.TarInfo],
    read: Callable[[tarfile.TarInfo], bytes],
    info: VideoInfo | None,
) -> Entry:
    video = next((members[e] for e in VIDEO_EXTENSIONS if e in members), None)
    if video is None or "txt" not in members:
        raise UnusableVideo(
            f"a sample needs a video and a txt, but after the first dot its members are named "
            f"{', '.join(members)}"
        )
    caption = members["txt"]
    video_bytes, caption_bytes = read(video), read(caption)
    decode_caption(caption_bytes)
    packed = _pack_record(read(members["json"])) if "json" in members else {}
    check_format(packed.get("videodit_format", SHARD_FORMAT), SHARD_FORMAT, tar)
    return Entry(
        name=packed.get("name", key),
        video=(video.offset_data, video.size),
        caption=(caption.offset_data, caption.size),
        checksum=checksum(video_bytes, caption_bytes),
        info=info or probe(video_bytes),
    )


def _pack_record(raw: bytes) -> dict[str, Any]:
    """A sample's json member if `pack` wrote it; other tools put anything there."""
    try:
        record = json.loads(raw)
    except ValueError:
        return {}
    return record if isinstance(record, dict) and "videodit_format" in record else {}
