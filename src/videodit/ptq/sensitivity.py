"""`videodit sensitivity`: ranking a model's layers, and a precision that spares the worst.

The ranking is that of `quantize --size`, from `quant.calibration.sensitivity`.
"""

import gc
import math
from collections import Counter
from dataclasses import dataclass
from typing import Any

import torch
import yaml

from videodit.assembly import meta_model
from videodit.core.console import warn
from videodit.core.errors import UserError
from videodit.inference.activation_scales import ActivationMeter
from videodit.inference.loading import load_denoiser
from videodit.inference.model import ServedModel
from videodit.ptq.budget import with_layers
from videodit.ptq.calibrate import dense_twin, is_large, load_for_backward
from videodit.ptq.own_samples import Pass, example_of
from videodit.quant.calibration.sensitivity import sensitivities
from videodit.quant.calibration.tuning import mean_error
from videodit.quant.conversions import with_nvfp4_linears
from videodit.quant.recipe import LinearRecipe


@dataclass(frozen=True)
class Sensitivity:
    """The relative L2 errors of the model's output, against the dense model's."""

    layers: dict[str, float]
    """The estimated error with each layer alone quantized, from the worst down."""
    everything: float
    without_worst: float
    kept: list[str]


def rank_layers(model: ServedModel, samples: int, keep: int) -> tuple[Sensitivity, str]:
    """Return the ranking, and the YAML of a precision that leaves the worst `keep` layers dense.

    A model with no quantized linears is tried in NVFP4. A layer has one format in all experts.
    """
    saved, compute, family = model.saved, model.compute, model.config.model
    own = model.config.precision
    recipe = own if isinstance(own, LinearRecipe) else with_nvfp4_linears(own)
    prepared = {expert: meta_model(family, recipe, expert)[1] for expert in family.experts()}
    gemms = {expert: each.gemms for expert, each in prepared.items()}
    if keep >= (count := len(set[str]().union(*gemms.values()))):
        raise UserError(f"--keep {keep} leaves none of the {count} layers: lower it")
    if saved.is_packed:
        warn(f"{saved.location} is rounded already, so only the errors of activations will show")

    dense, offload = dense_twin(saved), is_large(family, compute.device)
    inputs = ActivationMeter(dense, compute, samples).inputs(samples)
    denoiser = load_for_backward(dense, compute, (), offload)
    passes: dict[str, list[Pass]] = {expert: [] for expert in gemms}
    with torch.no_grad():
        for expert, latents, sigma, conditions in inputs:
            velocity = denoiser(expert, latents, sigma, conditions)
            passes[expert].append(Pass(latents, sigma, conditions, velocity))

    costs: Counter[str] = Counter()
    for expert, by_layer in gemms.items():
        layers = {name: denoiser.get_submodule(f"{expert}.{name}") for name in by_layer}
        if prepared[expert].has_own_state:
            state = saved.recipe_state(expert)
            prepared[expert].load_own_state(state, saved.weights(expert), compute.device)
        examples = [example_of(denoiser, expert, p) for p in passes[expert]]
        found = sensitivities(layers, {recipe.label: by_layer}, examples)
        costs.update({name: found[name, recipe.label] for name in by_layer})
    del denoiser, layers
    ranked = {name: math.sqrt(cost / len(gemms)) for name, cost in costs.most_common()}
    kept = list(ranked)[:keep]
    spared = recipe.model_copy(update={"exclude": with_layers(recipe.exclude, kept)})

    def measured(precision: LinearRecipe) -> float:
        gc.collect()  # the last model is held in reference cycles
        served = saved.with_precision(precision)
        rounded = load_denoiser(served, compute, {}, offload="disk" if offload else "none")
        examples = [example_of(rounded, expert, p) for expert in passes for p in passes[expert]]
        return math.sqrt(mean_error(examples))

    sensitivity = Sensitivity(ranked, measured(recipe), measured(spared), kept)
    return sensitivity, _as_yaml(spared, trained_so=recipe is own)


def _as_yaml(recipe: LinearRecipe, trained_so: bool) -> str:
    """Return only what differs from the defaults, so that the precision keeps following them."""
    settings: dict[str, Any] = recipe.model_dump(exclude={"target"}, exclude_defaults=True)
    if trained_so:  # their defaults depend on the model
        settings |= recipe.model_dump(include={"start", "damping", "backward"})
    text = yaml.safe_dump(
        {"defaults": [recipe.label, "_self_"]} | settings, sort_keys=False, width=10**6
    )
    return f"# {recipe.label}, without the layers that `videodit sensitivity` ranked worst.\n{text}"
