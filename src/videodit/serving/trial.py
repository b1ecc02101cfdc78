"""Sampling and scoring each arm of a comparison on the same clips and seeds."""

import time
from dataclasses import replace
from statistics import fmean, median, stdev
from typing import Any

from videodit.config.specs import Config
from videodit.core.console import with_progress
from videodit.core.device import Compute
from videodit.evaluation.generation import Video
from videodit.evaluation.loss import covering, fixed_losses, mean_losses
from videodit.evaluation.nearest import nearest
from videodit.evaluation.pictures import compare
from videodit.evaluation.scores import means
from videodit.inputs.held_out import HeldOut
from videodit.sampling.sampler import Sampler
from videodit.serving.model import Model

SHOWN_CLIPS = 4

Samples = dict[tuple[int, int], Video]
"""By clip and seed."""


class Trial:
    """With no video, the first arm's samples stand in. `config` is the last arm's."""

    def __init__(self, config: Config, compute: Compute, seeds: int, guided: Sampler) -> None:
        """`guided` is the sampler of any arm that uses guidance."""
        self._config, settings = config, config.validation
        held_out = HeldOut.open(config.model_copy(update={"validation": guided}), compute)
        self._generator, self._frechet = held_out.generator, settings.frechet(compute.device)
        self.seeds = range(settings.seed, settings.seed + seeds)
        clips = enumerate(held_out.clips(settings.clips))
        self.targets = [self._generator.target(number, *both) for number, both in clips]
        self._wanted = {(n, s): t.video for n, t in enumerate(self.targets) for s in self.seeds}
        self._real = {n: t.video.pixels for n, t in enumerate(self.targets) if t.video}
        self.scored = set(self._real or range(len(self.targets)))
        held_out.encoder.encoders.release("text")

    @property
    def has_videos(self) -> bool:
        return bool(self._real)

    def run(self, model: Model, sampler: Sampler, name: str) -> tuple[dict[str, Any], Samples]:
        served, seconds, videos = model.describe(), [], {}
        generator, features, reached = replace(self._generator, sampler=sampler), [], set()
        rows: dict[int, list[dict[str, float]]] = {seed: [] for seed in self.seeds}
        for number, seed in with_progress(self._wanted, len(self._wanted), f"Sampling {name}"):
            clip, started = self.targets[number].encoded, time.perf_counter()
            latents = generator.latents(model.denoiser, clip, seed, number)
            model.compute.synchronize()
            seconds.append(time.perf_counter() - started)
            video = generator.decode(latents, clip)
            self._wanted[number, seed] = wanted = self._wanted[number, seed] or video
            if number in self.scored:
                rows[seed].append(row := compare(video.pixels, wanted.pixels))
            if number in self._real and self._config.method.shortens_sampling:
                match, row["nearest_ms_ssim"] = nearest(video.pixels, self._real)
                reached.add(match)
            elif number in self._real:
                row["loss"] = self._loss(model, number, seed)
            if self._frechet:
                features.append(self._frechet.features(video.pixels))
            if number < SHOWN_CLIPS:
                videos[number, seed] = video
        found = _over_seeds([means(own) for own in rows.values()]) | {
            "served": served,
            "steps": sampler.steps,
            "sampling_time": median(seconds),
            "sampling_step_time": median(seconds) / sampler.steps,
        }
        found |= {"clips_reached": len(reached)} if reached else {}
        return found | (self._frechet.score(features) if self._frechet else {}), videos

    def _loss(self, model: Model, number: int, seed: int) -> float:
        config, clip = self._config, self.targets[number].encoded
        trained = model.config.model.trained_experts()
        timesteps = covering(config.validation.timesteps, model.denoiser, trained)
        row = list(fixed_losses(model.denoiser, config.task, clip, timesteps, seed, number))
        return mean_losses(model.denoiser, timesteps, [row], trained)["loss"]


def _over_seeds(by_seed: list[dict[str, float]]) -> dict[str, Any]:
    series = {metric: [row[metric] for row in by_seed] for metric in by_seed[0]}
    spread = {metric: stdev(values) if values[1:] else None for metric, values in series.items()}
    return {m: fmean(values) for m, values in series.items()} | {"std": spread, "by_seed": series}
