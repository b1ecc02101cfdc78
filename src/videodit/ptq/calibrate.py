"""Calibrating a saved model on its own samples. The result is a `SavedModel`, ready for `export`.

`own_samples.py` makes the data, and `quant.calibration` does the work on each expert. Plain
rounding takes its place for an expert where that does better on other samples.
"""

import gc
import math
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor, nn

from videodit.assembly import meta_model
from videodit.config.specs import Config
from videodit.core import signals
from videodit.core.batch import EncodedClip
from videodit.core.chunks import Lazy
from videodit.core.device import Compute, host_memory
from videodit.core.errors import UserError
from videodit.core.seeding import generator
from videodit.inference.activation_scales import largest_inputs
from videodit.inference.generation import Generator
from videodit.inference.loading import load_denoiser
from videodit.lora.adapter import AdapterFile
from videodit.models.blocks.activation_checkpointing import INPUT, SavedActivations
from videodit.models.blocks.offload import Offload
from videodit.models.denoiser import Denoiser
from videodit.models.family import Family
from videodit.ptq.budget import within_budget
from videodit.ptq.own_samples import Pass, Requests, example_of, sample_passes
from videodit.ptq.settings import Settings
from videodit.quant.calibration.finished import FinishedParts
from videodit.quant.calibration.stages import Calibration
from videodit.quant.calibration.tuning import Example, mean_error
from videodit.quant.conversions import without_rounding
from videodit.quant.storage import Weight
from videodit.runs.lineage import ids_of_files, joined
from videodit.runs.record import Record
from videodit.runs.saved import SavedModel

RECOMPUTED = SavedActivations((), (INPUT,))
"""How a large model is tuned: each block runs again in the backward pass, from the host's copy."""
_ABSURD_ERROR = 1
"""The relative squared error of a model that returns only zeros."""
_HEADROOM = 2
"""A static activation scale covers this many times the largest input that was seen. A power of two
rounds all else as before, and an input beyond the scale would be clipped."""


Scorer = Callable[[Denoiser, bool], dict[str, float]]
"""Gives a model's relative squared error by expert, with guidance's passes paired or not."""


@dataclass(frozen=True)
class CalibratedModel(SavedModel):
    """A model with the codes, scales and small parameters that calibration chose."""

    source: SavedModel
    adapters: Sequence[AdapterFile]
    changed: Mapping[str, Lazy[Weight]]
    """The tensors that differ from the source's, by expert. With none it is rounded to nearest."""
    amax: Mapping[str, Mapping[str, Tensor]]
    branches: Mapping[str, dict[str, Tensor]]
    channels: Mapping[str, dict[str, Tensor]]

    @property
    def has_own_codes(self) -> bool:
        return True

    def weights(self, expert: str) -> Lazy[Weight]:
        return {**self.source.merged_weights(self.adapters, expert), **self.changed[expert]}

    @cached_property
    def lacks_folds(self) -> bool:
        return bool(self.source.record and self.source.record.is_calibrated)  # with earlier folds

    def branch(self, expert: str) -> dict[str, Tensor]:
        return self.branches[expert]

    def folds(self, expert: str) -> dict[str, Tensor]:
        return self.channels[expert]

    def recipe_state(self, expert: str) -> dict[str, Tensor]:
        return {f"{layer}.input_amax": amax for layer, amax in self.amax[expert].items()}

    def weight_scales(self, expert: str) -> dict[str, Tensor]:
        return {}  # its weights come packed

    def settings(self) -> dict[str, Any]:
        return self.source.settings() | {"precision": self.config.precision.model_dump(mode="json")}


def calibrate_saved(
    saved: SavedModel,
    settings: Settings,
    requests: Requests,
    compute: Compute,
    finished: FinishedParts,
) -> CalibratedModel:
    """Calibrate each expert, and keep that or plain rounding, whichever does better.

    They are scored on guided steps of samples that nothing was fitted to: as videodit serves them
    and, if that pairs guidance's passes, also unpaired, as other programs do.
    """
    candidates, summaries, score = _calibrate(saved, settings, requests, compute, finished)
    sampler = saved.config.validation
    ways = {"guided_error": sampler.paired}
    if sampler.is_guided and sampler.paired:
        ways["unpaired_error"] = False
    offload: Offload = "disk" if settings.offload else "none"
    for name, candidate in candidates.items():
        gc.collect()  # the last model is held in reference cycles
        served = candidate.with_precision(candidate.config.precision.with_static_scales())
        denoiser = load_denoiser(served, compute, candidate.amax, offload=offload)
        for way, paired in ways.items():
            for expert, error in score(denoiser, paired).items():
                summaries[expert].setdefault(way, {})[name] = (
                    error if math.isfinite(error) else None
                )
        del denoiser

    def or_infinite(error: float | None) -> float:
        return math.inf if error is None else error

    chosen = {}
    for expert, summary in summaries.items():
        helps = all(
            or_infinite(summary[way]["calibrated"]) <= or_infinite(summary[way]["rounded"])
            for way in ways
        )
        summary["exported"] = better = "calibrated" if helps else "rounded"
        if (error := or_infinite(summary["guided_error"][better])) >= _ABSURD_ERROR:
            raise UserError(
                f"nothing is exported, since the guided velocity of {expert} would have a relative "
                f"squared error of {error:.2g}: spare some layers with a larger --size, or use "
                "--to fp8"
            )
        chosen[expert] = candidates[better]
    facts = {
        "rank": settings.rank,
        "samples": settings.effort.samples,
        "effort": vars(settings.effort),
        "experts": summaries,
    }
    best = candidates["calibrated"]
    assert best.record is not None
    parts: dict[str, Any] = {
        field: {expert: getattr(model, field)[expert] for expert, model in chosen.items()}
        for field in ("changed", "amax", "branches", "channels")
    }
    record = replace(best.record, calibration=best.record.calibration | facts)
    return replace(best, record=record, **parts)


def _calibrate(
    saved: SavedModel,
    settings: Settings,
    requests: Requests,
    compute: Compute,
    finished: FinishedParts,
) -> tuple[dict[str, CalibratedModel], dict[str, dict[str, Any]], Scorer]:
    """Return the calibrated and the rounded model, each expert's summary, and what scores them."""
    dense, family, count = dense_twin(saved), saved.config.model, settings.effort.samples
    samples = sample_passes(dense, settings, requests, compute, finished)
    denoiser = load_for_backward(dense, compute, settings.adapters, settings.offload)
    as_served = replace(requests.sampling, sampler=saved.config.validation)
    score = _guided_scorer(denoiser, as_served, requests.clips[count:], samples[count:])
    examples = {
        expert: _examples(denoiser, expert, samples[:count], requests.visibility)
        for expert in family.experts()
    }
    fitted = {expert: fit for expert, (fit, _) in examples.items()}
    recipe, ranking = within_budget(denoiser, fitted, settings)

    changed: dict[str, Lazy[Weight]] = {}
    effort = settings.effort.shared_by(len(examples))
    amax, dense_amax, branches, channels, summaries = {}, {}, {}, {}, {}
    for expert, (fit, held_out) in examples.items():
        model, (_, prepared) = denoiser.get_submodule(expert), meta_model(family, recipe, expert)
        layers = {name: model.get_submodule(name) for name in prepared.gemms}
        held_out = held_out[: effort.held_out]
        for_scales = [*held_out, *fit][: effort.for_scales]
        dense_amax[expert] = _input_amax(layers, for_scales)
        load = partial(_read_weight, compute.device) if settings.offload else None
        guides = [call.guidance for sample in samples for call in sample[expert]]
        guidance = guides[0].scale_of(expert, "video") if guides[0] and all(guides) else None
        work = (effort, compute.device, finished / expert, load, prepared.fused, settings.rank)
        found = Calibration(model, prepared.gemms, fit, held_out, *work, guidance).run()
        amax[expert] = _input_amax(layers, for_scales)
        small = {name: p.detach().cpu().clone for name, p in found.small.items()}
        codes = {f"{name}.weight": weight.as_loaded for name, weight in found.weights.items()}
        changed[expert] = {**small, **codes}
        branches[expert] = {
            f"{layer}.lora.{name}": factor.detach().to("cpu", torch.bfloat16)
            for layer, branch in found.branches.items()
            for name, factor in branch.named_parameters()
        }
        channels[expert], summaries[expert] = found.folds, found.summary

    held = joined(saved.base_ids(), ids_of_files(settings.adapters, family))
    record = replace(saved.record or Record(0, 0, {}, {}, []), rounded_layers={}, base_ids=held)
    record = replace(record, calibration={"ranking": ranking})
    config = saved.config.model_copy(update={"precision": recipe})
    parts = (dense, settings.adapters, changed, amax, branches, channels)
    calibrated = CalibratedModel(saved.location, config, record, *parts, in_trained_precision=False)
    none: Any = {expert: {} for expert in changed}
    rounded = replace(calibrated, changed=none, amax=dense_amax, branches=none, channels=none)
    return {"calibrated": calibrated, "rounded": rounded}, summaries, score


def load_for_backward(
    dense: SavedModel, compute: Compute, adapters: Sequence[AdapterFile], offload: bool
) -> Denoiser:
    """Load a dense model through which gradients can be taken, whatever its size."""
    recomputes = offload or _has_large_activations(dense.config, compute.device)
    # Weights are read in fp32, in which folds are checked. The passes run in the compute dtype.
    denoiser = load_denoiser(
        dense,
        replace(compute, dtype=torch.float32),
        {},
        adapters=adapters,
        offload="disk" if offload else "none",
        saved_activations=RECOMPUTED if recomputes else None,
    )
    denoiser.compute = compute
    return denoiser


def _read_weight(device: torch.device, layer: nn.Linear) -> None:
    """Bring a layer's weight from disk to the device, to stay until the layer is rounded."""
    if read := vars(layer).pop("read_from_disk", None):
        layer.weight = nn.Parameter(read()[0].to(device), False)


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
    return shuffled(samples[:-held]), shuffled(samples[-held:])


@torch.no_grad()
def _input_amax(layers: Mapping[str, nn.Module], examples: Sequence[Example]) -> dict[str, Tensor]:
    with largest_inputs(layers) as largest:
        for example in examples:
            example.run()
    # A layer that met only zeros needs some scale all the same.
    return {name: _HEADROOM * (amax or torch.ones(())) for name, amax in largest.items()}


def _guided_scorer(
    dense: Denoiser,
    sampling: Generator,
    clips: Sequence[EncodedClip],
    samples: Sequence[Mapping[str, Sequence[Pass]]],
) -> Scorer:
    """Return a function that scores a model against `dense`, as it is now, on the samples' steps.

    Guidance multiplies the difference between two passes, so a model can be near the dense one in
    each pass and still far from it in their combination.
    """
    ways = {
        paired: replace(sampling, sampler=sampling.sampler.model_copy(update={"paired": paired}))
        for paired in (False, True)
    }

    def step(clip: EncodedClip, call: Pass, model: Denoiser, paired: bool) -> list[Tensor]:
        signals.stop_if_received()
        schedule = sampling.sampler.schedule(model.geometry.tokens(clip.shape))[:-1]
        number = min(range(len(schedule)), key=lambda n: abs(schedule[n] - float(call.sigma)))
        return ways[paired].guided_step(model, clip, call.latents, number)

    steps: dict[str, list[tuple[EncodedClip, Pass, list[Tensor]]]] = defaultdict(list)
    for clip, own in zip(clips, samples, strict=True):
        for expert, passes in own.items():
            for call in {float(call.sigma): call for call in passes}.values():
                steps[expert].append((clip, call, step(clip, call, dense, False)))
    return lambda model, paired: {
        expert: mean_error(
            [Example(partial(step, clip, call, model, paired), y) for clip, call, y in own]
        )
        for expert, own in steps.items()
    }


def dense_twin(saved: SavedModel) -> SavedModel:
    """Return the same weights, served without quantization."""
    return saved.with_precision(without_rounding(saved.config.precision))


def is_large(family: Family, device: torch.device) -> bool:
    """Return whether the experts in fp32 would take over an eighth of the device's memory."""
    size = sum(4 * p.numel() for e in family.experts() for p in family.build(e).parameters())
    return 8 * size > _memory_of(device)


def _has_large_activations(config: Config, device: torch.device) -> bool:
    """Return whether a backward pass would keep more than a quarter of the device's memory."""
    return 4 * activation_bytes(config) > _memory_of(device)


def activation_bytes(config: Config) -> int:
    """Return about what a backward pass over one clip keeps in fp32, if it recomputes nothing."""
    model = config.model.build(next(iter(config.model.experts())))
    linears = (layer for layer in model.modules() if isinstance(layer, nn.Linear))
    width = sum(layer.in_features + layer.out_features for layer in linears)
    return 4 * width * config.model.geometry().tokens(config.data.shape)


def _memory_of(device: torch.device) -> int:
    if device.type == "cuda":
        return torch.cuda.get_device_properties(device).total_memory
    return host_memory()
