"""A shard's index: where each sample lies and what it holds, so that any one is read directly."""

import json
import zlib
from collections.abc import Collection
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, BinaryIO, Literal, NamedTuple

from videodit.core.errors import Unusable
from videodit.core.version import check_format
from videodit.media.frames import MediaInfo

SHARD_FORMAT = 1
"""Of the tars that `pack` and `encode` write, and of all indexes."""
_HEAD_BYTES = 4096

Kind = Literal["media", "prompt", "primus_frames", "encoded", "primus_latents", "tfrecord"]
LATENT_KINDS = ("encoded", "primus_latents", "tfrecord")
SOUND_FILE = "audio.0"
"""The extra that takes the place of the target's own sound track."""


@dataclass(frozen=True)
class Skip:
    name: str
    reason: str

    def __str__(self) -> str:
        return f"{self.name}: {self.reason}"


class Member(NamedTuple):
    offset: int
    size: int
    head_checksum: int
    """Of its first bytes, which shows an index that is out of date at almost no cost."""
    extension: str

    @classmethod
    def at(cls, file: BinaryIO, offset: int, size: int, extension: str) -> "Member":
        file.seek(offset)
        return cls(offset, size, zlib.crc32(file.read(min(size, _HEAD_BYTES))), extension)

    def check(self, file: BinaryIO) -> None:
        if Member.at(file, self.offset, self.size, self.extension) != self:
            raise Unusable("its shard has changed since it was indexed: delete the shard's index")

    def read(self, file: BinaryIO) -> bytes:
        self.check(file)
        file.seek(self.offset)
        return file.read(self.size)


@dataclass(frozen=True)
class Entry:
    name: str
    kind: Kind
    members: dict[str, Member]
    """By role: target or latents and text; caption; and extras such as `reference.0`."""
    digest: str
    """Of the target's bytes."""
    caption_digest: str
    """Empty for an empty caption."""
    info: MediaInfo | None = None
    details: dict[str, Any] = field(default_factory=dict)
    """Whatever else its kind needs, such as its tensors' shapes."""

    @property
    def may_sound(self) -> bool:
        if self.info is None:
            return bool(self.details.get("sound"))
        return self.info.may_sound or SOUND_FILE in self.members

    def extras(self, roles: Collection[str]) -> dict[str, Member]:
        return {name: m for name, m in self.members.items() if name.partition(".")[0] in roles}


@dataclass(frozen=True)
class ShardIndex:
    shard_size: int
    layout: str
    entries: list[Entry]
    skipped: list[Skip]
    made_from: str = ""
    """For `encode`: a digest of all that went into the shard."""

    def dumps(self) -> str:
        return json.dumps({"format_version": SHARD_FORMAT, **asdict(self)})

    @classmethod
    def loads(cls, raw: bytes | None, location: str) -> "ShardIndex | None":
        """None for one that is missing or damaged, and so must be built again."""
        try:
            stored = json.loads(raw or b"")
            version = stored.pop("format_version")
        except (ValueError, KeyError, AttributeError, TypeError):
            return None
        check_format(version, SHARD_FORMAT, location)
        for entry in stored["entries"]:
            entry["members"] = {role: Member(*member) for role, member in entry["members"].items()}
            entry["info"] = entry["info"] and MediaInfo(**entry["info"])
        stored["entries"] = [Entry(**entry) for entry in stored["entries"]]
        stored["skipped"] = [Skip(**skip) for skip in stored["skipped"]]
        return cls(**stored)


def index_name(shard_name: str) -> str:
    return f"{shard_name}.index.json"


def index_beside(tar: Path) -> Path:
    return tar.with_name(index_name(tar.name))
