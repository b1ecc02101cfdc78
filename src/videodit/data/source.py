"""A source: the samples behind one entry of `data.train`, each addressable by bucket and shard.

`open.py` makes one from the shards that `find_shards.py` found. `stream.py` asks it for samples. It
looks each up in its shard's index, and returns a `SampleRef` whose `read` is `reader.py`.

Its counts by shard and bucket are all that planning a step needs. They are cached, so that starting
or resuming on ten thousand shards reads one small file rather than every index.
"""

import heapq
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Collection, Hashable, Iterable, Iterator, Sequence
from dataclasses import astuple, dataclass, field
from functools import partial
from itertools import groupby, islice
from typing import Any, Protocol, TypeVar

from videodit.core.batch import Clip, EncodedClip
from videodit.core.console import with_progress
from videodit.core.errors import UserError
from videodit.core.shapes import ClipShape
from videodit.core.threads import map_in_threads
from videodit.core.version import __version__
from videodit.data.buckets import Cut
from videodit.data.reader import changed_during_run, read_sample
from videodit.data.rules import Rules, Sample
from videodit.data.shards.index import LATENT_KINDS, Entry, Skip
from videodit.data.shards.store import load_index
from videodit.data.spec import MOST_HELD_OUT
from videodit.files.cache import cache_dir, cached_json
from videodit.files.checksums import digest_of
from videodit.files.read import File
from videodit.media.frames import View

T = TypeVar("T")
HEAVY_CROP = 0.2
"""A sample that loses more than this share of its picture is reported."""
_EXAMPLES = 5


class ReadSample(Protocol):
    """The function that decodes one particular sample."""

    def __call__(self, view: View, extras: Collection[str] = ()) -> Clip | EncodedClip:
        """Decode the sample, and its extra files of the kinds in `extras`, or raise `Unusable`."""


@dataclass(frozen=True)
class SampleRef:
    """A sample that has not been read yet. Two for one sample are equal, so it can key a cache."""

    place: tuple[Hashable, ...]
    """The shard's location, the sample's offset in it, and what else tells it from another."""
    name: str
    shape: ClipShape
    read: ReadSample = field(compare=False)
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


@dataclass
class SourceStats:
    """What a source holds, summed up from its shards' indexes."""

    counts: dict[ClipShape, list[int]] = field(default_factory=dict)
    """The number of usable samples in each shard, by bucket."""
    skips: list[int] = field(default_factory=list)
    """The number of skipped samples in each shard."""
    layouts: list[str] = field(default_factory=list)
    kinds: list[str] = field(default_factory=list)
    encodings: list[dict[str, str]] = field(default_factory=list)
    """The distinct settings and encoders with which `videodit encode` made its samples."""
    extra_kinds: list[str] = field(default_factory=list)
    """The kinds of extra file that the task reads and that some sample has."""
    files: int = 0
    """The number of entries that give samples. A long or a repeated one gives several."""
    unused: int = 0
    """The number of tar members that belong to no sample."""
    cropped: int = 0
    seconds: float = 0.0
    unseen_seconds: float = 0.0
    """How much of the `seconds` of video lies outside every sample."""
    has_strengths: bool = False
    """Whether a preview asks for a strength of the LoRA."""
    uncaptioned: int = 0
    """The number of entries that are used without the caption that their layout expects."""
    first_uncaptioned: list[str] = field(default_factory=list)
    first_by_hash: list[str] = field(default_factory=list)
    """The names of the files that could be held out, in the order of their hashes."""
    upscaled: int = 0
    sounding: int = 0
    """The number of samples with sound, counted only for a model that makes sound."""
    fingerprint: str = ""
    """A digest that changes with the samples and their order, but not with where the files are."""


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
        shuffle_buffer: int,
        unused_files: Sequence[Skip] = (),
        notes: Sequence[str] = (),
    ) -> None:
        """`shuffle_buffer` decides how many indexes stay loaded.

        `unused_files` and `notes` are those of the `Dataset` that the shards were packed from.
        """
        self.pattern, self.shards, self.rules = pattern, shards, rules
        self.shuffle_buffer, self.unused_files, self.notes = shuffle_buffer, unused_files, notes

        def count() -> dict[str, Any]:
            stats = _count(shards, rules)
            pairs = [(astuple(shape), numbers) for shape, numbers in stats.counts.items()]
            return vars(stats) | {"counts": pairs}

        key = digest_of(__version__, rules, [shard.key for shard in shards])
        stored = cached_json(cache_dir("census") / f"{key}.json", count)
        counts = {ClipShape(*shape): numbers for shape, numbers in stored.pop("counts")}
        self.stats = SourceStats(counts, **stored)
        self._loaded: dict[int, dict[ClipShape, list[Entry]]] = {}
        self._most_loaded = sum(
            2 + shuffle_buffer * sum(map(bool, counts)) // sum(counts)
            for counts in self.stats.counts.values()
        )

    def sample(self, bucket: ClipShape, shard: int, number: int) -> SampleRef:
        if (buckets := self._loaded.pop(shard, None)) is None:
            buckets = defaultdict(list)
            for shape, entry in self.entries(shard):
                buckets[shape].append(entry)
        self._loaded[shard] = buckets  # the most recently used comes last
        if len(self._loaded) > self._most_loaded:
            del self._loaded[next(iter(self._loaded))]
        return self.reference(shard, bucket, buckets[bucket][number])

    def samples(self) -> Iterator[SampleRef]:
        for shard in range(len(self.shards)):
            if any(counts[shard] for counts in self.stats.counts.values()):
                yield from (self.reference(shard, *sample) for sample in self.entries(shard))

    def files(self) -> dict[str, tuple[str, str]]:
        found: dict[str, tuple[str, str]] = {}
        for shard in range(len(self.shards)):
            for entry in {id(e.members): e for _, e in self.entries(shard)}.values():
                extras = _extras_state(entry, self.rules)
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
            raise changed_during_run(file)
        return usable

    def reference(self, shard: int, shape: ClipShape, entry: Entry) -> SampleRef:
        file = self.shards[shard]
        offset = min((member.offset for member in entry.members.values()), default=0)
        read = partial(read_sample, self.rules, file, entry, shape)
        place = (file.key, offset, entry.caption_digest, cut := entry.details.get("cut"))
        start = cut.first / shape.fps if cut and entry.info and entry.info.frames > 1 else None
        repeats = entry.own.get("num_repeats", 1)
        return SampleRef(place, entry.name, shape, read, entry.kind == "prompt", start, repeats)


def _count(shards: Sequence[File], rules: Rules) -> SourceStats:
    stats = SourceStats()
    counts: dict[ClipShape, list[int]] = defaultdict(lambda: [0] * len(shards))
    indexes = with_progress(map_in_threads(load_index, shards), len(shards), "Indexing shards")
    for number, index in enumerate(indexes):
        usable, skipped = rules.sort(index)
        stats.skips.append(len(skipped))
        stats.unused += len(index.unused)
        for _, of_one_file in groupby(usable, lambda sample: id(sample[1].members)):
            _count_file(stats, list(of_one_file), rules)
        for shape, entry in usable:
            counts[shape][number] += 1
            _note(stats.layouts, index.layout)
            _note(stats.kinds, entry.kind)
            if entry.kind == "encoded":
                _note(stats.encodings, entry.details["encoding"])
            for name in entry.extras(rules.needs.roles):
                _note(stats.extra_kinds, name.partition(".")[0])
            stats.has_strengths |= "strength" in entry.own
            if rules.latents.sound:
                stats.sounding += entry.may_sound
            if entry.info:
                stats.upscaled += entry.info.height < shape.height or entry.info.width < shape.width
                stats.cropped += entry.info.cropped_share(shape.height, shape.width) > HEAVY_CROP
        names = {e.name for _, e in usable if e.kind != "prompt" or rules.holds_out_prompts}
        names.update(stats.first_by_hash)
        stats.first_by_hash = heapq.nsmallest(2 * MOST_HELD_OUT, names, key=digest_of)
        contents = [
            (
                entry.digest,
                entry.caption_digest,
                *_extras_state(entry, rules),
                *([entry.own] if entry.own else []),
            )
            for _, entry in usable
        ]
        stats.fingerprint = digest_of(stats.fingerprint, contents)
    stats.counts = dict(sorted(counts.items()))
    return stats


def _count_file(stats: SourceStats, samples: list[Sample], rules: Rules) -> None:
    """Count one file, and how much of its footage its samples leave out."""
    stats.files += 1
    shape, entry = samples[0]
    if entry.kind not in LATENT_KINDS and rules.lacks_caption(entry):
        stats.uncaptioned += 1
        stats.first_uncaptioned = [*stats.first_uncaptioned, entry.name][:_EXAMPLES]
    if entry.info is None or entry.info.frames == 1:
        return
    cuts = [each.details.get("cut") or Cut(shape) for _, each in samples]
    seen = {tick for c in cuts for tick in range(c.first or 0, (c.first or 0) + c.shape.frames)}
    frames = entry.info.frames / step if (step := cuts[0].step) else entry.info.frames_at(shape.fps)
    stats.seconds += (seconds := entry.info.seconds or frames / shape.fps)
    if rules.window != "random" or cuts[0].first is not None:
        stats.unseen_seconds += seconds * max(0, 1 - len(seen) / frames)


def _extras_state(entry: Entry, rules: Rules) -> list[tuple[int, int]]:
    return [(m.size, m.head_checksum) for m in entry.extras(rules.extra_kinds).values()]


def _note(seen: list[T], value: T) -> None:
    if value not in seen:
        seen.append(value)


class NothingUsable(UserError):
    """A source of which every sample is skipped."""

    skips: Sequence[Skip] = ()
    unused: Sequence[Skip] = ()


def check_skips(
    source: str,
    total: int,
    skipped: int,
    skips: Iterable[Skip],
    limit: float,
    unused: Iterable[Skip] = (),
) -> None:
    """Raise UserError if a source has no usable sample, or skips more than the share `limit`.

    `total` counts the skipped samples too. `skips` and `unused` are read only for the error.
    """
    if total == 0:
        raise UserError(f"{source} holds no videos, images, shards or metadata file")
    if skipped < total and skipped <= limit * total:
        return
    if skipped < total:
        raise UserError(
            f"{skipped:,} of the {total:,} samples of {source} are unusable, which is over "
            f"data.max_skip_share={limit:g}: repair them, or raise that{_examples(skips, skipped)}"
        )
    skips = list(skips)
    error = NothingUsable(f"{source} has no usable sample:{_examples(skips, skipped)}")
    error.skips, error.unused = skips, list(unused)
    raise error


def _examples(skips: Iterable[Skip], count: int) -> str:
    lines = [str(skip) for skip in islice(skips, _EXAMPLES)]
    if count > len(lines):
        lines.append(f"and {count - len(lines):,} more, which `videodit inspect` lists")
    return "".join(f"\n  {line}" for line in lines)
