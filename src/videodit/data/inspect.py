"""`videodit inspect`: what each source holds, what is skipped, and a contact sheet."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from videodit.core.console import console, counted, warn, with_progress
from videodit.core.device import Compute
from videodit.core.errors import Unusable, UserError, redact_urls
from videodit.data.encoded import check_fresh
from videodit.data.hold_out import hold_out
from videodit.data.open import Split, describe_source, open_source, open_stream, patterns_of
from videodit.data.order import Unshuffled
from videodit.data.reader import final_caption
from videodit.data.rules import DataSettings
from videodit.data.samples import Viewer
from videodit.data.source import Failure, NothingUsable, SampleRef, ShardSource, Source
from videodit.files import outputs
from videodit.media.html import Media, render
from videodit.models.repository import without_downloads

_MARK = "<title>videodit inspect</title>"


@dataclass(frozen=True)
class _Card:
    """One sample on the page."""

    name: str
    caption: str
    note: str
    views: Mapping[str, Media]
    """The target and each extra, by kind."""


@dataclass(frozen=True)
class _Section:
    """One source on the page."""

    title: str
    facts: Sequence[str]
    cards: Sequence[_Card]
    skipped: Sequence[str]
    unused: Sequence[str] = ()
    """The files that are not samples at all."""


@without_downloads()
def inspect(settings: DataSettings, compute: Compute, page: Path, per_bucket: int) -> None:
    """Print what each source holds, and write its contact sheet, even for one that is refused.

    Any such refusal is raised afterwards. Only latents load a VAE, and nothing is downloaded.
    """
    outputs.check_file(page, _MARK)
    opened: dict[Split, list[Source]] = {"train": [], "val": []}
    sections, errors, shares = list[_Section](), list[UserError](), list[float]()
    for split, sources in opened.items():
        if split == "train" and settings.data.val and not settings.has_training_data:
            continue
        for number, pattern in enumerate(patterns_of(settings, split)):
            try:
                sources.append(open_source(settings, split, number, max_skip_share=1))
            except UserError as error:
                errors.append(error)
                title = f"data.{split}: {redact_urls(pattern)}"
                if isinstance(error, NothingUsable):
                    skipped, unused = list(map(str, error.skips)), list(map(str, error.unused))
                    section = _Section(title, ["it has no usable sample"], [], skipped, unused)
                else:
                    section = _Section(title, [redact_urls(str(error))], [], [])
                sections.append(section)
    try:
        if opened["train"] and not errors:
            opened["train"], _ = hold_out(settings, opened["train"], opened["val"])
            shares = open_stream(settings, opened["train"]).shares
        check_fresh(settings, opened["train"] + opened["val"])
    except UserError as error:
        errors.append(error)
    viewer = Viewer(settings, compute)
    for split, sources in opened.items():
        for number, source in enumerate(sources):
            share = shares[number] if split == "train" and len(shares) > 1 else None
            sections.append(_section(settings, split, source, share, viewer, per_bucket))
    outputs.write_text(page, render("inspect.html", sections=sections), _MARK)
    console.print(f"Open {page}")
    if errors:
        raise errors[0]


def _section(
    settings: DataSettings,
    split: Split,
    source: Source,
    share: float | None,
    viewer: Viewer,
    per_bucket: int,
) -> _Section:
    title, *facts = redact_urls(list(describe_source(source, share, len(source.stats.counts))))
    facts += _about_long_captions(settings, source)
    cards, failed = [], dict[SampleRef, Failure]()
    for number, sample in enumerate(_spread(source, per_bucket)):
        try:
            clip, remark = viewer.read(sample, split, number)
        except Unusable as reason:
            failed[sample] = Failure.of(sample, reason)
            continue
        views, fps = {}, clip.shape.fps
        if clip.pixels is not None:
            views["target"] = Media.encode(clip.pixels, fps, clip.sound, crf=23)
        views |= {kind: Media.encode(pixels, fps, crf=23) for kind, pixels in clip.extras.items()}
        note = ", ".join(filter(None, [str(clip.shape), remark]))
        cards.append(_Card(str(sample), clip.caption, note, views))
    if damaged := {sample.name for sample in failed if sample.start is not None}:
        for sample in source.samples():  # the other windows of those files may be unusable too
            try:
                if sample.name in damaged and sample not in failed:
                    viewer.read(sample, split, 0)
            except Unusable as reason:
                failed[sample] = Failure.of(sample, reason)

    skipped = [str(skip) for skip in [*source.skips(), *failed.values()]]
    console.print(f"data.{split}: {title}", style="bold")
    unused = list(map(str, source.unused()))
    for line in [*facts, *(f"skipped {s}" for s in skipped), *(f"not used: {u}" for u in unused)]:
        console.print(f"  {line}")
    known, limit = sum(source.stats.skips), settings.data.max_skip_share
    count, total = known + sum(each.repeats for each in failed.values()), known + len(source)
    if count > limit * total:
        warn(
            f"training would stop, since {count:,} of the {total:,} samples are unusable, which is "
            f"over data.max_skip_share={limit:g}"
        )
    return _Section(f"data.{split}: {title}", facts, cards, skipped, unused)


def _spread(source: Source, per_bucket: int) -> Iterator[SampleRef]:
    """Yield up to `per_bucket` different samples, evenly spaced through each bucket."""
    for bucket, counts in source.stats.counts.items():
        order, shown = Unshuffled(counts, 1, 0), min(per_bucket, sum(counts))
        places = (order.locate(number * sum(counts) // shown) for number in range(shown))
        yield from dict.fromkeys(source.sample(bucket, *place) for place in places)


def _about_long_captions(settings: DataSettings, source: Source) -> list[str]:
    if not isinstance(source, ShardSource) or settings.model.pretrained is None:
        return []
    try:
        overflows, count = settings.model.caption_overflow(), 0
    except UserError:
        return ["the captions' lengths are not checked, since the tokenizer is not at hand"]
    for shard in with_progress(range(len(source.shards)), len(source.shards), "Reading captions"):
        with source.shards[shard].open() as file:
            count += sum(
                overflows(final_caption(source.rules, file, e)) for _, e in source.entries(shard)
            )
    return [f"{counted(count, 'caption')} past the token limit, and cut there"] if count else []
