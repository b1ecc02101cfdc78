"""Measuring the inputs of a model's quantized layers on its own data, a block at a time.

The activation scales go to `export.packed`, or to `inference.loading` for sampling.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from videodit.core.batch import Batch, Clip
from videodit.core.console import with_progress
from videodit.core.device import Compute
from videodit.core.errors import UserError
from videodit.core.seeding import Slot
from videodit.inference.loading import InputAmax, load_denoiser
from videodit.inference.saved import Saved
from videodit.inference.validation_set import ValidationSet
from videodit.models.denoiser import Denoiser
from videodit.quant import NVFP4QAT
from videodit.quant.diagnostics import statistics, watching
from videodit.quant.nvfp4 import UNIT_AMAX, reference_amax

PASSES = 16
_CLIPS = 8


def activation_scales(saved: Saved, compute: Compute, passes: int = PASSES) -> InputAmax:
    """Return each NVFP4 layer's input amax: the one that it trained with, or a measured one."""
    recipe = saved.config.precision
    if not isinstance(recipe, NVFP4QAT):
        return {}
    trained = {expert: saved.input_amax(expert) for expert in saved.config.model.experts()}
    if all(trained.values()):
        return trained
    measured = _measure_amax(saved, compute, 0 if recipe.activation_scale == "unit" else passes)
    return {expert: measured[expert] | scales for expert, scales in trained.items()}


def layer_errors(saved: Saved, compute: Compute, passes: int) -> dict[str, float]:
    """Return each quantized layer's rounding errors, as `log.quantization_every` logs them."""
    denoiser = load_denoiser(saved, compute, {}, offload="disk")
    runs = _passes(saved, compute, denoiser, passes)
    with watching(denoiser) as sums:
        _run(runs, "Measuring each layer")
    return statistics(sums)


def _measure_amax(saved: Saved, compute: Compute, passes: int) -> dict[str, dict[str, Tensor]]:
    """Return the largest input that each NVFP4 layer meets, by expert and layer."""
    denoiser = load_denoiser(saved, compute, {}, offload="disk")
    largest: dict[nn.Module, Tensor] = {}

    def observe(layer: nn.Module, arguments: Any) -> None:
        amax = reference_amax(arguments[0]).amax().cpu()
        largest[layer] = amax.maximum(largest.get(layer, amax))

    layers = {expert: prepared.nvfp4_layers for expert, prepared in denoiser.prepared.items()}
    for by_name in layers.values():
        for layer in by_name.values():
            layer.register_forward_pre_hook(observe)
    if passes:
        _run(_passes(saved, compute, denoiser, passes), "Calibrating")
    # A layer that met only zeros needs some scale all the same.
    unit = torch.tensor(UNIT_AMAX)
    return {e: {n: largest.get(m) or unit for n, m in own.items()} for e, own in layers.items()}


@torch.no_grad()
def _run(passes: Sequence[Callable[[], Any]], doing: str) -> None:
    for run in with_progress(passes, len(passes), doing):
        run()


@torch.no_grad()
def _passes(
    saved: Saved, compute: Compute, denoiser: Denoiser, count: int
) -> list[Callable[[], Any]]:
    """Return `count` forward passes of each expert, spread over the sampler's sigmas."""
    config = saved.config
    if saved.record is None and config.data.train is None and config.model.pretrained:
        raise UserError(f"{saved.location} has no data to calibrate on: add data.train=CLIPS")
    config = config.model_copy(update={"data": config.data.model_copy(update={"val": None})})
    try:
        validation_set = ValidationSet.open(config, compute)
        found, generator = list(validation_set.clips(min(count, _CLIPS))), validation_set.generator
    except UserError as error:
        raise UserError(
            f"{error}\nActivation scales are calibrated on data: add data.train=CLIPS"
        ) from None
    validation_set.encoder.encoders.release("text")
    clips = [  # a prompt has no latents until the model has sampled some
        replace(encoded, latents=generator.latents(denoiser, encoded, config.seed, number))
        if isinstance(clip, Clip) and clip.pixels is None
        else encoded
        for number, (clip, encoded) in enumerate(found)
    ]
    passes: list[Callable[[], Any]] = []
    for expert, window in denoiser.windows.items():
        for number in range(count):
            clip = clips[number % len(clips)]
            schedule = config.validation.schedule(denoiser.geometry.tokens(clip.shape))[:-1]
            own = [s for s in schedule if denoiser.expert_at(s) == expert] or [sum(window) / 2]
            sigma = own[round(number * (len(own) - 1) / max(1, count - 1))]
            batch = Batch.collate([Slot(config.seed, 0, number)], [clip])
            problem = config.task.add_noise(
                batch, batch.noise(), torch.tensor([sigma]).to(compute.device)
            )
            is_negative = config.validation.is_guided and number % 3 == 1
            conditions = problem.conditions | (generator.negative(clip) if is_negative else {})
            passes.append(partial(denoiser, expert, problem.latents, problem.sigma, conditions))
    return passes
