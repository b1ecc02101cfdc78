"""Scoring a model: its samples against their clips, and its loss at fixed sigmas."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean

import torch
from torch import Tensor

from videodit.config.specs import Config
from videodit.core.batch import Batch, EncodedClip
from videodit.core.seeding import Slot, derive_seed
from videodit.evaluation.frechet import Frechet
from videodit.evaluation.judge import Judge
from videodit.inference.generation import Target, Video
from videodit.media.similarity import compare, movement
from videodit.models.denoiser import Denoiser


@dataclass(frozen=True)
class Scored:
    """One sample's scores, and its features for the Fréchet distance."""

    number: int
    scores: dict[str, float]
    features: Tensor | None

    @classmethod
    def of(
        cls, number: int, video: Video, target: Target, frechet: Frechet | None, judge: Judge | None
    ) -> "Scored":
        """Score a sample. Its prompt match is there once the judge has been told to `finish`."""
        scores = {} if target.video is None else compare(video.pixels, target.video.pixels)
        scores |= movement(video.pixels)
        if judge:
            judge.add(scores, video.pixels, target.encoded.caption)
        if target.ceiling is not None:
            scores["ms_ssim_ceiling"] = target.ceiling
        return cls(number, scores, frechet.features(video.pixels) if frechet else None)


def summarise(samples: Iterable[Scored], frechet: Frechet | None) -> dict[str, float]:
    """Return the mean of each score, and any Fréchet distance."""
    in_order = sorted(samples, key=lambda sample: sample.number)
    features = [sample.features for sample in in_order if sample.features is not None]
    return means([s.scores for s in in_order]) | (frechet.score(features) if frechet else {})


def means(rows: Sequence[Mapping[str, float]]) -> dict[str, float]:
    """Return the mean of each key, over the rows that have it."""
    keys = dict.fromkeys(key for row in rows for key in row)
    return {key: fmean(row[key] for row in rows if key in row) for key in keys}


class FixedLoss:
    """A model's unweighted loss at `validation.timesteps`, each 1000 times an unshifted sigma.

    A trained expert that would get no timestep gets the middle of its window.
    """

    def __init__(self, denoiser: Denoiser, config: Config) -> None:
        self._denoiser, self._task = denoiser, config.task
        self._trained, given = config.model.trained_experts(), config.validation.timesteps
        served = {denoiser.expert_at(timestep / 1000) for timestep in given}
        middles = (round(500 * sum(denoiser.windows[e])) for e in self._trained if e not in served)
        self._timesteps = sorted({*given, *middles})

    @torch.no_grad()
    def of(self, clip: EncodedClip, seed: int, number: int) -> dict[int, float]:
        """Return a clip's loss by timestep. The noise depends on the seed and the clip's number."""
        denoiser, losses = self._denoiser, {}
        for timestep in self._timesteps:
            batch = Batch.collate([Slot(derive_seed(seed, number), 0, timestep)], [clip])
            sigma = timestep / 1000
            problem = self._task.add_noise(batch, batch.noise(), denoiser.compute.tensor([sigma]))
            velocity = problem.predict(denoiser, denoiser.expert_at(sigma))
            losses[timestep] = problem.squared_error(velocity).item()
        return losses

    def means(
        self, rows: Mapping[int, Mapping[int, float]], sources: Sequence[int] = ()
    ) -> dict[str, float]:
        """Return the mean loss over the trained experts' timesteps, at each, and of each source.

        `rows` are what `of` returned, and `sources` the sources' numbers, both by clip number.
        """
        if not rows:
            return {}
        expert_at = self._denoiser.expert_at
        trained = [t for t in self._timesteps if expert_at(t / 1000) in self._trained]
        by_clip = {number: fmean(row[t] for t in trained) for number, row in sorted(rows.items())}
        found = {"loss": fmean(by_clip.values())}
        found |= {f"loss/{t}": fmean(row[t] for row in rows.values()) for t in self._timesteps}
        by_source = [{f"loss/source_{sources[n]}": by_clip[n]} for n in by_clip if sources]
        return found | means(by_source)
