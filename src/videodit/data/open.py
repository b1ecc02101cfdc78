"""Opening the config's `data` section as checked sources and their stream. No weights are loaded.

`training/datamodule.py` calls `open_sources`, which takes its shards from `find_shards.py`, and
then `open_stream`, whose `Stream` gives it each step's samples.
"""

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Literal

import psutil

from videodit.core.console import counted
from videodit.core.errors import UserError
from videodit.core.shapes import ClipShape
from videodit.data.buckets import Grid
from videodit.data.encoded import check_latents, framed_as
from videodit.data.find_shards import find_files
from videodit.data.generated import SyntheticSource, demo_pairs, demo_video
from videodit.data.layouts.dataset import Dataset, LayoutOptions
from videodit.data.pack import pack_into_cache
from videodit.data.rules import DataSettings, Rules
from videodit.data.shards.index import LATENT_KINDS
from videodit.data.source import ShardSource, Source, check_skips
from videodit.data.spec import DataSpec
from videodit.data.stream import Stream

Split = Literal["train", "val"]
RAW_KINDS = ("media", "prompt", "primus_frames")
"""The kinds of samples that have yet to pass through the encoders."""
TABLE_KEYS = ("video_column", "caption_column", "root")
_KEPT_ON_DEVICE = 16
_MOST_KEPT = 2000
"""`data.keep_encoded=auto` stops here, since every launch waits for all of them to be encoded."""
_KEPT_SHARE = 0.25
"""The share of the host's memory that `data.keep_encoded=auto` may fill."""
_MUCH = 0.2
"""Footage that no sample holds is reported from this share on."""


def open_sources(settings: DataSettings, split: Split) -> list[Source]:
    """Find, pack, index and check each entry of `data.train` or `data.val`."""
    numbers = range(len(patterns_of(settings, split)))
    return [open_source(settings, split, n, settings.data.max_skip_share) for n in numbers]


def patterns_of(settings: DataSettings, split: Split) -> Sequence[str]:
    """Return the entries of a split, or raise UserError if there is nothing to train on."""
    data = settings.data
    if split == "val":
        return data.val or ()
    if data.synthetic:
        return ["synthetic"]
    if not settings.has_training_data:
        raise UserError(
            "there is no data for this model: add data.train=CLIPS, or data.demo_clips=1 to try it "
            "on the demo's clip"
        )
    if settings.task.needs.source and settings.demo_clips > 1:
        raise UserError(f"task={settings.task.label} has a demo of its own: remove data.demo_clips")
    with_sound = bool(settings.model.geometry().latents.sound)
    clips = partial(demo_video, with_sound=with_sound, count=settings.demo_clips)
    return data.train or [str((demo_pairs if settings.task.needs.source else clips)(data.shape))]


def open_source(settings: DataSettings, split: Split, number: int, max_skip_share: float) -> Source:
    """Open one entry of a split, and refuse it if it skips more than this share of samples."""
    data, geometry, is_val = settings.data, settings.model.geometry(), split == "val"
    if data.synthetic and not is_val:
        return SyntheticSource(data.synthetic, data.shape, geometry.latents)
    pattern = patterns_of(settings, split)[number]
    rules = Rules(
        buckets=data.buckets_of(None if is_val else number, geometry),
        latents=geometry.latents,
        allow_empty_captions=data.allow_empty_captions is not False,
        allow_prompts=is_val or settings.trains_on_prompts,
        needs=settings.task.needs,
        grid=Grid.of(geometry),
        window=data.window,
        overlap=data.overlap,
        captions=data.captions,
        previews=is_val,
        latents_normalized=data.latents_normalized,
    )
    try:
        found = find_files(pattern, options := layout_options(settings, split))
        if not isinstance(found, Dataset):
            source = ShardSource(pattern, found, rules, data.shuffle_buffer)
        elif found.unread and rules.needs.roles:  # pictures that this task may need
            raise UserError(found.unread[0])
        else:
            shards, remarks = pack_into_cache(found, pattern, options), (found.unused, found.notes)
            source = ShardSource(pattern, shards, rules, data.shuffle_buffer, *remarks)
        if not is_val and settings.takes_teacher_samples and not len(source):
            source = _for_the_teacher(settings, source)
        skipped = sum(source.stats.skips)
        total = len(source) + skipped
        check_skips(pattern, total, skipped, source.skips(), max_skip_share, source.unused())
        if data.allow_empty_captions is None and 2 * source.stats.uncaptioned > source.stats.files:
            raise UserError(
                f"most files of {pattern} have no caption, such as "
                f"{source.stats.first_uncaptioned[0]}: write each one's into NAME.txt beside it, "
                "or add data.trigger=WORD or data.default_caption=TEXT. To train without captions, "
                "add data.allow_empty_captions=true"
            )
        check_latents(settings, source, None if is_val else number)
        for shape in source.stats.counts:
            geometry.check(shape, f"in {pattern}, ")
    except UserError as error:
        error.args = (f"data.{split}: {error}",)
        raise
    return source


def _for_the_teacher(settings: DataSettings, source: ShardSource) -> ShardSource:
    """Open a source that has no video again, as prompts for the teacher to sample."""
    data, needs = settings.data, source.rules.needs
    if needs.motion and "source" in needs.roles:  # there is no video to take the picture from
        needs = replace(needs, source=True)
    holds_out = settings.needs_held_out or data.hold_out != "auto"
    rules = replace(source.rules, allow_prompts=True, needs=needs, holds_out_prompts=holds_out)
    source = ShardSource(source.pattern, source.shards, rules, data.shuffle_buffer)
    if len(source) and data.views.is_random:
        raise UserError(
            f"{source.pattern} holds prompts, whose samples cannot be cropped, flipped or cut: "
            "remove data.crop, data.flip and data.window"
        )
    return source


def layout_options(settings: DataSettings, split: Split) -> LayoutOptions:
    data = settings.data
    takes_uncaptioned = data.allow_empty_captions is not False or bool(data.captions)
    return LayoutOptions(
        data.video_column, data.caption_column, data.root, takes_uncaptioned, split
    )


def open_stream(settings: DataSettings, sources: list[Source]) -> Stream:
    """Mix the training sources into a stream. A setting with no effect on them is an error."""
    data = settings.data
    if data.latents_normalized is not None and not has_kind(sources, "primus_latents", "tfrecord"):
        raise UserError(
            "data.latents_normalized is only for Primus's or MaxDiffusion's latents: remove it"
        )
    if given := [key for key in TABLE_KEYS if getattr(data, key) is not None]:
        splits: dict[Split, Sequence[str]] = {"train": data.train or (), "val": data.val or ()}
        found = (find_files(p, layout_options(settings, s)) for s in splits for p in splits[s])
        if not any(isinstance(files, Dataset) and files.listed for files in found):
            raise UserError(
                f"data.{given[0]} is for a metadata file, and no source has one: remove it"
            )
    has_masks = any("mask" in s.stats.extra_kinds or s.stats.encodings for s in sources)
    if settings.task.loss_mask and not (has_masks or settings.task.draws_inputs):
        raise UserError("task.loss_mask=true has no effect, since no sample has a mask: remove it")
    return Stream(
        sources,
        data.weights,
        seed=settings.seed,
        global_batch_size=settings.global_batch_size,
        order=data.order,
        shuffle_buffer=data.shuffle_buffer,
        views=data.views,
        repeat_batch=data.repeat_batch,
        multiples=batch_multiples(settings, sources),
    )


def batch_multiples(settings: DataSettings, sources: list[Source]) -> dict[ClipShape, int]:
    """Return how many times the batch each bucket takes, under `data.batch_tokens`.

    None takes more than the largest bucket, with its text, so a plan of that one holds for all.
    """
    geometry, limit = settings.model.geometry(), settings.data.batch_tokens or 0
    tokens = {shape: geometry.tokens(shape) for source in sources for shape in source.stats.counts}
    text, most = geometry.latents.text_tokens, max(tokens.values())
    return {s: max(1, min(limit // n, (most + text) // (n + text))) for s, n in tokens.items()}


def places_in_an_epoch(settings: DataSettings, sources: list[Source]) -> float:
    """Return how many places in batches all the samples fill. Small ones may share a place."""
    multiples = batch_multiples(settings, sources)
    counts = (each for source in sources for each in source.stats.counts.items())
    return sum(sum(own) / multiples[shape] for shape, own in counts)


def as_opened(settings: DataSettings, sources: list[Source]) -> DataSpec:
    """Return the `data` section with what the training sources decide, for the run to record.

    That is how many files are held out, and the framing of sources that are all encoded alike.
    """
    data = settings.data
    if all(source.stats.encodings for source in sources):
        framings = {
            framed_as(settings, made["framing"], number)
            for number, source in enumerate(sources)
            for made in source.stats.encodings
        }
        data = (framings.pop() if len(framings) == 1 else None) or data
    if (names := sources[0].held_out) is None:
        return data
    return data.model_copy(update={"hold_out": len(names)})


def sampled_sources(settings: DataSettings, sources: list[Source]) -> dict[int, Source]:
    """Return the training sources whose videos the teacher samples, by their number."""
    if not settings.takes_teacher_samples:
        return {}
    return {n: source for n, source in enumerate(sources) if has_kind([source], "prompt")}


def has_sound(sources: list[Source]) -> bool:
    return any(source.stats.sounding for source in sources)


def is_resident(settings: DataSettings, sources: list[Source]) -> bool:
    """Return whether the training samples are encoded once, and kept."""
    count, most = sum(map(len, sources)), settings.data.keep_encoded
    if most == "auto":
        shapes = (shape for source in sources for shape in source.stats.counts)
        latents = settings.model.geometry().latents
        video = max(math.prod(latents.latent_shape(shape)) for shape in shapes)
        # A task's conditions take up to six times the room of the latents, as VACE's do.
        numbers = video * (7 if settings.task.needs.roles else 1)
        numbers += sum(math.prod(tensor.shape) for tensor in latents.text_tensors)
        limits = [psutil.virtual_memory().total]
        with suppress(OSError):  # a container or Slurm may limit this job
            own = Path(Path("/proc/self/cgroup").read_text().strip().rpartition(":")[2].lstrip("/"))
            files = (Path("/sys/fs/cgroup", group, "memory.max") for group in (own, *own.parents))
            texts = (file.read_text().strip() for file in files if file.exists())
            limits += [int(text) for text in texts if text.isdigit()]
        room = _KEPT_SHARE * min(limits) / settings.ranks_on_host
        most = max(_KEPT_ON_DEVICE, min(_MOST_KEPT, int(room / (4 * numbers))))
    varies = settings.data.views.is_random or settings.task.draws_inputs
    return settings.data.repeat_batch or (count <= most and not varies)


def keeps_on_host(settings: DataSettings, samples: int) -> bool:
    """Return whether so many resident samples wait on the host, and not on the device."""
    return samples > _KEPT_ON_DEVICE and not settings.data.repeat_batch


def has_kind(sources: list[Source], *kinds: str) -> bool:
    return any(kind in source.stats.kinds for source in sources for kind in kinds)


def describe_source(source: Source, share: float | None = None, buckets: int = 12) -> Iterator[str]:
    """Yield the lines about a source that the banner and `videodit inspect` print.

    They list only so many `buckets`, those with the most samples.
    """
    stats = source.stats
    mixed = "" if share is None else f", {share:.1%} of the mix"
    yield f"{source.pattern} ({counted(len(source), 'sample')}{mixed})"
    yield f"layout: {' and '.join(stats.layouts)}"
    counts = Counter({shape: sum(each) for shape, each in stats.counts.items()})
    shown = dict(counts.most_common(buckets))
    yield from (f"{count:,} of {shape}" for shape, count in sorted(shown.items()))
    if others := len(counts) - len(shown):
        yield f"{len(source) - sum(shown.values()):,} in {counted(others, 'other bucket')}"
    notes = {
        "skipped": sum(stats.skips),
        "with sound": stats.sounding,
        "upscaled": stats.upscaled,
    }
    if any(notes.values()):
        yield ", ".join(f"{count:,} {note}" for note, count in notes.items() if count)
    if names := stats.first_uncaptioned:
        more = " and others" if stats.uncaptioned > len(names) else ""
        yield f"{stats.uncaptioned:,} used with no caption: {', '.join(names)}{more}"
    if isinstance(source, ShardSource):
        rules = source.rules
        if stats.cropped:
            fix = "" if rules.buckets.is_auto else ": data.buckets.auto=true keeps their shapes"
            yield f"{stats.cropped:,} cropped by more than a fifth{fix}"
        if stats.unseen_seconds > _MUCH * stats.seconds:
            fix = "data.buckets.auto=true" if rules.window == "all" else "data.window=all"
            fix = "" if rules.window == "all" and rules.buckets.is_auto else f": {fix} uses more"
            unseen = stats.unseen_seconds
            yield f"{unseen:,.1f} of the {stats.seconds:,.1f} seconds are never seen{fix}"
        if others := stats.unused + len(source.unused_files):
            yield f"{counted(others, 'other file')} not used, which `videodit inspect` lists"
    yield from source.notes
    yield from dict.fromkeys(f"encoded as {made['framing']}" for made in stats.encodings)
    for kind in stats.kinds:
        if kind in LATENT_KINDS and kind != "encoded" and isinstance(source, ShardSource):
            state = "already" if source.rules.is_normalized(kind) else "not yet"
            yield f"its latents are taken as {state} normalised (data.latents_normalized)"
