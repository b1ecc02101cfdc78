"""Measuring the inputs of a model's quantized layers on its data, a block at a time.

The activation scales go to `export.packed`, or to `inference.loading` for sampling.
"""

from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import cached_property, partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from videodit.assembly import meta_model
from videodit.config.specs import Config
from videodit.core.batch import Batch, Clip, Conditions, EncodedClip, Latents
from videodit.core.console import warn, with_progress
from videodit.core.device import Compute
from videodit.core.errors import UserError
from videodit.core.seeding import Slot
from videodit.core.shapes import ClipShape
from videodit.data.encoder import SampleEncoder
from videodit.inference.generation import Generator
from videodit.inference.loading import InputAmax, load_denoiser
from videodit.inference.prompts import shipped_prompts
from videodit.inference.validation_set import (
    ReadAndEncoded,
    ValidationSet,
    has_clips,
    needs_pictures,
    open_clips,
)
from videodit.models.denoiser import Denoiser
from videodit.quant.diagnostics import statistics, watching
from videodit.quant.linear import GemmLinear, StaticAmax
from videodit.quant.nvfp4 import reference_amax
from videodit.runs.saved import SavedModel

PASSES = 16
_CLIPS = 8
_SAMPLED = 2
"""How many videos of one shape are sampled for prompts, which then share them."""


class DenoiserInput(NamedTuple):
    """The arguments of one forward pass."""

    expert: str
    latents: Latents
    sigma: Tensor
    conditions: Conditions


class ActivationMeter:
    """Runs a model on its noised clips. It loads the weights and the clips once, and only if asked.

    `passes` is the number of forward passes of each expert that measure the scales.
    """

    def __init__(self, saved: SavedModel, compute: Compute, passes: int = PASSES) -> None:
        self._saved, self._compute, self._passes = saved, compute, passes

    def scales(self, layers_of: Callable[[str], Collection[str]] | None = None) -> InputAmax:
        """Return the input amax of some layers of each expert: as it trained, or else measured.

        By default they are those that videodit can serve with static scales.
        """
        family, recipe = self._saved.config.model, self._saved.config.precision
        found: dict[str, dict[str, Tensor]] = {}
        for expert in family.experts():
            gemms = meta_model(family, recipe, expert)[1].gemms
            served = meta_model(family, recipe.with_static_scales(), expert)[1].gemms
            static = [name for name, gemm in served.items() if gemm.static is not None]
            known, found[expert] = self._saved.input_amax(expert), {}
            for name in layers_of(expert) if layers_of else static:
                if name in known:
                    found[expert][name] = known[name]
                elif storage := gemms[name].storage:
                    # A layer that met only zeros needs some scale all the same.
                    amax = None if storage.has_unit_scale else self._largest[f"{expert}.{name}"]
                    found[expert][name] = storage.input_amax(amax or None)
        return found

    def layer_errors(self, passes: int) -> dict[str, float]:
        """Return each quantized layer's rounding errors, as `log.quantization_every` logs them."""
        inputs = self.inputs(passes)
        with watching(self._denoiser) as sums:
            self._run(inputs, "Measuring each layer")
        return statistics(sums)

    @torch.no_grad()
    def inputs(self, count: int) -> list[DenoiserInput]:
        """Return `count` inputs for each expert, spread over the sampler's sigmas."""
        config, denoiser, inputs = self._saved.config, self._denoiser, []
        generator, clips = self._clips
        for expert, window in denoiser.windows.items():
            for number in range(count):
                clip = clips[number % len(clips)]
                schedule = config.validation.schedule(denoiser.geometry.tokens(clip.shape))[:-1]
                own = [s for s in schedule if denoiser.expert_at(s) == expert] or [sum(window) / 2]
                sigma = own[round(number * (len(own) - 1) / max(1, count - 1))]
                batch = Batch.collate([Slot(config.seed, 0, number)], [clip])
                problem = config.task.add_noise(batch, batch.noise(), self._compute.tensor([sigma]))
                is_negative = config.validation.is_guided and number % 3 == 1
                conditions = problem.conditions | (generator.negative(clip) if is_negative else {})
                inputs.append(DenoiserInput(expert, problem.latents, problem.sigma, conditions))
        return inputs

    @cached_property
    def _denoiser(self) -> Denoiser:
        return load_denoiser(self._saved, self._compute, {}, offload="disk")

    @cached_property
    def _clips(self) -> tuple[Generator, list[EncodedClip]]:
        config, clips = self._saved.config, []
        validation_set, found = _read_clips(config, self._compute, min(self._passes, _CLIPS))
        generator, sampled = validation_set.generator, dict[tuple[ClipShape, int], Latents]()
        validation_set.encoder.encoders.release("text")
        for number, (read, encoded) in enumerate(found):
            if isinstance(read, Clip) and read.pixels is None:  # a prompt has no latents of its own
                if (key := (read.shape, number % _SAMPLED)) not in sampled:
                    sampled[key] = generator.latents(self._denoiser, encoded, config.seed, number)
                encoded = replace(encoded, latents=sampled[key])
            clips.append(encoded)
        return generator, clips

    @cached_property
    def _largest(self) -> dict[str, Tensor]:
        """The largest input that each quantized layer meets, by `EXPERT.LAYER`."""
        denoiser = self._denoiser
        names = [f"{e}.{n}" for e, prepared in denoiser.prepared.items() for n in prepared.gemms]
        with largest_inputs({name: denoiser.get_submodule(name) for name in names}) as largest:
            self._run(self.inputs(self._passes), "Calibrating")
        return largest

    @torch.no_grad()
    def _run(self, inputs: list[DenoiserInput], doing: str) -> None:
        for each in with_progress(inputs, len(inputs), doing):
            self._denoiser(*each)


@contextmanager
def largest_inputs(layers: Mapping[str, nn.Module]) -> Iterator[dict[str, Tensor]]:
    """Yield a dict that on leaving has each layer's input amax, or 0 if the layer never ran."""
    observers, largest = {name: StaticAmax() for name in layers}, dict[str, Tensor]()

    def observe(name: str, layer: nn.Module, arguments: Any) -> None:
        x = arguments[0]
        x = layer.gemm.input_to_round(x) if isinstance(layer, GemmLinear) else x
        observers[name].observe(reference_amax(x))

    with ExitStack() as stack:
        for name, layer in layers.items():
            stack.enter_context(layer.register_forward_pre_hook(partial(observe, name)))
        yield largest
    for name, observer in observers.items():
        largest[name] = torch.zeros(()) if observer.amax is None else observer.amax.cpu()


def _read_clips(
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
