"""Scoring a model: its samples against their clips, and its loss at fixed sigmas."""

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean

import torch
from torch import Tensor

from videodit.core.batch import Batch, EncodedClip
from videodit.core.seeding import Slot, derive_seed
from videodit.evaluation.frechet import Frechet
from videodit.inference.generation import Target, Video
from videodit.media.similarity import compare
from videodit.models.denoiser import Denoiser
from videodit.tasks.task import Task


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


def covering(timesteps: Sequence[int], denoiser: Denoiser, trained: Collection[str]) -> list[int]:
    """Return the timesteps, plus the middle of the window of any trained expert that has none."""
    served = {denoiser.expert_at(timestep / 1000) for timestep in timesteps}
    middles = (round(500 * sum(denoiser.windows[e])) for e in trained if e not in served)
    return sorted({*timesteps, *middles})


@torch.no_grad()
def fixed_losses(
    denoiser: Denoiser, task: Task, clip: EncodedClip, timesteps: Sequence[int], *seed: int
) -> Iterator[float]:
    """Yield the clip's unweighted loss at each timestep, which is 1000 times sigma, unshifted."""
    for timestep in timesteps:
        batch = Batch.collate([Slot(derive_seed(*seed), 0, timestep)], [clip])
        sigma = timestep / 1000
        problem = task.add_noise(
            batch, batch.noise(), torch.tensor([sigma]).to(denoiser.compute.device)
        )
        yield problem.squared_error(problem.predict(denoiser, denoiser.expert_at(sigma))).item()


def mean_losses(
    denoiser: Denoiser,
    timesteps: Sequence[int],
    rows: Sequence[Sequence[float]],
    trained: Collection[str],
) -> dict[str, float]:
    """Return the mean loss at each timestep, and over those of the trained experts.

    `rows` holds the `fixed_losses` of each clip.
    """
    if not rows:
        return {}
    means = {t: fmean(row[n] for row in rows) for n, t in enumerate(timesteps)}
    overall = fmean(v for t, v in means.items() if denoiser.expert_at(t / 1000) in trained)
    return {"loss": overall} | {f"loss/{t}": mean for t, mean in means.items()}
