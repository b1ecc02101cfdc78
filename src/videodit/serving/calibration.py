"""Measuring the inputs of a model's quantized layers on its own data, a block at a time."""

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
from videodit.inputs.held_out import HeldOut
from videodit.models.denoiser import Denoiser
from videodit.quant import NVFP4QAT
from videodit.quant.diagnostics import statistics, watching
from videodit.quant.nvfp4 import UNIT_AMAX, reference_amax
from videodit.serving.loading import InputAmax, load_denoiser
from videodit.serving.saved import Saved

PASSES = 16
_CLIPS = 8


def served_scales(saved: Saved, compute: Compute, passes: int = PASSES) -> InputAmax:
    """For each NVFP4 layer: what it trained with or, if that was dynamic, a measured one."""
    recipe = saved.config.precision
    if not isinstance(recipe, NVFP4QAT):
        return {}
    own = {expert: saved.input_amax(expert) for expert in saved.config.model.experts()}
    if all(own.values()):
        return own
    found = _measure_amax(saved, compute, 0 if recipe.activation_scale == "unit" else passes)
    return {expert: found[expert] | scales for expert, scales in own.items()}


def layer_errors(saved: Saved, compute: Compute, passes: int) -> dict[str, float]:
    """As `log.quantization_every` logs them."""
    denoiser = load_denoiser(saved, compute, {}, streamed=True)
    runs = _passes(saved, compute, denoiser, passes)
    with watching(denoiser) as sums:
        _run(runs, "Measuring each layer")
    return statistics(sums)


def _measure_amax(saved: Saved, compute: Compute, passes: int) -> dict[str, dict[str, Tensor]]:
    denoiser, largest = load_denoiser(saved, compute, {}, streamed=True), dict[nn.Module, Tensor]()

    def observe(layer: nn.Module, arguments: Any) -> None:
        amax = reference_amax(arguments[0]).amax().cpu()
        largest[layer] = amax.maximum(largest.get(layer, amax))

    layers = {expert: prepared.nvfp4_layers for expert, prepared in denoiser.prepared.items()}
    for layer in (layer for own in layers.values() for layer in own.values()):
        layer.register_forward_pre_hook(observe)
    _run(_passes(saved, compute, denoiser, passes) if passes else [], "Calibrating")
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
    """`count` for each expert, at the sampler's sigmas."""
    config = saved.config
    if saved.record is None and config.data.train is None and config.model.pretrained:
        raise UserError(f"{saved.location} has no data to calibrate on: add data.train=CLIPS")
    config = config.model_copy(update={"data": config.data.model_copy(update={"val": None})})
    try:
        held_out = HeldOut.open(config, compute)
        found, generator = list(held_out.clips(min(count, _CLIPS))), held_out.generator
    except UserError as error:
        raise UserError(
            f"{error}\nActivation scales are calibrated on data: add data.train=CLIPS"
        ) from None
    held_out.encoder.encoders.release("text")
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
            problem = config.task.pose(
                batch, batch.noise(), torch.tensor([sigma]).to(compute.device)
            )
            is_negative = config.validation.is_guided and number % 3 == 1
            conditions = problem.conditions | (generator.negative(clip) if is_negative else {})
            passes.append(partial(denoiser, expert, problem.latents, problem.sigma, conditions))
    return passes
