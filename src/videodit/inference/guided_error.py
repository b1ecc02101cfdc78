"""The error of a quantized model's guided velocity, which is what the sampler follows.

Guidance multiplies the difference between two passes, so a model can be near the dense one in each
pass and still far from it in their combination.
"""

from collections.abc import Callable, Mapping, Sequence
from functools import partial

from torch import Tensor

from videodit.core import signals
from videodit.core.batch import EncodedClip, Latents
from videodit.inference.generation import Generator
from videodit.inference.own_samples import Pass
from videodit.models.denoiser import Denoiser
from videodit.quant.calibration.tuning import Example, mean_error
from videodit.sampling.sampler import sample


def guided_errors(
    dense: Denoiser,
    sampling: Generator,
    clips: Sequence[EncodedClip],
    samples: Sequence[Mapping[str, Sequence[Pass]]],
) -> Callable[[Denoiser], dict[str, float]]:
    """Return a function that scores a model against `dense`, as it is now, on the samples' steps.

    It gives each expert's relative squared error.
    """
    steps: dict[str, list[tuple[Callable[[Denoiser], list[Tensor]], list[Tensor]]]] = {}
    for clip, own in zip(clips, samples, strict=True):
        for expert, passes in own.items():
            for sigma, latents in {float(p.sigma): p.latents for p in passes}.items():
                step = partial(_guided_step, sampling, clip, latents, sigma)
                steps.setdefault(expert, []).append((step, step(dense)))
    return lambda model: {
        expert: mean_error([Example(partial(step, model), target) for step, target in own])
        for expert, own in steps.items()
    }


def _guided_step(
    sampling: Generator, clip: EncodedClip, latents: Latents, sigma: float, denoiser: Denoiser
) -> list[Tensor]:
    """Return how far one Euler step to the data moves the latents: the velocity times sigma."""
    sampler = sampling.sampler
    schedule = sampler.schedule(denoiser.geometry.tokens(clip.shape))
    number = min(range(sampler.steps), key=lambda n: abs(schedule[n] - sigma))
    clean = sample(
        denoiser,
        {modality: x.to(denoiser.compute.device) for modality, x in latents.items()},
        clip.conditions,
        [schedule[number], 0.0],
        sampler.guide(list(denoiser.windows), sampling.negative(clip)),
        signals.stop_if_received,
        dense_steps=[0] if number in sampler.dense_steps else [],
    )
    return [x - clean[modality].cpu() for modality, x in latents.items()]
