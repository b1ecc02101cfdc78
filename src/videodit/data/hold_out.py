"""Holding whole files out of `data.train`, so that validation has clips that never train.

Files are chosen by a hash of their names. So every rank chooses alike, a folder and its encoded
tars lose the same files, and adding files seldom changes the choice.
"""

from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from itertools import product
from pathlib import Path

from videodit.core.errors import UserError
from videodit.data.find_shards import find_files
from videodit.data.layouts.dataset import Dataset
from videodit.data.open import Split, layout_options
from videodit.data.rules import DataSettings
from videodit.data.source import SampleRef, ShardSource, Source
from videodit.files.checksums import digest_of

_AUTO_FROM = 50
"""`data.hold_out=auto` holds out `_AUTO_FILES` of a dataset with at least this many files."""
_AUTO_FILES = 4


def hold_out(
    settings: DataSettings, sources: list[Source], val: list[Source]
) -> tuple[list[Source], list[Source]]:
    """Return the training sources without the files of `data.hold_out`, and sources of those."""
    count, share = settings.data.hold_out, 2
    files = sum(len(source.stats.first_by_hash) for source in sources)
    if count == "auto" and settings.needs_held_out:
        count = 0 if has_videos(val) else min(_AUTO_FILES, max(1, files // 4))
    elif count == "auto":
        if files < _AUTO_FROM:
            return sources, []
        count = _AUTO_FILES if settings.validates and not has_videos(val) else 0
        share = 10  # a small source beside a large one keeps all of its files
    offers = (source.stats.first_by_hash for source in sources)
    offered = {name for names in offers for name in names[: len(names) // share]}
    if settings.data.hold_out != "auto" and count > len(offered):
        raise UserError(
            f"data.hold_out={count} is more than half of the files of data.train: use at most "
            f"{len(offered)}"
        )
    names = tuple(sorted(offered, key=digest_of)[:count])
    kept, held = list[Source](), list[Source]()
    for source in sources:
        if isinstance(source, ShardSource) and set(names) & set(source.stats.first_by_hash):
            rules = replace(source.rules, held_out=names, only_held_out=True)
            held.append(_HeldOut(source.pattern, source.shards, rules, source.shuffle_buffer))
            source = _Kept(source, names)
        source.held_out = names
        kept.append(source)
    return kept, held


def held_out_of(settings: DataSettings, val: list[Source], held: list[Source]) -> list[Source]:
    """Return the sources whose loss is held out: those of `data.val`, or else of `hold_out`."""
    if not (videos := [source for source in val if has_videos([source])]):
        return held

    def files(pattern: str, split: Split) -> set[object]:
        found = find_files(pattern, layout_options(settings, split))
        return {item.target for item in found.items} if isinstance(found, Dataset) else set(found)

    for source, trained in product(videos, settings.data.train or ()):
        is_inside = Path(source.pattern).is_relative_to(trained)
        if is_inside and files(source.pattern, "val") & files(trained, "train") - {None}:
            return []  # these clips train too
    return videos


def has_videos(sources: list[Source]) -> bool:
    """Return whether any sample has a video or its latents, and so a loss."""
    return any(kind != "prompt" for source in sources for kind in source.stats.kinds)


class _Kept(ShardSource):
    """What is left of a source for training. A run still knows its data by all of the files."""

    def __init__(self, whole: ShardSource, names: tuple[str, ...]) -> None:
        rules, remarks = replace(whole.rules, held_out=names), (whole.unused_files, whole.notes)
        super().__init__(whole.pattern, whole.shards, rules, whole.shuffle_buffer, *remarks)
        if not len(self):
            raise UserError(f"{self.pattern} has only files that are held out: set data.hold_out=0")
        self.stats.fingerprint, self._whole = whole.stats.fingerprint, whole
        own = ", ".join(sorted(set(names) & set(whole.stats.first_by_hash)))
        self.notes = [f"held out for validation (data.hold_out): {own}", *self.notes]

    def files(self) -> dict[str, tuple[str, str]]:
        return self._whole.files()


class _HeldOut(ShardSource):
    """The held-out files of a source."""

    def samples(self) -> Iterator[SampleRef]:
        """Yield a sample of each file in turn, so that the first few are of different files."""
        seen, turns = Counter[str](), dict[SampleRef, int]()
        for sample in dict.fromkeys(super().samples()):
            turns[sample] = seen[sample.name]
            seen[sample.name] += 1
        return iter(sorted(turns, key=turns.__getitem__))
