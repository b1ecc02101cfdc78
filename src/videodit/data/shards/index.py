"""A shard's index: where each sample lies and what it holds, so that any one is read directly."""

import zlib
from collections.abc import Collection
from dataclasses import asdict, dataclass, field, fields
from pathlib import Path
from typing import Any, BinaryIO, Literal, NamedTuple

from videodit.core.errors import Damaged, Unusable
from videodit.files.checksums import seal, unseal
from videodit.files.read import read_if_present
from videodit.media.frames import MediaInfo

SHARD_FORMAT = 3
"""The format version of the tars that `pack` and `encode` write, and of all indexes."""
WITH_CHECKSUMS = range(3, SHARD_FORMAT + 1)
PACKED = "packed from "
"""What the layout in the index of a tar of `pack` begins with."""
_HEAD_BYTES = 4096

Kind = Literal["media", "prompt", "primus_frames", "encoded", "primus_latents", "tfrecord"]
LATENT_KINDS = ("encoded", "primus_latents", "tfrecord")
TENSOR_PARTS = ("latents", "text")
"""The members that a sample of those kinds has in place of a target."""
EXTRA_KINDS = ("source", "control", "mask", "reference", "audio", "reference_audio", "audio_mask")
"""The kinds of extra file that a sample may have beside its target. It may have several of each."""
INVERTED_MASK = "video_mask"
"""The LTX-2 trainer's column, whose white is what the model is given, and so has no loss."""
SOUND_FILE = "audio.0"
"""The extra that takes the place of the target's own sound track."""


@dataclass(frozen=True)
class Skip:
    """A sample that is not used, and why."""

    name: str
    reason: str

    def __str__(self) -> str:
        return f"{self.name}: {self.reason}"


class Member(NamedTuple):
    """Where one of a sample's files lies in its shard."""

    offset: int
    size: int
    head_checksum: int
    """The CRC of its first bytes, which reveals an out-of-date index at almost no cost."""
    extension: str

    @classmethod
    def at(cls, file: BinaryIO, offset: int, size: int, extension: str) -> "Member":
        file.seek(offset)
        return cls(offset, size, zlib.crc32(file.read(min(size, _HEAD_BYTES))), extension)

    def check(self, file: BinaryIO) -> None:
        """Raise `Unusable` if the shard no longer holds these bytes here."""
        if Member.at(file, self.offset, self.size, self.extension) != self:
            raise Unusable("its shard has changed since it was indexed: delete the shard's index")

    def read(self, file: BinaryIO) -> bytes:
        self.check(file)
        file.seek(self.offset)
        return file.read(self.size)


@dataclass(frozen=True)
class Entry:
    """One sample in a shard's index."""

    name: str
    kind: Kind
    members: dict[str, Member]
    """Its files: target, or latents and text; caption; and extras such as `mask.0`."""
    digest: str
    """The digest of the target's bytes, or of the latents' and the text's."""
    caption_digest: str
    """The digest of the caption, or an empty string if there is none."""
    info: MediaInfo | None = None
    details: dict[str, Any] = field(default_factory=dict)
    """Whatever else its kind needs, such as its tensors' shapes."""

    @property
    def own(self) -> dict[str, Any]:
        """The settings that its layout gave it, as in `Item.own`."""
        return self.details.get("own", {})

    @property
    def may_sound(self) -> bool:
        if self.info is None:
            return bool(self.details.get("sound"))
        return bool(self.info.sound) or SOUND_FILE in self.members

    def extras(self, kinds: Collection[str]) -> dict[str, Member]:
        """Return its extra files of these kinds, by names such as `mask.0`."""
        return {name: m for name, m in self.members.items() if name.partition(".")[0] in kinds}


@dataclass(frozen=True)
class ShardIndex:
    """The samples of one shard, as stored in `SHARD.index.json` or in the cache."""

    shard_size: int
    layout: str
    entries: list[Entry]
    skipped: list[Skip]
    made_from: str = ""
    """A digest of all that `encode` put into the shard, so that a rerun can keep it."""
    shards: int = 0
    """How many shards `pack` wrote together, if it wrote this one and it is the first."""
    unused: list[Skip] = field(default_factory=list)
    """The members that belong to no sample."""
    format_version: int = SHARD_FORMAT

    def dumps(self) -> str:
        return seal(asdict(self)).decode()

    @classmethod
    def load(cls, location: str | Path) -> "ShardIndex | None":
        """Read an index. Return None if it is missing or damaged, and so must be built again."""
        try:
            stored = unseal(read_if_present(str(location)) or b"", location, WITH_CHECKSUMS)
            for entry in stored["entries"]:
                entry["members"] = {name: Member(*each) for name, each in entry["members"].items()}
                entry["info"] = entry["info"] and MediaInfo(**entry["info"])
            stored["entries"] = [Entry(**entry) for entry in stored["entries"]]
            for key in ("skipped", "unused"):
                stored[key] = [Skip(**skip) for skip in stored.get(key, ())]
            return cls(**{f.name: stored[f.name] for f in fields(cls) if f.name in stored})
        except (Damaged, KeyError, TypeError):
            return None


def index_name(shard_name: str) -> str:
    return f"{shard_name}.index.json"


def index_beside(tar: Path) -> Path:
    return tar.with_name(index_name(tar.name))
