"""Opening the config's `data` section as checked sources and their stream. No weights are loaded.

`training/datamodule.py` calls `open_sources`, which takes its shards from `find_shards.py`, and
then `open_stream`, whose `Stream` gives it each step's samples.
"""

from collections.abc import Iterator, Sequence
from dataclasses import astuple, replace
from functools import partial
from typing import Literal

from videodit.core.batch import Conditions
from videodit.core.console import counted, warn
from videodit.core.digest import digest_of
from videodit.core.errors import UserError
from videodit.data.buckets import Grid
from videodit.data.captions import Captions
from videodit.data.counts import NothingUsable, check_skips
from videodit.data.demo import demo_pairs, demo_video
from videodit.data.encoding.manifest import MANIFEST, Manifest, read_prompt
from videodit.data.files import is_remote
from videodit.data.find_shards import find_files, find_shards
from videodit.data.layouts.dataset import Dataset, LayoutOptions
from videodit.data.pack_cache import captions_of, stamp_of
from videodit.data.rules import Rules
from videodit.data.settings import DataSettings
from videodit.data.shards.index import LATENT_KINDS
from videodit.data.shards.reader import Reader
from videodit.data.source import ShardSource, Source
from videodit.data.stream import Stream
from videodit.data.synthetic import SyntheticSource
from videodit.data.views import Views

Split = Literal["train", "val"]
PLAIN = "task=t2v"
"""The `Task.encoding` of latents that have no condition but text."""
RAW_KINDS = ("media", "prompt", "primus_frames")
"""The kinds of samples that have yet to pass through the encoders."""
TABLE_KEYS = ("video_column", "caption_column", "root")
_KEPT_ON_DEVICE = 16
_MUCH = 0.2
"""Footage that no sample holds is reported from this share on."""


def open_sources(settings: DataSettings, split: Split) -> list[Source]:
    """Find, pack, index and check each entry of `data.train` or `data.val`."""
    numbers = range(len(patterns_of(settings, split)))
    return [open_source(settings, split, n, settings.data.max_skip_share) for n in numbers]


def patterns_of(settings: DataSettings, split: Split) -> Sequence[str]:
    """Return the entries of a split. Without `data.train`, the training source is the demo's."""
    data = settings.data
    if split == "val":
        return data.val or ()
    if data.synthetic:
        return ["synthetic"]
    if settings.task.needs.source and data.demo_clips > 1:
        raise UserError(f"task={settings.task.label} has a demo of its own: remove data.demo_clips")
    with_sound = bool(settings.model.geometry().latents.sound)
    clips = partial(demo_video, with_sound=with_sound, count=data.demo_clips)
    return data.train or [str((demo_pairs if settings.task.needs.source else clips)(data.shape))]


def open_source(settings: DataSettings, split: Split, number: int, max_skip_share: float) -> Source:
    """Open one entry of a split, and refuse it if it skips more than this share of its files."""
    data, geometry, is_val = settings.data, settings.model.geometry(), split == "val"
    if data.synthetic and not is_val:
        return SyntheticSource(data.synthetic, data.shape, geometry.latents)
    pattern = patterns_of(settings, split)[number]
    rules = Rules(
        buckets=data.buckets_of(None if is_val else number, geometry),
        latents=geometry.latents,
        allow_empty_captions=data.allow_empty_captions,
        allow_prompts=is_val or settings.trains_on_prompts,
        needs=settings.task.needs,
        grid=Grid.of(geometry),
        window=data.window,
        captions=data.captions,
        previews=is_val,
    )
    reader = Reader(geometry.latents, data.latents_normalized, data.captions, is_val)
    # Runs of the first release trained on a prompt file's comments, and must keep their data.
    keep_comments = not is_val and settings.trains_on_prompts
    try:
        options = layout_options(settings, split)
        shards, loose = find_shards(pattern, options, max_skip_share, keep_comments)
        remarks = (loose.unused, loose.notes) if loose else ((), ())
        source = ShardSource(pattern, shards, rules, reader, data.shuffle_buffer, *remarks)
        if not is_val and settings.takes_teacher_samples and not len(source):
            source = _for_the_teacher(settings, source)
        skipped = sum(source.stats.skips)
        try:
            total = source.stats.files + skipped
            check_skips(pattern, total, skipped, source.skips(), max_skip_share)
        except NothingUsable as error:
            error.unused = list(source.unused())
            raise
        _check_latents(settings, source, split)
    except UserError as error:
        error.args = (f"data.{split}: {error}",)
        raise
    return source


def sampled_sources(settings: DataSettings, sources: list[Source]) -> dict[int, Source]:
    """Return the training sources whose videos the teacher samples, by their number."""
    if not settings.takes_teacher_samples:
        return {}
    return {n: source for n, source in enumerate(sources) if has_kind([source], "prompt")}


def has_sound(sources: list[Source]) -> bool:
    return any(source.stats.sounding for source in sources)


def was_encoded_without(sources: list[Source], prompt: str) -> bool:
    """Return whether all sources are from `videodit encode`, and none has this prompt's text."""
    return all(source.stats.encodings for source in sources) and not stored_prompt(sources, prompt)


def stored_prompt(sources: list[Source], prompt: str) -> Conditions | None:
    """Return a prompt's text tensors, if `videodit encode` stored them with one of the sources."""
    for source in sources:
        for made in source.stats.encodings:
            assert isinstance(source, ShardSource)
            if stored := read_prompt(source.shards[0], prompt, made["text"]):
                return stored
    return None


def open_stream(settings: DataSettings, sources: list[Source]) -> Stream:
    """Mix the training sources into a stream. A setting with no effect on them is an error."""
    data = settings.data
    if data.latents_normalized is not None and not has_kind(sources, "primus_latents", "tfrecord"):
        raise UserError(
            "data.latents_normalized is only for Primus's or MaxDiffusion's latents: remove it"
        )
    _check_table_keys(settings)
    has_masks = any("mask" in s.stats.roles or s.stats.encodings for s in sources)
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
    )


def is_resident(settings: DataSettings, sources: list[Source]) -> bool:
    """Return whether the training samples are encoded once, and kept."""
    few = sum(map(len, sources)) <= settings.data.keep_encoded
    varies = settings.data.views.is_random or settings.task.draws_inputs
    return settings.data.repeat_batch or (few and not varies)


def keeps_on_host(settings: DataSettings, samples: int) -> bool:
    """Return whether so many resident samples wait on the host, and not on the device."""
    return samples > _KEPT_ON_DEVICE and not settings.data.repeat_batch


def has_kind(sources: list[Source], *kinds: str) -> bool:
    return any(kind in source.stats.kinds for source in sources for kind in kinds)


def layout_options(settings: DataSettings, split: Split) -> LayoutOptions:
    data = settings.data
    takes_uncaptioned = data.allow_empty_captions or bool(data.captions)
    return LayoutOptions(
        data.video_column, data.caption_column, data.root, takes_uncaptioned, split
    )


def manifest_of(pattern: str, options: LayoutOptions) -> Manifest:
    """Return a source's manifest as it is now, whose digests change when any of its files does."""
    if isinstance(found := find_files(pattern, options), Dataset):
        return Manifest(pattern, options, stamp_of(found), captions_of(found))
    return Manifest(pattern, options, digest_of(list(map(astuple, found))))


def framing(rules: Rules) -> str:
    """Describe the settings that decide which pixels are encoded. Encoded tars record this text."""
    window = "in all windows" if rules.window == "all" else f"from the {rules.window}"
    return f"{rules.buckets}, {window}"


def task_encoding(settings: DataSettings) -> str:
    return settings.task.encoding(settings.model.inputs())


def _for_the_teacher(settings: DataSettings, source: ShardSource) -> ShardSource:
    """Open a source that has no video again, as prompts for the teacher to sample."""
    data, needs = settings.data, source.rules.needs
    if needs.motion and "source" in needs.roles:  # there is no video to take the picture from
        needs = replace(needs, source=True)
    rules = replace(source.rules, allow_prompts=True, needs=needs)
    source = ShardSource(source.pattern, source.shards, rules, source.reader, data.shuffle_buffer)
    if len(source) and data.views.is_random:
        raise UserError(
            f"{source.pattern} holds prompts, whose samples cannot be cropped, flipped or cut: "
            "remove data.crop, data.flip and data.window"
        )
    return source


def _check_table_keys(settings: DataSettings) -> None:
    data = settings.data
    if given := [key for key in TABLE_KEYS if getattr(data, key) is not None]:
        named: list[tuple[Split, tuple[str, ...]]] = [
            ("train", data.train or ()),
            ("val", data.val or ()),
        ]
        found = (
            find_files(p, layout_options(settings, split))
            for split, patterns in named
            for p in patterns
        )
        if not any(isinstance(files, Dataset) and files.listed for files in found):
            raise UserError(
                f"data.{given[0]} is for a metadata file, and no source has one: remove it"
            )


def _check_latents(settings: DataSettings, source: ShardSource, split: Split) -> None:
    """Raise UserError if a source holds latents that do not fit the model, task or augmentation."""
    if not has_kind([source], *LATENT_KINDS):
        return
    if has_kind([source], "primus_latents", "tfrecord") and task_encoding(settings) != PLAIN:
        raise UserError(
            f"{source.pattern} holds latents and text alone, and {task_encoding(settings)} needs "
            "the pixels: train on the videos, or on what `videodit encode` makes of them"
        )
    views = settings.data.views
    if split == "train" and (views.is_random or (views != Views() and not source.stats.encodings)):
        raise UserError(
            f"{source.pattern} holds latents, which cannot be cropped, flipped or cut: remove "
            "data.crop, data.flip and data.window"
        )
    if settings.data.captions and not source.stats.encodings:
        raise UserError(
            f"{source.pattern} holds text embeddings, to which nothing can be added: remove "
            "data.trigger and data.default_caption"
        )
    for shape in source.stats.counts:
        settings.model.geometry().check(shape, f"in {source.pattern}, ")
    unnormalised = any(
        not source.reader.is_normalized(kind) for kind in source.stats.kinds if kind in LATENT_KINDS
    )
    if unnormalised and source.rules.latents.mean is None:
        raise UserError(
            f"{source.pattern} is taken to hold raw VAE latents, and this model has no such VAE: "
            "set model.pretrained, or data.latents_normalized=true"
        )
    if source.stats.encodings:
        _check_encoding(settings, source)


def _check_encoding(settings: DataSettings, source: ShardSource) -> None:
    """Raise UserError if `videodit encode` made a source with other settings or encoders."""
    again = "run `videodit encode` again with these settings"
    ours = settings.model.encoder_ids_at_hand(["codec", "sound"] if settings.validates else [])
    for made in source.stats.encodings:
        if made["framing"] != framing(source.rules):
            raise UserError(
                f"{source.pattern} was encoded as {made['framing']}, and the config asks for "
                f"{framing(source.rules)}: change the config, or {again}"
            )
        if (task := made.get("task", PLAIN)) != task_encoding(settings):
            raise UserError(
                f"{source.pattern} was encoded for {task}, and the config asks for "
                f"{task_encoding(settings)}: change the config, or {again}"
            )
        captions = made.get("captions", str(Captions()))
        if settings.data.captions and captions != str(settings.data.captions):
            raise UserError(
                f"{source.pattern} was encoded with {captions}, and the config asks for "
                f"{settings.data.captions}: change the config, or {again}"
            )
        if "decoding" not in made:
            warn(
                f"{source.pattern} was encoded before mirrors, crops, interlacing, colour profiles "
                "and the timing of controls were read as they are now. If its clips have those, "
                f"{again}, which encodes only them"
            )
        for part in ours:
            if part not in made:
                continue
            label = {"codec": "VAE", "sound": "audio VAE"}.get(part, f"{part} encoder")
            if ours[part] is None:
                warn(f"the {label}'s weights are absent, so {source.pattern} is taken on trust")
            elif ours[part] != made[part]:
                raise UserError(f"{source.pattern} was encoded with another {label}: {again}")

    manifest = Manifest.load(source.shards[0].sibling(MANIFEST))
    if manifest and not is_remote(manifest.source):
        try:
            now = manifest_of(manifest.source, manifest.options)
        except UserError:
            return  # the originals need not be on this machine
        if now.stamp != manifest.stamp or manifest.captions not in (None, now.captions):
            warn(f"{manifest.source} has changed since it was encoded: {again} to take that in")


def describe_source(source: Source, share: float | None = None) -> Iterator[str]:
    """Yield the lines about a source that the banner and `videodit inspect` print."""
    stats = source.stats
    mixed = "" if share is None else f", {share:.1%} of the mix"
    yield f"{source.pattern} ({counted(len(source), 'sample')}{mixed})"
    yield f"layout: {' and '.join(stats.layouts)}"
    for shape, counts in stats.counts.items():
        yield f"{sum(counts):,} of {shape}"
    notes = {
        "skipped": sum(stats.skips),
        "with sound": stats.sounding,
        "upscaled": stats.upscaled,
        "with no caption": stats.uncaptioned,
    }
    if any(notes.values()):
        yield ", ".join(f"{count:,} {note}" for note, count in notes.items() if count)
    if isinstance(source, ShardSource):
        yield from _what_is_left_out(source)
    yield from source.notes
    for kind in stats.kinds:
        if kind in LATENT_KINDS and kind != "encoded" and isinstance(source, ShardSource):
            state = "already" if source.reader.is_normalized(kind) else "not yet"
            yield f"its latents are taken as {state} normalised (data.latents_normalized)"


def _what_is_left_out(source: ShardSource) -> Iterator[str]:
    """Yield a line on each way in which much of a source goes unseen, with the setting to use."""
    stats, rules = source.stats, source.rules
    if stats.cropped:
        fix = "" if rules.buckets.is_auto else ": data.buckets.auto=true keeps their shapes"
        yield f"{stats.cropped:,} cropped by more than a fifth{fix}"
    if stats.unseen_seconds > _MUCH * stats.seconds:
        fix = "data.buckets.auto=true" if rules.window == "all" else "data.window=all"
        fix = "" if rules.window == "all" and rules.buckets.is_auto else f": {fix} uses more"
        yield f"{stats.unseen_seconds:,.1f} of the {stats.seconds:,.1f} seconds are never seen{fix}"
    if others := stats.unused + len(source.unused_files):
        yield f"{counted(others, 'other file')} not used, which `videodit inspect` lists"
