"""A source: the samples behind one entry of `data.train`, each addressable by bucket and shard.

`open.py` makes one from the shards that `find_shards.py` found. `stream.py` asks it for samples. It
looks each up in its shard's index, and returns a `SampleRef` whose `read` is `shards/reader.py`.
"""

from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Collection, Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Protocol

from videodit.core.batch import Clip, EncodedClip
from videodit.core.shapes import ClipShape
from videodit.data.counts import SourceStats, count_samples
from videodit.data.rules import Rules
from videodit.data.shards.index import Entry, Skip
from videodit.data.shards.reader import Reader, changed_during_run
from videodit.data.shards.store import load_index
from videodit.files.checksums import digest_of
from videodit.files.read import File
from videodit.media.frames import View


class Read(Protocol):
    """The function that decodes one particular sample."""

    def __call__(self, view: View, extras: Collection[str] = ()) -> Clip | EncodedClip:
        """Decode the sample, and its extra files of the roles in `extras`, or raise `Unusable`."""


@dataclass(frozen=True)
class SampleRef:
    """A sample that has not been read yet. Two for one sample are equal, so it can key a cache."""

    place: tuple[Hashable, ...]
    """The shard's location, the sample's offset in it, and what else tells it from another."""
    name: str
    shape: ClipShape
    read: Read = field(compare=False)
    is_prompt: bool = False
    """Whether the sample is a prompt, with no video."""
    start: float | None = None
    """The second of its file at which it starts, if the file is cut into several samples."""
    repeats: int = 1
    """How often its source lists it."""

    def __str__(self) -> str:
        return self.name if self.start is None else f"{self.name} from {self.start:g} s"


@dataclass(frozen=True)
class Failure(Skip):
    """A sample that turned out to be unusable when it was read."""

    place: tuple[Hashable, ...]
    repeats: int

    @classmethod
    def of(cls, sample: SampleRef, reason: Exception) -> "Failure":
        return cls(str(sample), str(reason), sample.place, sample.repeats)


class Source(ABC):
    """The samples of one entry of `data.train` or `data.val`, from shards or synthetic."""

    pattern: str
    stats: SourceStats
    notes: Sequence[str] = ()
    """What its layout has to say, such as which settings it ignores."""
    held_out: Sequence[str] | None = None
    """The names of the files that `hold_out` took from all the training sources, if it chose."""

    def __len__(self) -> int:
        return sum(map(sum, self.stats.counts.values()))

    @abstractmethod
    def sample(self, bucket: ClipShape, shard: int, number: int) -> SampleRef:
        """Return a shard's sample `number`, counting only those of this bucket."""

    @abstractmethod
    def samples(self) -> Iterator[SampleRef]:
        """Yield every usable sample, in stored order."""

    def files(self) -> dict[str, tuple[str, str]]:
        """Return the digests of each usable file's media and of its caption, by its name."""
        return {}

    def skips(self) -> Iterator[Skip]:
        """Yield every sample that is known to be unusable, with its reason."""
        return iter(())

    def unused(self) -> Iterator[Skip]:
        """Yield every file that is not a sample at all, with the reason."""
        return iter(())


class ShardSource(Source):
    """A source in tars or TFRecord files.

    It holds each shard's counts and the few indexes in use, never a list of all samples.
    """

    def __init__(
        self,
        pattern: str,
        shards: Sequence[File],
        rules: Rules,
        reader: Reader,
        window: int,
        unused_files: Sequence[Skip] = (),
        notes: Sequence[str] = (),
    ) -> None:
        """`window` is the shuffle buffer's size, which decides how many indexes stay loaded.

        `unused_files` and `notes` are those of the `Dataset` that the shards were packed from.
        """
        self.window, self.unused_files, self.notes = window, unused_files, notes
        self.pattern, self.shards, self.rules, self.reader = pattern, shards, rules, reader
        self.stats = count_samples(shards, rules)
        self._loaded: dict[int, dict[ClipShape, list[Entry]]] = {}
        self._most_loaded = sum(
            2 + window * sum(map(bool, counts)) // sum(counts)
            for counts in self.stats.counts.values()
        )

    def sample(self, bucket: ClipShape, shard: int, number: int) -> SampleRef:
        return self.reference(shard, bucket, self._by_bucket(shard)[bucket][number])

    def samples(self) -> Iterator[SampleRef]:
        for shard in range(len(self.shards)):
            if any(counts[shard] for counts in self.stats.counts.values()):
                yield from (self.reference(shard, *sample) for sample in self.entries(shard))

    def files(self) -> dict[str, tuple[str, str]]:
        found: dict[str, tuple[str, str]] = {}
        for shard in range(len(self.shards)):
            for entry in {id(e.members): e for _, e in self.entries(shard)}.values():
                extras = [
                    (m.size, m.head_checksum) for m in entry.extras(self.rules.roles).values()
                ]
                media, caption = found.get(entry.name, ("", ""))  # a name may be listed twice
                media = digest_of(media, entry.digest, extras, entry.own)
                found[entry.name] = media, digest_of(caption, entry.caption_digest)
        return found

    def skips(self) -> Iterator[Skip]:
        for shard, count in zip(self.shards, self.stats.skips, strict=True):
            if count:
                _, skipped = self.rules.sort(load_index(shard))
                yield from skipped

    def unused(self) -> Iterator[Skip]:
        yield from self.unused_files
        for shard in self.shards if self.stats.unused else ():
            yield from load_index(shard).unused

    def entries(self, shard: int) -> list[tuple[ClipShape, Entry]]:
        """Return a shard's usable index entries in stored order, each with its bucket."""
        if (file := self.shards[shard]).has_changed():  # or it would be read by its new index
            raise changed_during_run(file)
        usable, _ = self.rules.sort(load_index(file))
        if len(usable) != sum(counts[shard] for counts in self.stats.counts.values()):
            raise changed_during_run(self.shards[shard])
        return usable

    def reference(self, shard: int, shape: ClipShape, entry: Entry) -> SampleRef:
        file = self.shards[shard]
        offset = min((member.offset for member in entry.members.values()), default=0)
        read = partial(self.reader.read, file, entry, shape)
        place = (file.key, offset, entry.caption_digest, cut := entry.details.get("cut"))
        start = cut.first / shape.fps if cut and entry.info and entry.info.frames > 1 else None
        repeats = entry.own.get("num_repeats", 1)
        return SampleRef(place, entry.name, shape, read, entry.kind == "prompt", start, repeats)

    def _by_bucket(self, shard: int) -> dict[ClipShape, list[Entry]]:
        if (buckets := self._loaded.pop(shard, None)) is None:
            buckets = defaultdict(list)
            for shape, entry in self.entries(shard):
                buckets[shape].append(entry)
        self._loaded[shard] = buckets  # the most recently used comes last
        if len(self._loaded) > self._most_loaded:
            del self._loaded[next(iter(self._loaded))]
        return buckets
