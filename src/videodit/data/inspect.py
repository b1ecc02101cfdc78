"""`videodit inspect`: what each source holds, what is skipped, and a contact sheet."""

from collections.abc import Iterator
from pathlib import Path

from videodit.core import outputs
from videodit.core.batch import Clip, EncodedClip, to_pixels
from videodit.core.console import console, counted, with_progress
from videodit.core.device import Compute
from videodit.core.errors import Unusable
from videodit.core.seeding import Slot, derive_seed
from videodit.data.contact_sheet import Card, Section, render
from videodit.data.open import Split, describe_source, open_sources, open_stream
from videodit.data.order import Unshuffled
from videodit.data.settings import DataSettings
from videodit.data.shards.reader import VISUAL_ROLES
from videodit.data.shards.tar import read_caption
from videodit.data.source import SampleRef, ShardSource, Source
from videodit.media.frames import View
from videodit.models.encoders import Encoders

_MARK = "<title>videodit inspect</title>"


def inspect(settings: DataSettings, compute: Compute, page: Path, per_bucket: int) -> None:
    """Print what each source holds, and write its contact sheet. Only latents load a VAE."""
    outputs.check_file(page, _MARK)
    train, val = (open_sources(settings, split) for split in ("train", "val"))
    shares = open_stream(settings, train).shares if len(train) > 1 else [None]
    encoders = Encoders(settings.model, compute)
    sections = [
        _section(settings, "train", *pair, encoders, per_bucket)
        for pair in zip(train, shares, strict=True)
    ]
    sections += [_section(settings, "val", source, None, encoders, per_bucket) for source in val]
    outputs.write_text(page, render(sections), _MARK)
    console.print(f"Open {page}")


def _section(
    settings: DataSettings,
    split: Split,
    source: Source,
    share: float | None,
    encoders: Encoders,
    per_bucket: int,
) -> Section:
    title, *facts = describe_source(source, share)
    if truncated := _count_truncated(settings, source):
        facts.append(f"{counted(truncated, 'caption')} past the token limit, and cut there")
    cards, skipped = [], [str(skip) for skip in source.skips()]
    for number, sample in enumerate(_spread(source, per_bucket)):
        views = settings.data.views
        view = (
            views.draw(Slot(derive_seed(settings.seed, "inspect"), number, 0))
            if split == "train"
            else views.fixed
        )
        try:
            clip, problem = _read(sample, view)
        except Unusable as reason:
            skipped.append(f"{sample.name}: {reason}")
            continue
        if isinstance(clip, Clip):
            pictures = {} if clip.pixels is None else {"target": clip.pixels}
            pictures, note, sound = pictures | clip.extras, f"{clip.shape}{problem}", clip.sound
        else:
            ready = encoders.ready(clip)
            video = encoders.codec.decode(settings.task.video(ready.latents, ready.conditions))
            pictures, note = {"target": to_pixels(video).cpu()}, f"{clip.shape}, from latents"
            sound = encoders.heard(ready.latents, ready.conditions)
        cards.append(Card(clip.name, clip.caption, note, clip.shape.fps, pictures, sound))

    console.print(f"data.{split}: {title}", style="bold")
    for line in [*facts, *(f"skipped {skip}" for skip in skipped)]:
        console.print(f"  {line}")
    return Section(f"data.{split}: {title}", facts, cards, skipped)


def _read(sample: SampleRef, view: View) -> tuple[Clip | EncodedClip, str]:
    """Read a sample with its extras, or without them and with a note if one is unusable.

    A task that does not use that extra still trains on the sample.
    """
    try:
        return sample.read(view, VISUAL_ROLES), ""
    except Unusable as reason:
        return sample.read(view), f"; {reason}"


def _spread(source: Source, per_bucket: int) -> Iterator[SampleRef]:
    """Yield up to `per_bucket` samples, evenly spaced through each bucket."""
    for bucket, counts in source.stats.counts.items():
        order, shown = Unshuffled(counts, 1, 0), min(per_bucket, sum(counts))
        for number in range(shown):
            yield source.sample(bucket, *order.locate(number * sum(counts) // shown))


def _count_truncated(settings: DataSettings, source: Source) -> int:
    if not isinstance(source, ShardSource) or settings.model.pretrained is None:
        return 0
    overflows, count = settings.model.caption_overflow(), 0
    for shard in with_progress(range(len(source.shards)), len(source.shards), "Reading captions"):
        with source.shards[shard].open() as file:
            count += sum(overflows(read_caption(file, e.members)) for _, e in source.entries(shard))
    return count
