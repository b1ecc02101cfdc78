"""Counting a source's samples by shard and bucket, once.

The counts are all that planning a step needs. They are cached, so that starting or resuming on ten
thousand shards reads one small file rather than every index.
"""

import json
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import astuple, dataclass, field
from typing import TypeVar

from videodit.core.batch import Needs
from videodit.core.console import with_progress
from videodit.core.digest import digest_of
from videodit.core.errors import Unusable
from videodit.core.shapes import ClipShape, LatentFormat
from videodit.core.storage import cache_dir, write_text
from videodit.core.threads import map_in_threads
from videodit.core.version import __version__
from videodit.data.buckets import Buckets
from videodit.data.files import File, window
from videodit.data.shards.index import SOUND_FILE, Entry, ShardIndex, Skip
from videodit.data.shards.store import load_index
from videodit.data.skips import NO_CAPTION
from videodit.media.read import probe

T = TypeVar("T")


@dataclass(frozen=True)
class Rules:
    """What decides whether a sample is used, and in which bucket."""

    buckets: Buckets
    latents: LatentFormat
    allow_empty_captions: bool = False
    allow_prompts: bool = False
    """Samples without a video, which only validation and some methods can use."""
    needs: Needs = field(default_factory=Needs)

    @property
    def roles(self) -> tuple[str, ...]:
        """The extras that training reads."""
        return (*self.needs.roles, "audio") if self.latents.sound else self.needs.roles

    def bucket(self, entry: Entry) -> ClipShape:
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
            raise Unusable("it has no source picture, which this task needs")
        if self.needs.motion and entry.info is not None and entry.info.frames == 1:
            raise Unusable("it is a still, and this task needs a video")
        if entry.info is not None:
            return self.buckets.assign(entry.info)
        if not self.allow_prompts:
            raise Unusable(
                "it has no video, so it can serve only in data.val or for method.rollout=simulate"
            )
        return self.buckets.main

    def sort(self, index: ShardIndex) -> tuple[list[tuple[ClipShape, Entry]], list[Skip]]:
        """A shard's usable samples in stored order, each with its bucket, and the others."""
        usable, skipped = [], list(index.skipped)
        for entry in index.entries:
            try:
                usable.append((self.bucket(entry), entry))
            except Unusable as reason:
                skipped.append(Skip(entry.name, str(reason)))
        return usable, skipped


@dataclass
class Census:
    counts: dict[ClipShape, list[int]] = field(default_factory=dict)
    """For each bucket, a number for each shard."""
    skips: list[int] = field(default_factory=list)
    layouts: list[str] = field(default_factory=list)
    kinds: list[str] = field(default_factory=list)
    encodings: list[dict[str, str]] = field(default_factory=list)
    """Each way in which `encode` made some of the samples."""
    roles: list[str] = field(default_factory=list)
    """Those of the task's that some sample has."""
    uncaptioned: int = 0
    upscaled: int = 0
    sounding: int = 0
    """Counted only for a model that makes sound."""
    fingerprint: str = ""
    """Changes with the samples and their order, but not with where the files are."""


def take_census(shards: Sequence[File], rules: Rules) -> Census:
    key = digest_of(__version__, rules, [astuple(shard) for shard in shards])
    path = cache_dir("census") / f"{key}.json"
    if path.exists():
        stored = json.loads(path.read_text())
        counts = {ClipShape(*shape): numbers for shape, numbers in stored.pop("counts")}
        return Census(counts, **stored)
    census = _count(shards, rules)
    pairs = [(astuple(shape), numbers) for shape, numbers in census.counts.items()]
    write_text(path, json.dumps(vars(census) | {"counts": pairs}))
    return census


def _count(shards: Sequence[File], rules: Rules) -> Census:
    census = Census()
    counts: dict[ClipShape, list[int]] = defaultdict(lambda: [0] * len(shards))
    indexes = with_progress(map_in_threads(load_index, shards), len(shards), "Indexing shards")
    for number, index in enumerate(indexes):
        usable, skipped = rules.sort(index)
        census.skips.append(len(skipped))
        for shape, entry in usable:
            counts[shape][number] += 1
            _note(census.layouts, index.layout)
            _note(census.kinds, entry.kind)
            if entry.kind == "encoded":
                _note(census.encodings, entry.details["encoding"])
            for role in entry.extras(rules.needs.roles):
                _note(census.roles, role.partition(".")[0])
            census.uncaptioned += not entry.caption_digest
            census.sounding += bool(rules.latents.sound) and _sounds(shards[number], entry)
            if entry.info:
                census.upscaled += (
                    entry.info.height < shape.height or entry.info.width < shape.width
                )
        contents = [
            (
                entry.digest,
                entry.caption_digest,
                *((m.size, m.head_checksum) for m in entry.extras(rules.roles).values()),
            )
            for _, entry in usable
        ]
        census.fingerprint = digest_of(census.fingerprint, contents)
    census.counts = dict(sorted(counts.items()))
    return census


def _sounds(shard: File, entry: Entry) -> bool:
    is_known = entry.info is None or entry.info.sound is not None or SOUND_FILE in entry.members
    if is_known or not entry.may_sound:
        return entry.may_sound
    with shard.open() as file:
        return bool(probe(window(file, *entry.members["target"][:2])).sound)


def _note(seen: list[T], value: T) -> None:
    if value not in seen:
        seen.append(value)
