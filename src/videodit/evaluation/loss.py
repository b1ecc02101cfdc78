"""The flow loss at fixed timesteps and noise, so that its values at two steps can be compared."""

from collections.abc import Collection, Iterator, Sequence
from statistics import fmean

import torch

from videodit.core.batch import Batch, EncodedClip
from videodit.core.seeding import Slot, derive_seed
from videodit.models.denoiser import Denoiser
from videodit.tasks.task import Task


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
