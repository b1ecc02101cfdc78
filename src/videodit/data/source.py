"""A source: the samples behind one entry of `data.train`, each addressable by bucket and shard."""

from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Protocol

from videodit.core.batch import Clip, EncodedClip
from videodit.core.errors import UserError
from videodit.core.shapes import ClipShape
from videodit.data.census import Census, Rules, take_census
from videodit.data.files import File
from videodit.data.shards.index import Entry, Skip
from videodit.data.shards.reader import Reader
from videodit.data.shards.store import load_index
from videodit.media.frames import View


class Read(Protocol):
    def __call__(self, view: View, extras: Collection[str] = ()) -> Clip | EncodedClip:
        """Raises `Unusable`."""


@dataclass(frozen=True)
class SampleRef:
    """Equal for the same sample, so that it can key a cache."""

    place: tuple[str, int]
    name: str
    shape: ClipShape
    read: Read = field(compare=False)


class Source(ABC):
    pattern: str
    census: Census

    def __len__(self) -> int:
        return sum(map(sum, self.census.counts.values()))

    @abstractmethod
    def sample(self, bucket: ClipShape, shard: int, number: int) -> SampleRef:
        """`number` counts that shard's samples of that bucket."""

    @abstractmethod
    def samples(self) -> Iterator[SampleRef]:
        """In stored order."""

    def skips(self) -> Iterator[Skip]:
        return iter(())


class ShardSource(Source):
    """Holds counts for each shard and the indexes in use, never a list of all samples."""

    def __init__(
        self, pattern: str, shards: Sequence[File], rules: Rules, reader: Reader, window: int
    ) -> None:
        """`window` is how many neighbouring samples are read in any order."""
        self.pattern, self.shards, self.rules, self.reader = pattern, shards, rules, reader
        self.census = take_census(shards, rules)
        self._loaded: dict[int, dict[ClipShape, list[Entry]]] = {}
        self._most_loaded = sum(
            2 + window * sum(map(bool, counts)) // sum(counts)
            for counts in self.census.counts.values()
        )

    def sample(self, bucket: ClipShape, shard: int, number: int) -> SampleRef:
        return self.reference(shard, bucket, self._by_bucket(shard)[bucket][number])

    def samples(self) -> Iterator[SampleRef]:
        for shard in range(len(self.shards)):
            yield from (self.reference(shard, *sample) for sample in self.entries(shard))

    def skips(self) -> Iterator[Skip]:
        for shard, count in zip(self.shards, self.census.skips, strict=True):
            yield from self.rules.sort(load_index(shard))[1] if count else ()

    def entries(self, shard: int) -> list[tuple[ClipShape, Entry]]:
        usable, _ = self.rules.sort(load_index(self.shards[shard]))
        if len(usable) != sum(counts[shard] for counts in self.census.counts.values()):
            raise UserError(
                f"{self.shards[shard].location} has changed during the run: put it back"
            )
        return usable

    def reference(self, shard: int, shape: ClipShape, entry: Entry) -> SampleRef:
        file, offset = self.shards[shard], min(m.offset for m in entry.members.values())
        read = partial(self.reader.read, file, entry, shape)
        return SampleRef((file.location, offset), entry.name, shape, read)

    def _by_bucket(self, shard: int) -> dict[ClipShape, list[Entry]]:
        if (buckets := self._loaded.pop(shard, None)) is None:
            buckets = defaultdict(list)
            for shape, entry in self.entries(shard):
                buckets[shape].append(entry)
        self._loaded[shard] = buckets  # the most recently used comes last
        if len(self._loaded) > self._most_loaded:
            del self._loaded[next(iter(self._loaded))]
        return buckets
