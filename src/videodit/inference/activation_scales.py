"""Measuring the inputs of a model's quantized layers on its data, a block at a time.

The activation scales go to `export.packed`, or to `inference.loading` for sampling.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from videodit.assembly import meta_model
from videodit.config.specs import Config
from videodit.core.batch import Batch, Clip, Latents
from videodit.core.console import warn, with_progress
from videodit.core.device import Compute
from videodit.core.errors import UserError
from videodit.core.seeding import Slot
from videodit.core.shapes import ClipShape
from videodit.data.encoder import SampleEncoder
from videodit.inference.loading import InputAmax, load_denoiser
from videodit.inference.own_samples import has_clips, needs_pictures, open_clips, shipped_prompts
from videodit.inference.validation_set import ReadAndEncoded, ValidationSet
from videodit.models.denoiser import Denoiser
from videodit.quant.diagnostics import statistics, watching
from videodit.quant.linear import Gemm
from videodit.quant.nvfp4 import E4M3_MAX, UNIT_AMAX, reference_amax
from videodit.quant.nvfp4_qat import NVFP4Gemm
from videodit.runs.saved import SavedModel

PASSES = 16
_CLIPS = 8
_SAMPLED = 2
"""How many videos of one shape are sampled for prompts, which then share them."""
_FP8_HEADROOM = 2
"""FP8's range has room to spare, so its static scale covers this many times the largest input."""


def activation_scales(saved: SavedModel, compute: Compute, passes: int = PASSES) -> InputAmax:
    """Return each NVFP4 layer's input amax: the one that it trained with, or a measured one."""
    return export_scales(saved, compute, passes, (NVFP4Gemm,))


def export_scales(
    saved: SavedModel, compute: Compute, passes: int, kinds: tuple[type[Gemm], ...]
) -> InputAmax:
    """Return the input amax of each layer of these kinds, of which NVFP4 and FP8 have one."""
    family, recipe = saved.config.model, saved.config.precision
    is_unit = getattr(recipe, "activation_scale", None) == "unit"
    found: dict[str, dict[str, Tensor]] = {}
    missing: dict[str, dict[str, Gemm]] = {}
    for expert in family.experts():
        gemms, known = meta_model(family, recipe, expert)[1].gemms, saved.input_amax(expert)
        wanted = {name: gemm for name, gemm in gemms.items() if isinstance(gemm, kinds)}
        if is_unit:
            units = (name for name, gemm in wanted.items() if isinstance(gemm, NVFP4Gemm))
            known = dict.fromkeys(units, torch.tensor(UNIT_AMAX)) | known
        found[expert] = {name: known[name] for name in wanted if name in known}
        missing[expert] = {name: gemm for name, gemm in wanted.items() if name not in known}
    measured = _measure_amax(saved, compute, passes) if any(missing.values()) else {}
    for expert, gemms in missing.items():
        for name, gemm in gemms.items():
            # A layer that met only zeros needs some scale all the same.
            amax = measured.get(f"{expert}.{name}") or None
            if isinstance(gemm, NVFP4Gemm):
                found[expert][name] = amax or torch.tensor(UNIT_AMAX)
            else:
                found[expert][name] = _FP8_HEADROOM * amax if amax else torch.tensor(E4M3_MAX)
    return found


def layer_errors(saved: SavedModel, compute: Compute, passes: int) -> dict[str, float]:
    """Return each quantized layer's rounding errors, as `log.quantization_every` logs them."""
    denoiser = load_denoiser(saved, compute, {}, offload="disk")
    runs = _passes(saved, compute, denoiser, passes)
    with watching(denoiser) as sums:
        _run(runs, "Measuring each layer")
    return statistics(sums)


def _measure_amax(saved: SavedModel, compute: Compute, passes: int) -> dict[str, Tensor]:
    """Return the largest input that each quantized layer meets, by `EXPERT.LAYER`."""
    denoiser = load_denoiser(saved, compute, {}, offload="disk")
    largest: dict[str, Tensor] = {}

    def observe(name: str, layer: nn.Module, arguments: Any) -> None:
        amax = reference_amax(arguments[0]).amax().cpu()
        largest[name] = amax.maximum(largest.get(name, amax))

    for expert, prepared in denoiser.prepared.items():
        for name in (f"{expert}.{layer}" for layer in prepared.gemms):
            denoiser.get_submodule(name).register_forward_pre_hook(partial(observe, name))
    _run(_passes(saved, compute, denoiser, passes), "Calibrating")
    return largest


@torch.no_grad()
def _run(passes: Sequence[Callable[[], Any]], doing: str) -> None:
    for run in with_progress(passes, len(passes), doing):
        run()


@torch.no_grad()
def _passes(
    saved: SavedModel, compute: Compute, denoiser: Denoiser, count: int
) -> list[Callable[[], Any]]:
    """Return `count` forward passes of each expert, spread over the sampler's sigmas."""
    config, clips = saved.config, []
    validation_set, found = _clips(config, compute, min(count, _CLIPS))
    generator, sampled = validation_set.generator, dict[tuple[ClipShape, int], Latents]()
    validation_set.encoder.encoders.release("text")
    for number, (read, encoded) in enumerate(found):
        if isinstance(read, Clip) and read.pixels is None:  # a prompt has no latents of its own
            if (key := (read.shape, number % _SAMPLED)) not in sampled:
                sampled[key] = generator.latents(denoiser, encoded, config.seed, number)
            encoded = replace(encoded, latents=sampled[key])
        clips.append(encoded)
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


def _clips(
    config: Config, compute: Compute, count: int
) -> tuple[ValidationSet, list[ReadAndEncoded]]:
    """Return the model's own clips or, if it has none and needs no pictures, shipped prompts."""
    if has_clips(config) or needs_pictures(config):
        try:
            found = open_clips(config, compute)
            return found, list(found.clips(count))
        except UserError as error:
            if needs_pictures(config):
                raise UserError(f"activation scales are calibrated on data: {error}") from None
            warn(f"activation scales are calibrated on the model's own samples, since {error}")
    encoder = SampleEncoder(config.data_settings, compute, [])
    prompts = shipped_prompts(config.data.trigger)[:count]
    clips = [Clip(text, text, config.data.shape, None) for text in prompts]
    return ValidationSet(config, [], encoder), [(clip, encoder.encode(clip)) for clip in clips]
