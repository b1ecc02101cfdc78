"""Calibrating a saved model on its own samples. The result is a `SavedModel`, ready for `export`.

`own_samples.py` makes the data, and `quant.calibration` does the work on each expert. Plain
rounding takes its place for an expert where that does better on other samples.

Guidance multiplies the difference between two passes, so a model can be near the dense one in each
pass and still far from it in their combination.
"""

import gc
import math
import re
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import cache, partial
from itertools import pairwise
from typing import Any

import psutil
import torch
from torch import Tensor, nn

from videodit.assembly import meta_model
from videodit.config.specs import Config
from videodit.core import signals
from videodit.core.batch import EncodedClip, Latents
from videodit.core.chunks import Lazy
from videodit.core.device import Compute
from videodit.core.errors import UserError
from videodit.core.seeding import generator
from videodit.files.checksums import digest_of
from videodit.files.tensor_files import checksum
from videodit.inference.generation import Generator
from videodit.inference.loading import load_denoiser, merged_weights
from videodit.inference.model import Model
from videodit.inference.own_samples import Pass, encode_requests, sample_passes
from videodit.lora.adapter import AdapterFile
from videodit.models.blocks.activation_checkpointing import INPUT, SavedActivations
from videodit.models.denoiser import Denoiser
from videodit.models.family import Codec, Family
from videodit.quant import NVFP4QAT, Dense
from videodit.quant.calibration.progress import Progress
from videodit.quant.calibration.sensitivity import DENSE, Costs, sensitivities, spend
from videodit.quant.calibration.stages import Calibration, Effort
from videodit.quant.calibration.tuning import Example, mean_error
from videodit.quant.fp8_gemm import FP8Gemm
from videodit.quant.nvfp4 import BLOCK, reference_amax
from videodit.quant.products import Scaled
from videodit.quant.recipe import LinearRecipe
from videodit.quant.storage import Weight
from videodit.runs.lineage import ids_of_files, joined
from videodit.runs.record import Record
from videodit.runs.saved import SavedModel
from videodit.sampling import sample

_CROP, _NUDGE = (3, 8, 8), 0.1
_FLOOR = 0.05
"""A channel that hardly shows still steers the later steps, so it keeps this share of the mean."""


@torch.no_grad()
def channel_weights(codec: Codec, like: Tensor) -> Tensor:
    """Return how far the pixels move with each channel of latents `like`, as [C, 1, 1, 1].

    It decodes a small crop once for each channel. The weights' mean square is 1.
    """
    size = [min(sides) for sides in zip(like.shape[2:], _CROP, strict=True)]
    nudge = _NUDGE * torch.randn(size, generator=generator("visibility")).to(like.device)
    centre = like.new_zeros(1, like.shape[1], *size)
    plain, energies = codec.decode(centre, False).float(), []
    for channel in range(like.shape[1]):
        nudged = centre.clone()
        nudged[0, channel] = nudge
        energies.append((codec.decode(nudged, False) - plain).square().sum())
    energy = torch.stack(energies)
    shares = (energy / energy.mean()).nan_to_num(1.0)
    return ((shares + _FLOOR) / (1 + _FLOOR)).sqrt().view(-1, 1, 1, 1)


def repeats(sigmas: Sequence[float], schedule: Sequence[float]) -> list[int]:
    """Return how often to use the pass at each of `sigmas`, of a sampler with this schedule.

    A step passes on its error in proportion to its length. So each pass counts once, and as many
    again are shared out by the square of that.
    """
    steps = list(pairwise(schedule))
    nearest = (min(steps, key=lambda step: abs(step[0] - sigma)) for sigma in sigmas)
    squares = [(start - end) ** 2 for start, end in nearest]
    return [1 + round(len(squares) * square / sum(squares)) for square in squares]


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
        unquantized_steps=[0] if number in sampler.unquantized_steps else [],
    )
    return [x - clean[modality].cpu() for modality, x in latents.items()]


RECOMPUTED = SavedActivations((), (INPUT,))
"""How a large model is tuned: each block runs again in the backward pass, from the host's copy."""
_HELD_OUT_PASSES, _RANKING_PASSES, _SCALE_PASSES = 16, 8, 32
_HEADER_BYTES, _RECORD_BYTES = 214, 40_000
"""Allowances for what a file says of each tensor, with eight checksums, and of the run."""
_CHECKSUM_SHARE = 2e-6
"""What the further checksums of large tensors take of a file."""
_ABSURD_ERROR = 1
"""The relative squared error of a model that returns only zeros."""
_HEADROOM = 2
"""A static activation scale covers this many times the largest input that was seen. A power of two
rounds all else as before, and an input beyond the scale would be clipped."""


@dataclass(frozen=True)
class Settings:
    """What to calibrate a model to, and on what."""

    recipe: LinearRecipe
    effort: Effort
    prompts: Sequence[str]
    samples: int
    adapters: Sequence[AdapterFile] = ()
    size: int | None = None
    """The most bytes that the transformers' files may take, if some layers are to be spared."""
    dtype: torch.dtype = torch.bfloat16
    """The dtype in which the matrices that are not quantized will be stored."""
    offload: bool = False
    """Whether to hold one block at a time on the device, even if the whole model would fit."""
    mixes_formats: bool = True
    """Whether the file will hold FP8 layers beside NVFP4 ones as FP8, and not dense."""


@dataclass(frozen=True)
class Requests:
    """What the dense model is to sample: the clips to calibrate on, and then those to score on."""

    clips: Sequence[EncodedClip]
    sampling: Generator
    visibility: Tensor | None
    """The weights of the video's channels, if the effort finds which errors matter."""

    @classmethod
    def encode(cls, dense: SavedModel, settings: Settings, compute: Compute) -> "Requests":
        counts, visibility = (settings.samples, max(2, settings.samples // 8)), None
        clips, sampling = encode_requests(dense.config, compute, settings.prompts, *counts)
        if settings.effort.probes:
            visibility = channel_weights(sampling.encoders.codec, clips[0].latents["video"])
            sampling.encoders.release("codec")
        return cls(clips, sampling, visibility)

    def digest(self) -> str:
        """Return a digest of all that the encoders have contributed."""
        groups = [self.sampling.negative_text]
        groups += [tensors for clip in self.clips for tensors in (clip.conditions, clip.latents)]
        if self.visibility is not None:
            groups.append({"visibility": self.visibility})
        return digest_of([[(name, checksum(x)) for name, x in sorted(g.items())] for g in groups])


@dataclass(frozen=True)
class CalibratedModel(SavedModel):
    """A model with the codes, scales and small parameters that calibration chose."""

    source: SavedModel
    adapters: Sequence[AdapterFile]
    changed: Mapping[str, Lazy[Weight]]
    """The tensors that differ from the source's, by expert. With none it is rounded to nearest."""
    amax: Mapping[str, Mapping[str, Tensor]]

    @property
    def has_own_codes(self) -> bool:
        return True

    def weights(self, expert: str) -> Lazy[Weight]:
        return {**merged_weights(self.source, self.adapters, expert), **self.changed[expert]}

    def recipe_state(self, expert: str) -> dict[str, Tensor]:
        return {f"{layer}.input_amax": amax for layer, amax in self.amax[expert].items()}

    def weight_scales(self, expert: str) -> dict[str, Tensor]:
        return {}  # its weights come packed

    def settings(self) -> dict[str, Any]:
        return self.source.settings() | {"precision": self.config.precision.model_dump(mode="json")}


def dense_twin(saved: SavedModel) -> SavedModel:
    """Return the same weights, served without quantization."""
    settings = {"_target_": "videodit.quant.Dense"}
    settings["compute_dtype"] = saved.config.precision.compute_dtype
    return saved.with_precision(Dense.model_validate(settings))


def is_large(family: Family, device: torch.device) -> bool:
    """Return whether the experts in fp32 would take over an eighth of the device's memory."""
    size = sum(4 * p.numel() for e in family.experts() for p in family.build(e).parameters())
    return 8 * size > _memory_of(device)


def _has_large_activations(config: Config, device: torch.device) -> bool:
    """Return whether a backward pass would keep more than a quarter of the device's memory."""
    model = config.model.build(next(iter(config.model.experts())))
    linears = (layer for layer in model.modules() if isinstance(layer, nn.Linear))
    width = sum(layer.in_features + layer.out_features for layer in linears)
    return 16 * width * config.model.geometry().tokens(config.data.shape) > _memory_of(device)


def _memory_of(device: torch.device) -> int:
    if device.type == "cuda":
        return torch.cuda.get_device_properties(device).total_memory
    return psutil.virtual_memory().total


def calibrate_saved(
    saved: SavedModel, settings: Settings, requests: Requests, compute: Compute, progress: Progress
) -> CalibratedModel:
    """Calibrate each expert, and keep that or plain rounding, whichever does better.

    They are scored as they will be served, on guided steps of samples that nothing was fitted to.
    """
    offload = settings.offload or is_large(saved.config.model, compute.device)
    candidates, summaries, score = _calibrate(saved, settings, requests, compute, offload, progress)
    errors = {}
    for name, candidate in candidates.items():
        gc.collect()  # the last model is held in reference cycles
        recipe = candidate.config.precision
        if isinstance(recipe, NVFP4QAT) and not recipe.weight_only:
            recipe = recipe.model_copy(update={"activation_scale": "static"})
        served = candidate.with_precision(recipe)
        errors[name] = score(
            load_denoiser(served, compute, candidate.amax, offload="disk" if offload else "none")
        )

    changed, amax = {}, {}
    for expert, summary in summaries.items():
        finite = {name: own[expert] for name, own in errors.items() if math.isfinite(own[expert])}
        better = min(finite, key=finite.__getitem__, default="calibrated")
        if not (error := errors[better][expert]) < _ABSURD_ERROR:
            raise UserError(
                f"nothing is exported, since the guided velocity of {expert} would have a relative "
                f"squared error of {error:.2g}: spare some layers with a larger --size, or use "
                "--to fp8"
            )
        changed[expert] = candidates[better].changed[expert]
        amax[expert] = candidates[better].amax[expert]
        summary |= {"exported": better, "guided_error": dict.fromkeys(errors) | finite}
    facts = {"samples": settings.samples, "effort": vars(settings.effort), "experts": summaries}
    best = candidates["calibrated"]
    assert best.record is not None
    return replace(best, record=replace(best.record, calibration=facts), changed=changed, amax=amax)


def _calibrate(
    saved: SavedModel,
    settings: Settings,
    requests: Requests,
    compute: Compute,
    offload: bool,
    progress: Progress,
) -> tuple[
    dict[str, CalibratedModel], dict[str, dict[str, Any]], Callable[[Denoiser], dict[str, float]]
]:
    """Return the calibrated and the rounded model, each expert's summary, and what scores them."""
    dense, family, count = dense_twin(saved), saved.config.model, settings.samples
    recomputes = offload or _has_large_activations(saved.config, compute.device)
    spare_bytes = unspent_bytes(family, settings)
    samples = _own_samples(dense, settings, requests, compute, offload, progress)

    # Weights are read in fp32, in which folds are checked. The passes run in the compute dtype.
    denoiser = load_denoiser(
        dense,
        replace(compute, dtype=torch.float32),
        {},
        adapters=settings.adapters,
        offload="disk" if offload else "none",
        saved_activations=RECOMPUTED if recomputes else None,
    )
    denoiser.compute = compute
    as_served = replace(requests.sampling, sampler=saved.config.validation)
    score = guided_errors(denoiser, as_served, requests.clips[count:], samples[count:])
    examples = {
        expert: _examples(denoiser, expert, samples[:count], requests.visibility)
        for expert in family.experts()
    }
    recipe = settings.recipe
    if spare_bytes is not None:
        recipe = _within_budget(denoiser, examples, settings, spare_bytes)

    changed, amax, dense_amax, summaries = {}, {}, {}, {}
    for expert, (fit, held_out) in examples.items():
        model, (_, prepared) = denoiser.get_submodule(expert), meta_model(family, recipe, expert)
        layers = {name: model.get_submodule(name) for name in prepared.gemms}
        for_scales = [*held_out, *fit][:_SCALE_PASSES]
        dense_amax[expert] = _input_amax(layers, for_scales)
        load = partial(read_weight, compute.device) if offload else None
        work = (settings.effort, compute.device, progress / expert, load, prepared.fused)
        found = Calibration(model, prepared.gemms, fit, held_out, *work).run()
        amax[expert] = _input_amax(layers, for_scales)
        changed[expert] = {name: p.detach().cpu().clone for name, p in found.small.items()}
        for name, weight in found.weights.items():
            read: Any = weight.dequantize
            if not isinstance(weight, Scaled):  # FP8's codes are found again from its values
                read = partial(weight.to, "cpu")
            changed[expert][f"{name}.weight"] = read
        summaries[expert] = found.summary

    held = joined(saved.base_ids(), ids_of_files(settings.adapters, family))
    record = replace(saved.record or Record(0, 0, {}, {}, []), rounded_layers={}, base_ids=held)
    config = saved.config.model_copy(update={"precision": recipe})
    parts = (dense, settings.adapters, changed, amax)
    calibrated = CalibratedModel(saved.location, config, record, *parts, in_trained_precision=False)
    rounded = replace(calibrated, changed={expert: {} for expert in changed}, amax=dense_amax)
    return {"calibrated": calibrated, "rounded": rounded}, summaries, score


def read_weight(device: torch.device, layer: nn.Linear) -> None:
    """Bring a layer's weight from disk to the device, to stay until the layer is rounded."""
    if read := vars(layer).pop("read_from_disk", None):
        layer.weight = nn.Parameter(read()[0].to(device), False)


def _own_samples(
    dense: SavedModel,
    settings: Settings,
    requests: Requests,
    compute: Compute,
    offload: bool,
    progress: Progress,
) -> list[dict[str, list[Pass]]]:
    """Return each sample's passes by expert.

    An effort that finds which errors matter also repeats the passes of the longer steps.
    """
    config, clips, sampling = dense.config, requests.clips, requests.sampling
    schedules = [sampling.sampler.schedule(config.model.geometry().tokens(c.shape)) for c in clips]
    for schedule in schedules:
        for expert, (low, high) in config.model.experts().items():
            if not any(low <= sigma < high or sigma == high == 1 for sigma in schedule[:-1]):
                raise UserError(f"no sampling step would run {expert}: raise validation.steps")
    model = cache(lambda: Model(dense, compute, settings.adapters, offload).denoiser)
    seed = config.validation.seed
    samples = sample_passes(model, sampling, clips, seed, progress, signals.stop_if_received)
    model.cache_clear()
    gc.collect()  # its blocks are held in reference cycles
    if settings.effort.probes:
        for by_expert, schedule in zip(samples, schedules, strict=True):
            for expert, passes in by_expert.items():
                counts = repeats([float(each.sigma) for each in passes], schedule)
                by_expert[expert] = [
                    p for p, n in zip(passes, counts, strict=True) for _ in range(n)
                ]
    return samples


def _examples(
    denoiser: Denoiser, expert: str, samples: list[dict[str, list[Pass]]], visibility: Tensor | None
) -> tuple[list[Example], list[Example]]:
    """Return an expert's passes, shuffled: those to fit, and those of the held-out samples."""

    def shuffled(own: list[dict[str, list[Pass]]]) -> list[Example]:
        passes = [each for sample in own for each in sample[expert]]
        order = torch.randperm(len(passes), generator=generator("calibration", expert))
        made = {id(each): example_of(denoiser, expert, each, visibility) for each in passes}
        return [made[id(passes[number])] for number in order.tolist()]

    held = max(1, len(samples) // 8)
    return shuffled(samples[:-held]), shuffled(samples[-held:])[:_HELD_OUT_PASSES]


def example_of(
    denoiser: Denoiser, expert: str, call: Pass, visibility: Tensor | None = None
) -> Example:
    """Return a recorded pass as one that can be run again, without the denoiser's dropout.

    `visibility` weighs the channels of the video's velocity.
    """
    model, compute = denoiser.get_submodule(expert), denoiser.compute

    def weighed(velocity: Latents) -> list[Tensor]:
        outputs = {modality: velocity[modality].float() for modality in call.velocity}
        if visibility is not None:
            outputs["video"] = outputs["video"] * visibility.to(outputs["video"].device)
        return list(outputs.values())

    def run() -> list[Tensor]:
        signals.stop_if_received()
        latents, conditions = (
            {name: x.to(compute.device) for name, x in tensors.items()}
            for tensors in (call.latents, call.conditions)
        )
        sigma = call.sigma.to(compute.device)
        with compute.autocast():
            velocity = denoiser.family.velocity(model, latents, sigma, conditions)
        return weighed(velocity)

    return Example(run, weighed(call.velocity))


@torch.no_grad()
def _input_amax(layers: Mapping[str, nn.Module], examples: Sequence[Example]) -> dict[str, Tensor]:
    largest = {layer: torch.zeros(()) for layer in layers.values()}

    def note(layer: nn.Module, arguments: Any) -> None:
        largest[layer] = largest[layer].maximum(reference_amax(arguments[0]).amax().cpu())

    with ExitStack() as stack:
        for layer in layers.values():
            stack.enter_context(layer.register_forward_pre_hook(note))
        for example in examples:
            example.run()
    # A layer that met only zeros needs some scale all the same.
    return {name: _HEADROOM * (largest[layer] or torch.ones(())) for name, layer in layers.items()}


def unspent_bytes(family: Family, settings: Settings) -> float | None:
    """Return how much of the budget the smallest model leaves. Raise UserError if it is too big."""
    smallest = 0.0
    for expert in family.experts():
        model, prepared = meta_model(family, settings.recipe, expert)
        for name, parameter in model.named_parameters():
            gemm = prepared.gemms.get(name.removesuffix(".weight"))
            if gemm and parameter.shape[1] % BLOCK:
                raise UserError(
                    f"{name} has {parameter.shape[1]} inputs, which a packed file cannot hold: "
                    "leave it out with precision.exclude"
                )
            is_matrix = parameter.ndim > 1 and name.endswith(".weight")
            if isinstance(gemm, FP8Gemm) and prepared.nvfp4_layers and not settings.mixes_formats:
                gemm = None
            each = gemm.bytes_per_weight if gemm else settings.dtype.itemsize if is_matrix else 4
            smallest += parameter.numel() * each + _HEADER_BYTES
            if gemm:  # FP8's scale for each row, and the headers of the scales
                smallest += 4 * len(parameter) + 4 * _HEADER_BYTES
        smallest += _RECORD_BYTES
    smallest += _CHECKSUM_SHARE * (settings.size or 0)
    if settings.size is not None and settings.size < smallest:
        raise UserError(f"--size is too small: the smallest model takes {smallest / 1e9:.4g}GB")
    return None if settings.size is None else settings.size - smallest


def _within_budget(
    denoiser: Denoiser,
    examples: Mapping[str, tuple[list[Example], list[Example]]],
    settings: Settings,
    spare_bytes: float,
) -> LinearRecipe:
    """Return the recipe that spares the costliest layers. A layer has one format in all experts."""
    recipe, costs, sizes = settings.recipe, Costs(), Counter[str]()
    formats, leaders = {recipe.label: recipe.gemm()}, dict[str, str]()
    if settings.mixes_formats and recipe.gemm().bytes_per_weight < FP8Gemm.bytes_per_weight:
        formats["fp8"] = FP8Gemm()
    for expert, (fit, _) in examples.items():
        _, prepared = meta_model(denoiser.family, recipe, expert)
        own = [name for name, gemm in prepared.gemms.items() if gemm.kin]  # and so no edge layer
        layers: dict[str, Any] = {n: denoiser.get_submodule(f"{expert}.{n}") for n in own}
        # Layers that an engine fuses have one format, and count as the first of them.
        leaders |= {n: n for n in own} | {n: group[0] for group in prepared.fused for n in group}
        for name, layer in layers.items():
            sizes[leaders[name]] += layer.in_features * layer.out_features
        for (name, label), cost in sensitivities(layers, formats, fit[:_RANKING_PASSES]).items():
            costs[leaders[name], label] += cost
    prices = {label: gemm.bytes_per_weight for label, gemm in formats.items()}
    chosen = spend(costs, sizes, prices | {DENSE: settings.dtype.itemsize}, spare_bytes)
    if set(chosen.values()) == {DENSE}:
        raise UserError("--size leaves room for every layer to stay dense: lower it")

    def adding(pattern: str | None, label: str) -> str | None:
        names = "|".join(
            re.escape(name) for name, first in leaders.items() if chosen[first] == label
        )
        return "|".join(filter(None, [pattern, names and f"^({names})$"])) or None

    changes = {"exclude": adding(recipe.exclude, DENSE)}
    if len(formats) > 1:
        changes["fp8_layers"] = adding(recipe.fp8_layers, "fp8")
    return recipe.model_copy(update=changes)
