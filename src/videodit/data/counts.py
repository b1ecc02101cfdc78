"""Counting a source's samples by shard and bucket, once.

The counts are all that planning a step needs. They are cached, so that starting or resuming on ten
thousand shards reads one small file rather than every index.
"""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import astuple, dataclass, field
from itertools import islice
from typing import Any, TypeVar

from videodit.core.batch import Needs
from videodit.core.cache import cached_json
from videodit.core.console import with_progress
from videodit.core.digest import digest_of
from videodit.core.errors import Unusable, UserError
from videodit.core.shapes import ClipShape, LatentFormat
from videodit.core.storage import cache_dir
from videodit.core.threads import map_in_threads
from videodit.core.version import __version__
from videodit.data.buckets import Buckets
from videodit.data.files import File, window
from videodit.data.shards.index import SOUND_FILE, Entry, ShardIndex, Skip
from videodit.data.shards.store import load_index
from videodit.media.read import probe

T = TypeVar("T")


@dataclass(frozen=True)
class Rules:
    """The settings that decide whether a sample is used, and in which bucket."""

    buckets: Buckets
    latents: LatentFormat
    allow_empty_captions: bool = False
    allow_prompts: bool = False
    """Whether to accept samples without a video, which only validation and some methods can use."""
    needs: Needs = field(default_factory=Needs)

    @property
    def roles(self) -> tuple[str, ...]:
        """The roles of the extra files that training reads."""
        return (*self.needs.roles, "audio") if self.latents.sound else self.needs.roles

    def bucket(self, entry: Entry) -> ClipShape:
        """Return a sample's bucket, or raise `Unusable` with the reason to skip it."""
        if entry.kind == "encoded":
            return ClipShape(*entry.details["shape"])
        if "shapes" in entry.details:
            shapes = entry.details["shapes"]
            return self.latents.clip_shape(shapes["latents"], shapes["text"], self.buckets.fps)
        if not (
            entry.caption_digest
            or entry.details.get("caption_optional")
            or self.allow_empty_captions
        ):
            raise Unusable(NO_CAPTION)
        if self.needs.source and "source.0" not in entry.members:
            raise Unusable(
                "it has no source picture, which this task needs: name one in a table's "
                "source_image column"
            )
        if self.needs.motion and entry.info is not None and entry.info.frames == 1:
            raise Unusable("it is a still, and this task needs a video")
        if entry.info is not None:
            return self.buckets.assign(entry.info)
        if not self.allow_prompts:
            raise Unusable(
                "it has no video, so it can serve only in data.val, for method.rollout=simulate "
                "or, in a file of prompts alone, for method.teacher_weight=1"
            )
        return self.buckets.main

    def sort(self, index: ShardIndex) -> tuple[list[tuple[ClipShape, Entry]], list[Skip]]:
        """Split a shard's samples into the usable, each with its bucket, and the skipped."""
        usable, skipped = [], list(index.skipped)
        for entry in index.entries:
            try:
                usable.append((self.bucket(entry), entry))
            except Unusable as reason:
                skipped.append(Skip(entry.name, str(reason)))
        return usable, skipped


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
    roles: list[str] = field(default_factory=list)
    """The roles of the extra files that the task reads and that some sample has."""
    uncaptioned: int = 0
    upscaled: int = 0
    sounding: int = 0
    """The number of samples with sound, counted only for a model that makes sound."""
    fingerprint: str = ""
    """A digest that changes with the samples and their order, but not with where the files are."""


def count_samples(shards: Sequence[File], rules: Rules) -> SourceStats:
    """Return the shards' statistics from the cache, or else index and count them."""

    def count() -> dict[str, Any]:
        stats = _count(shards, rules)
        pairs = [(astuple(shape), numbers) for shape, numbers in stats.counts.items()]
        return vars(stats) | {"counts": pairs}

    key = digest_of(__version__, rules, [astuple(shard) for shard in shards])
    stored = cached_json(cache_dir("census") / f"{key}.json", count)
    counts = {ClipShape(*shape): numbers for shape, numbers in stored.pop("counts")}
    return SourceStats(counts, **stored)


def _count(shards: Sequence[File], rules: Rules) -> SourceStats:
    stats = SourceStats()
    counts: dict[ClipShape, list[int]] = defaultdict(lambda: [0] * len(shards))
    indexes = with_progress(map_in_threads(load_index, shards), len(shards), "Indexing shards")
    for number, index in enumerate(indexes):
        usable, skipped = rules.sort(index)
        stats.skips.append(len(skipped))
        for shape, entry in usable:
            counts[shape][number] += 1
            _note(stats.layouts, index.layout)
            _note(stats.kinds, entry.kind)
            if entry.kind == "encoded":
                _note(stats.encodings, entry.details["encoding"])
            for role in entry.extras(rules.needs.roles):
                _note(stats.roles, role.partition(".")[0])
            stats.uncaptioned += not entry.caption_digest
            if rules.latents.sound:
                stats.sounding += _sounds(shards[number], entry)
            if entry.info:
                stats.upscaled += entry.info.height < shape.height or entry.info.width < shape.width
        contents = [
            (
                entry.digest,
                entry.caption_digest,
                *((m.size, m.head_checksum) for m in entry.extras(rules.roles).values()),
            )
            for _, entry in usable
        ]
        stats.fingerprint = digest_of(stats.fingerprint, contents)
    stats.counts = dict(sorted(counts.items()))
    return stats


def _sounds(shard: File, entry: Entry) -> bool:
    """Return whether a sample has sound. Its file is probed only if an older index does not say."""
    is_known = entry.info is None or entry.info.sound is not None or SOUND_FILE in entry.members
    if is_known or not entry.may_sound:
        return entry.may_sound
    with shard.open() as file:
        return bool(probe(window(file, *entry.members["target"][:2])).sound)


def _note(seen: list[T], value: T) -> None:
    if value not in seen:
        seen.append(value)


NO_CAPTION = "it has no caption (data.allow_empty_captions=true accepts that)"
_EXAMPLES = 5


def check_skips(source: str, total: int, skipped: int, skips: Iterable[Skip], limit: float) -> None:
    """Raise UserError if a source has no usable sample, or skips more than the share `limit`.

    `total` counts the skipped samples too. `skips` is read only to make the message.
    """
    if total == 0:
        raise UserError(f"{source} holds no videos, images, shards or metadata file")
    if skipped < total and skipped <= limit * total:
        return
    if skipped >= total:
        heading = f"{source} has no usable sample:"
    else:
        heading = (
            f"{skipped:,} of the {total:,} samples of {source} are unusable, which is over "
            f"data.max_skip_share={limit:g}: repair them, or raise that"
        )
    lines = [str(skip) for skip in islice(skips, _EXAMPLES)]
    if skipped > len(lines):
        lines.append(f"and {skipped - len(lines):,} more")
    raise UserError("\n  ".join([heading, *lines]))
