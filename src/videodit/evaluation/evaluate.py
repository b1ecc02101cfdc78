"""`videodit evaluate` and `videodit statistics`."""

import sys
from collections.abc import Collection, Iterable
from itertools import islice
from pathlib import Path

from videodit.cluster.world import World
from videodit.config.specs import Config
from videodit.core.batch import Clip
from videodit.core.console import console, counted, warn, with_progress
from videodit.core.errors import Unusable, UserError
from videodit.core.threads import map_in_threads
from videodit.data.open import open_sources
from videodit.data.source import SampleRef
from videodit.evaluation.frechet import Features, Moments, validation_frechet
from videodit.evaluation.judge import Judge
from videodit.evaluation.scores import FixedLoss, Scored, summarise
from videodit.inference.model import ServedModel
from videodit.inference.validation_set import ReadAndEncoded, ValidationSet


def evaluate(
    model: ServedModel, world: World, videos: Path | None = None, given: Collection[str] = ()
) -> dict[str, float]:
    """Return validation's scores.

    They are over all of `data.val`, or all held-out clips, unless `validation.clips` is among the
    keys `given` on this command. Each rank holds the whole model, and takes a share of the clips.
    """
    config, settings = model.config, model.config.validation
    frechet = validation_frechet(settings, model.compute.device)
    validation_set = world.rank_zero_first(lambda: ValidationSet.open(config, model.compute))
    generator, judge = validation_set.generator, Judge.of(config, model.compute)
    count, loss_count = settings.clips, settings.loss_clips
    if config.data.val or validation_set.loss_is_held_out:
        count = count if "validation.clips" in given else sys.maxsize
        loss_count = count if loss_count and "validation.loss_clips" not in given else loss_count
    else:
        warn("these are training clips: add data.val=CLIPS for a held-out score")
    count = min(count, len(validation_set))
    console.print(f"Sampling {counted(count, 'clip')}; validation.clips=N sets how many")

    def own_share() -> tuple[list[Scored], dict[int, dict[int, float]]]:
        clips = validation_set.with_videos(loss_count, world.rank, world.size).items()
        own: Iterable[tuple[int, ReadAndEncoded]] = validation_set.share(
            count, world.rank, world.size
        )
        if model.offloads:
            own = list(own)
            for name in ("text", "image"):
                generator.encoders.release(name)
        scored = []
        for number, (clip, encoded) in with_progress(own, count // world.size, "Sampling"):
            target = generator.target(number, clip, encoded)
            latents = generator.latents(model.denoiser, encoded, settings.seed, number)
            video = generator.decode(latents, encoded)
            scored.append(Scored.of(number, video, target, frechet, judge))
            if videos is not None:
                video.save(videos / f"{target.label}.mp4")
            validation_set.kept.clear()
        if judge:
            judge.finish()
        loss = FixedLoss(model.denoiser, config)
        return scored, {number: loss.of(clip, settings.seed, number) for number, clip in clips}

    shares = world.on_all(own_share)
    scored = [sample for share in shares for sample in share[0]]
    if not scored:
        raise UserError("no sample can be validated on: see the warnings")
    rows = {number: row for share in shares for number, row in share[1].items()}
    sources = validation_set.sources_of_loss(loss_count)
    losses = FixedLoss(model.denoiser, config).means(rows, sources)
    return {"clips": len(scored)} | world.on_rank_zero(lambda: summarise(scored, frechet)) | losses


def measure_data(config: Config, features: Features, limit: int | None) -> Moments:
    """Return the moments of the features of every frame of `data.train`, as the model sees it."""

    def read(sample: SampleRef) -> Clip | None:
        try:
            clip = sample.read(config.data.views.fixed)
        except Unusable as reason:
            warn(f"skipping {sample.name}: {reason}")
            return None
        if not isinstance(clip, Clip):
            raise UserError("data.train holds latents: give the videos or pictures themselves")
        return clip

    sources, moments = open_sources(config.data_settings, "train"), Moments(features.width)
    samples = islice((sample for source in sources for sample in source.samples()), limit)
    total = min(sum(map(len, sources)), limit or 2**62)
    for clip in with_progress(map_in_threads(read, samples), total, "Measuring"):
        if clip is not None and clip.pixels is not None:
            moments.add(features(clip.pixels))
    if moments.count < 2:
        raise UserError("a covariance needs at least two frames: give more data")
    return moments
