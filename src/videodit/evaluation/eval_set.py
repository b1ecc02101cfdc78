"""Sampling and scoring one model of a comparison, on the clips and seeds that all share."""

import time
from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import cycle
from statistics import fmean, median, stdev
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from videodit.config.specs import Config
from videodit.config.validation import ValidationSpec
from videodit.core import signals
from videodit.core.batch import Clip
from videodit.core.console import with_progress
from videodit.core.device import Compute
from videodit.core.errors import UserError
from videodit.data.encoder import SampleEncoder
from videodit.evaluation.frechet import Features, validation_frechet
from videodit.evaluation.judge import Judge
from videodit.evaluation.scores import FixedLoss, means
from videodit.files.checksums import digest_of
from videodit.files.tensor_files import checksum
from videodit.inference.generation import Target, Video
from videodit.inference.model import ServedModel
from videodit.inference.validation_set import ValidationSet, has_clips, open_clips
from videodit.media import similarity
from videodit.media.similarity import movement, nearest
from videodit.quant.calibration.finished import Part
from videodit.sampling import Sampler
from videodit.tasks import ImageToVideo

SHOWN_CLIPS = 4
_DINOV2_FRAMES = 8

Samples = dict[tuple[int, int], Video]
"""A candidate's videos, by clip number and seed."""


class EvalSet:
    """The clips and seeds on which each candidate of a comparison is sampled and scored.

    A prompt that has no video is scored against the first candidate's sample. `guided` is the
    sampler of any candidate that uses guidance. Any `prompts` replace the validation clips.
    """

    def __init__(
        self,
        config: Config,
        compute: Compute,
        seeds: int,
        guided: Sampler,
        prompts: Sequence[str],
    ) -> None:
        self._config, self._compute = config, compute
        settings, task = config.validation, config.task
        needs_pictures = task.needs.source or isinstance(task, ImageToVideo)
        self.has_pictures = needs_pictures or bool(task.reads.roles and has_clips(config))
        config = config.model_copy(update={"validation": guided})
        if not prompts:
            clips = ValidationSet.open(config, compute)
        elif self.has_pictures:
            clips = open_clips(config, compute)
        else:
            clips = ValidationSet(config, [], SampleEncoder(config.data_settings, compute, []))
        self._generator, self.is_held_out = clips.generator, clips.loss_is_held_out
        self.targets = self._prompted(clips, prompts) if prompts else _first(clips, settings.clips)
        clips.encoder.encoders.release("text")
        clips.encoder.encoders.release("image")

        self._frechet = validation_frechet(settings, compute.device)
        self._dinov2: Features | None = None
        self._across_seeds = False
        self._wanted_features: dict[tuple[int, int], Tensor] = {}
        self.judge: Judge | None = None
        self.seeds = range(settings.seed, settings.seed + seeds)
        self._wanted = {(n, s): t.video for n, t in enumerate(self.targets) for s in self.seeds}
        self._real = {n: t.video.pixels for n, t in enumerate(self.targets) if t.video}
        self.scored = set(self._real or range(len(self.targets)))
        inputs = (t.encoded.conditions | t.encoded.latents for t in self.targets)
        digests = [digest_of([(k, checksum(x)) for k, x in sorted(own.items())]) for own in inputs]
        self.names = {(n, seed): f"{n}-{seed}-{digests[n]}" for n, seed in self._wanted}
        """Each sample's name by its clip's number and its seed. It changes with the clip."""

    @property
    def has_videos(self) -> bool:
        return bool(self._real)

    def use_dinov2(self, location: str, across_seeds: bool) -> None:
        """Also score each sample by its DINOv2 distance from the first candidate's.

        That is the sample of the same seed or, with `across_seeds`, those of the other seeds.
        """
        features = Features("dinov2", location, self._compute.device)
        if features.metric != "fd_dinov2":
            raise UserError(f"dinov2={location} is a file: give DINOv2's folder or Hub id")
        self._dinov2, self._across_seeds = features, across_seeds

    def sample(self, model: ServedModel, sampler: ValidationSpec, number: int, seed: int) -> Part:
        """Sample a clip, and return all that `score` needs of the model, as tensors on the host."""
        signals.stop_if_received()
        served, clip = model.describe_under(sampler), self.targets[number].encoded
        if unquantized := sampler.under(model.config.precision).unquantized_steps:
            served += f"; dense activations on {len(unquantized)} of {sampler.steps} steps"
        generator, started = replace(self._generator, sampler=sampler), time.perf_counter()
        latents = generator.latents(model.denoiser, clip, seed, number, signals.stop_if_received)
        part = {f"latents.{modality}": x.cpu() for modality, x in latents.items()}
        part["seconds"] = torch.tensor(time.perf_counter() - started)
        part["served"] = torch.tensor(list(served.encode()), dtype=torch.uint8)
        if number in self._real and not self._config.method.shortens_sampling:
            loss = FixedLoss(model.denoiser, self._config)
            mean = loss.means({number: loss.of(clip, seed, number)})["loss"]
            part["loss"] = torch.tensor(mean, dtype=torch.float64)
        return part

    def decode(self, part: Part, sampler: ValidationSpec, number: int) -> Video:
        clip = self.targets[number].encoded
        latents = {m: part[f"latents.{m}"].to(self._compute.device) for m in clip.latents}
        return replace(self._generator, sampler=sampler).decode(latents, clip)

    def score(
        self, parts: Mapping[tuple[int, int], Part], sampler: ValidationSpec, name: str
    ) -> tuple[dict[str, Any], Samples]:
        """Decode one candidate's samples, and return its scores and the videos to show.

        The lists of `by_sample` go through the scored clips in order, for one seed after another.
        """
        features, reached, videos, seen = [], set(), {}, {}
        scores: dict[tuple[int, int], dict[str, float]] = {}
        seconds = [float(part["seconds"]) for part in parts.values()]
        for (number, seed), part in with_progress(parts.items(), len(parts), f"Scoring {name}"):
            video = self.decode(part, sampler, number)
            self._wanted[number, seed] = wanted = self._wanted[number, seed] or video
            if number in self.scored:
                scores[number, seed] = row = similarity.compare(video.pixels, wanted.pixels)
                if self.judge:
                    self.judge.add(row, video.pixels, self.targets[number].encoded.caption)
            if not self._real:
                row |= movement(video.pixels)
                if self._dinov2:
                    seen[number, seed] = _class_tokens(self._dinov2, video)
            elif number in self._real and self._config.method.shortens_sampling:
                match, row["nearest_ms_ssim"] = nearest(video.pixels, self._real)
                reached.add(match)
            elif number in self._real:
                row["loss"] = float(part["loss"])
            if self._frechet:
                features.append(self._frechet.features(video.pixels))
            if number < SHOWN_CLIPS:
                videos[number, seed] = video
        if self.judge:
            self.judge.finish()
        self._wanted_features = self._wanted_features or seen
        for (number, seed), own in seen.items():
            seeds = [s for s in self.seeds if (s != seed) == self._across_seeds]
            # This is 1 - cosine, in a form that is exactly 0 for equal frames.
            apart = (own - self._wanted_features[number, other] for other in seeds)
            scores[number, seed]["dinov2"] = fmean(x.square().sum() / (2 * len(x)) for x in apart)
        rows = {seed: [scores[n, seed] for n in sorted(self.scored)] for seed in self.seeds}
        every = [row for own in rows.values() for row in own]
        found = _over_seeds([means(own) for own in rows.values()]) | {
            "by_sample": {metric: [row.get(metric) for row in every] for metric in means(every)},
            "served": bytes(part["served"].tolist()).decode(),
            "steps": sampler.steps,
            "sampling_time": median(seconds),
            "sampling_step_time": median(seconds) / sampler.steps,
        }
        if reached:
            found["clips_reached"] = len(reached)
        if self._frechet:
            found |= self._frechet.score(features)
        return found, videos

    def _prompted(self, clips: ValidationSet, prompts: Sequence[str]) -> list[Target]:
        """Return a target with no video for each prompt. Any pictures are those of `clips`."""
        encoder, targets = clips.encoder, []
        pictures = cycle(_first(clips, len(prompts)) if self.has_pictures else [None])
        for number, (prompt, target) in enumerate(zip(prompts, pictures, strict=False)):
            name = f"Prompt {number + 1}"
            if target is None:
                clip = Clip(name, prompt, self._config.data.shape, None)
                target = clips.generator.target(number, clip, encoder.encode(clip))
            else:
                conditions = target.encoded.conditions | encoder.embed(prompt)
                encoded = replace(target.encoded, name=name, caption=prompt, conditions=conditions)
                target = replace(target, encoded=encoded, video=None, ceiling=None)
            targets.append(target)
        return targets


def _class_tokens(dinov2: Features, video: Video) -> Tensor:
    """Return the class tokens of some of the frames, each of length 1."""
    frames = len(video.pixels)
    chosen = torch.linspace(0, frames - 1, min(frames, _DINOV2_FRAMES)).round().long()
    return F.normalize(dinov2(video.pixels[chosen]).double())


def _first(clips: ValidationSet, count: int) -> list[Target]:
    return [clips.generator.target(n, *both) for n, both in enumerate(clips.clips(count))]


def _over_seeds(by_seed: list[dict[str, float]]) -> dict[str, Any]:
    series = {metric: [row[metric] for row in by_seed] for metric in by_seed[0]}
    spread = {metric: stdev(values) if values[1:] else None for metric, values in series.items()}
    return {m: fmean(values) for m, values in series.items()} | {"std": spread, "by_seed": series}
