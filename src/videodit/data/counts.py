"""Counting a source's samples by shard and bucket, once.

The counts are all that planning a step needs. They are cached, so that starting or resuming on ten
thousand shards reads one small file rather than every index.
"""

import heapq
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import astuple, dataclass, field
from itertools import groupby, islice
from typing import Any, TypeVar

from videodit.core.console import with_progress
from videodit.core.errors import UserError
from videodit.core.shapes import ClipShape
from videodit.core.threads import map_in_threads
from videodit.core.version import __version__
from videodit.data.buckets import Cut
from videodit.data.rules import Rules, Sample
from videodit.data.shards.index import LATENT_KINDS, Skip
from videodit.data.shards.store import load_index
from videodit.data.spec import MOST_HELD_OUT
from videodit.files.atomic import cache_dir
from videodit.files.cache import cached_json
from videodit.files.checksums import digest_of
from videodit.files.read import File

T = TypeVar("T")
HEAVY_CROP = 0.2
"""A sample that loses more than this share of its picture is reported."""
_EXAMPLES = 5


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


def count_samples(shards: Sequence[File], rules: Rules) -> SourceStats:
    """Return the shards' statistics from the cache, or else index and count them."""

    def count() -> dict[str, Any]:
        stats = _count(shards, rules)
        pairs = [(astuple(shape), numbers) for shape, numbers in stats.counts.items()]
        return vars(stats) | {"counts": pairs}

    key = digest_of(__version__, rules, [shard.key for shard in shards])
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
        stats.unused += len(index.unused)
        for _, of_one_file in groupby(usable, lambda sample: id(sample[1].members)):
            _count_file(stats, list(of_one_file), rules)
        for shape, entry in usable:
            counts[shape][number] += 1
            _note(stats.layouts, index.layout)
            _note(stats.kinds, entry.kind)
            if entry.kind == "encoded":
                _note(stats.encodings, entry.details["encoding"])
            for role in entry.extras(rules.needs.roles):
                _note(stats.roles, role.partition(".")[0])
            stats.has_strengths |= "strength" in entry.own
            if rules.latents.sound:
                stats.sounding += entry.may_sound
            if entry.info:
                stats.upscaled += entry.info.height < shape.height or entry.info.width < shape.width
                stats.cropped += entry.info.cropped_share(shape.height, shape.width) > HEAVY_CROP
        names = {entry.name for _, entry in usable if entry.kind != "prompt"}
        names.update(stats.first_by_hash)
        stats.first_by_hash = heapq.nsmallest(2 * MOST_HELD_OUT, names, key=digest_of)
        contents = [
            (
                entry.digest,
                entry.caption_digest,
                *((m.size, m.head_checksum) for m in entry.extras(rules.roles).values()),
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
    has_caption = entry.caption_digest or rules.captions or entry.details.get("caption_optional")
    if entry.kind not in LATENT_KINDS and not has_caption:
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


def _note(seen: list[T], value: T) -> None:
    if value not in seen:
        seen.append(value)


class NothingUsable(UserError):
    """A source of which every sample is skipped."""

    skips: Sequence[Skip] = ()
    unused: Sequence[Skip] = ()


def check_skips(source: str, total: int, skipped: int, skips: Iterable[Skip], limit: float) -> None:
    """Raise UserError if a source has no usable sample, or skips more than the share `limit`.

    `total` counts the skipped samples too. `skips` is read only to make the message.
    """
    if total == 0:
        raise UserError(f"{source} holds no videos, images, shards or metadata file")
    if skipped < total and skipped <= limit * total:
        return
    if skipped >= total:
        skips = list(skips)
        heading = f"{source} has no usable sample:"
    else:
        heading = (
            f"{skipped:,} of the {total:,} samples of {source} are unusable, which is over "
            f"data.max_skip_share={limit:g}: repair them, or raise that"
        )
    lines = [str(skip) for skip in islice(skips, _EXAMPLES)]
    if skipped > len(lines):
        lines.append(f"and {skipped - len(lines):,} more, which `videodit inspect` lists")
    if skipped < total:
        raise UserError("\n  ".join([heading, *lines]))
    error = NothingUsable("\n  ".join([heading, *lines]))
    error.skips = list(skips)
    raise error
