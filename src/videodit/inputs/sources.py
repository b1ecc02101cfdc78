"""From the `data` section to checked sources and their stream. No weights are loaded."""

from dataclasses import astuple
from functools import partial
from typing import Literal

from videodit.config.specs import Config
from videodit.core.console import warn
from videodit.core.digest import digest_of
from videodit.core.errors import UserError
from videodit.data.census import Rules
from videodit.data.encoded import MANIFEST, Manifest
from videodit.data.files import is_remote
from videodit.data.layouts.dataset import Dataset, LayoutOptions
from videodit.data.locate import demo_pairs, demo_video, find_files, find_shards
from videodit.data.pack_cache import stamp_of
from videodit.data.shards.index import LATENT_KINDS
from videodit.data.shards.reader import Reader
from videodit.data.skips import check_skips
from videodit.data.source import ShardSource, Source
from videodit.data.stream import Stream
from videodit.data.synthetic import SyntheticSource
from videodit.data.views import Views

Split = Literal["train", "val"]
PLAIN = "task=t2v"
"""The encoding of latents that have no condition but text."""
RAW_KINDS = ("media", "prompt", "primus_frames")
"""Of samples that have yet to pass through the encoders."""
TABLE_KEYS = ("video_column", "caption_column", "root")


def open_sources(config: Config, split: Split) -> list[Source]:
    data, latents = config.data, config.model.geometry().latents
    if split == "train" and data.synthetic:
        return [SyntheticSource(data.synthetic, data.shape, latents)]
    needs = config.task.needs
    if needs.source and data.demo_clips > 1:
        raise UserError(f"task={config.task.label} has a demo of its own: remove data.demo_clips")
    clips = partial(demo_video, with_sound=bool(latents.sound), count=data.demo_clips)
    demo = demo_pairs if needs.source else clips
    patterns = data.val or [] if split == "val" else data.train or [str(demo(data.shape))]
    prompts = split == "val" or not config.method.needs_videos
    rules = Rules(data.all_buckets, latents, data.allow_empty_captions, prompts, needs)
    reader = Reader(latents, data.latents_normalized)
    sources: list[Source] = []
    try:
        for pattern in patterns:
            shards = find_shards(pattern, layout_options(config, split), data.max_skip_share)
            source = ShardSource(pattern, shards, rules, reader, data.shuffle_buffer)
            skipped = sum(source.census.skips)
            check_skips(
                pattern, len(source) + skipped, skipped, source.skips(), data.max_skip_share
            )
            _check_latents(config, source, split)
            sources.append(source)
    except UserError as error:
        raise UserError(f"data.{split}: {error}") from None
    return sources


def fitted_to(config: Config, sources: list[Source]) -> Config:
    """With whatever the model left for its training data to decide."""
    return config.with_sound(any(source.census.sounding for source in sources))


def open_stream(config: Config, sources: list[Source]) -> Stream:
    data = config.data
    if data.latents_normalized is not None and not has_kind(sources, "primus_latents", "tfrecord"):
        raise UserError(
            "data.latents_normalized is only for Primus's or MaxDiffusion's latents: remove it"
        )
    _check_table_keys(config)
    has_masks = any("mask" in s.census.roles or s.census.encodings for s in sources)
    if config.task.loss_mask and not (has_masks or config.task.draws_inputs):
        raise UserError("task.loss_mask=true has no effect, since no sample has a mask: remove it")
    return Stream(
        sources,
        data.weights,
        seed=config.seed,
        global_batch_size=config.global_batch_size,
        order=data.order,
        shuffle_buffer=data.shuffle_buffer,
        views=data.views,
        repeat_batch=data.repeat_batch,
    )


def is_resident(config: Config, sources: list[Source]) -> bool:
    """Whether the samples that training reads are encoded once, and kept on the device."""
    few = sum(map(len, sources)) <= config.data.keep_encoded
    varies = config.data.views.is_random or config.task.draws_inputs
    return config.data.repeat_batch or (few and not varies)


def has_kind(sources: list[Source], *kinds: str) -> bool:
    return any(kind in source.census.kinds for source in sources for kind in kinds)


def layout_options(config: Config, split: Split) -> LayoutOptions:
    data = config.data
    return LayoutOptions(
        data.video_column, data.caption_column, data.root, data.allow_empty_captions, split
    )


def source_stamp(pattern: str, options: LayoutOptions) -> str:
    """Changes when a file of the source does."""
    found = find_files(pattern, options)
    return stamp_of(found) if isinstance(found, Dataset) else digest_of(list(map(astuple, found)))


def framing(config: Config) -> str:
    """The settings that decide which pixels are encoded."""
    return f"{config.data.all_buckets}, from the {config.data.window}"


def task_encoding(config: Config) -> str:
    return config.task.encoding(config.model.inputs())


def _check_table_keys(config: Config) -> None:
    data = config.data
    if given := [key for key in TABLE_KEYS if getattr(data, key) is not None]:
        named: list[tuple[Split, tuple[str, ...]]] = [
            ("train", data.train or ()),
            ("val", data.val or ()),
        ]
        found = (
            find_files(p, layout_options(config, split))
            for split, patterns in named
            for p in patterns
        )
        if not any(isinstance(files, Dataset) and files.listed for files in found):
            raise UserError(
                f"data.{given[0]} is for a metadata file, and no source has one: remove it"
            )


def _check_latents(config: Config, source: ShardSource, split: Split) -> None:
    if not has_kind([source], *LATENT_KINDS):
        return
    if has_kind([source], "primus_latents", "tfrecord") and task_encoding(config) != PLAIN:
        raise UserError(
            f"{source.pattern} holds latents and text alone, and {task_encoding(config)} needs the "
            "pixels: train on the videos, or on what `videodit encode` makes of them"
        )
    views = config.data.views
    if split == "train" and (views.is_random or (views != Views() and not source.census.encodings)):
        raise UserError(
            f"{source.pattern} holds latents, which cannot be cropped, flipped or cut: remove "
            "data.crop, data.flip and data.window"
        )
    for shape in source.census.counts:
        config.model.geometry().check(shape, f"in {source.pattern}, ")
    unnormalised = any(
        not source.reader.is_normalized(kind)
        for kind in source.census.kinds
        if kind in LATENT_KINDS
    )
    if unnormalised and source.rules.latents.mean is None:
        raise UserError(
            f"{source.pattern} is taken to hold raw VAE latents, and this model has no such VAE: "
            "set model.pretrained, or data.latents_normalized=true"
        )
    if source.census.encodings:
        _check_encoding(config, source)


def _check_encoding(config: Config, source: ShardSource) -> None:
    again = "run `videodit encode` again with these settings"
    ours = config.model.encoder_ids()
    for made in source.census.encodings:
        if made["framing"] != framing(config):
            raise UserError(
                f"{source.pattern} was encoded as {made['framing']}, and the config asks for "
                f"{framing(config)}: change the config, or {again}"
            )
        if (task := made.get("task", PLAIN)) != task_encoding(config):
            raise UserError(
                f"{source.pattern} was encoded for {task}, and the config asks for "
                f"{task_encoding(config)}: change the config, or {again}"
            )
        for part in (part for part in ours if part in made):
            label = {"codec": "VAE", "sound": "audio VAE"}.get(part, f"{part} encoder")
            if ours[part] is None:
                warn(f"the {label}'s weights are absent, so {source.pattern} is taken on trust")
            elif ours[part] != made[part]:
                raise UserError(f"{source.pattern} was encoded with another {label}: {again}")

    manifest = Manifest.load(source.shards[0].sibling(MANIFEST))
    if manifest and not is_remote(manifest.source):
        try:
            stamp = source_stamp(manifest.source, manifest.options)
        except UserError:
            return  # the originals need not be on this machine
        if stamp != manifest.stamp:
            warn(f"{manifest.source} has changed since it was encoded: {again} to take that in")
