"""Scoring a set of samples, so that the result does not depend on which rank made which."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean

from torch import Tensor

from videodit.evaluation.frechet import Frechet
from videodit.inference.generation import Target, Video
from videodit.media.similarity import compare


@dataclass(frozen=True)
class Scored:
    """One sample's scores, and its features for the Fréchet distance."""

    number: int
    scores: dict[str, float]
    features: Tensor | None

    @classmethod
    def of(cls, number: int, video: Video, target: Target, frechet: Frechet | None) -> "Scored":
        scores = {} if target.video is None else compare(video.pixels, target.video.pixels)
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
