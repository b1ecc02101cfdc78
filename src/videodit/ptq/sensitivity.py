"""Ranking a run's layers by what quantizing each costs, and a precision that spares the worst."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import yaml
from torch import Tensor

from videodit.assembly import assemble
from videodit.core.batch import Batch
from videodit.core.chunks import as_chunks, read_each
from videodit.core.console import with_progress
from videodit.core.device import Accelerator, Compute
from videodit.core.errors import UserError
from videodit.core.flow import shift_for, shift_sigma
from videodit.core.seeding import Slot, generator
from videodit.inference.loading import merged_weights
from videodit.inference.validation_set import ValidationSet
from videodit.parallel import SingleDevice
from videodit.parallel.mesh import Mesh
from videodit.quant import Prepared
from videodit.quant.attention_qat import with_nvfp4_linears
from videodit.quant.recipe import LinearRecipe
from videodit.runs.checkpoints import Checkpoint
from videodit.runs.saved import SavedModel


@dataclass(frozen=True)
class Sensitivity:
    """The relative L2 errors of the model's output, against the dense model's."""

    layers: dict[str, float]
    """The error with each layer alone quantized, from the worst down."""
    everything: float
    without_worst: float
    kept: list[str]


@torch.no_grad()
def measure(prepared: Prepared, passes: Sequence[Callable[[], Tensor]], keep: int) -> Sensitivity:
    """Quantize each layer in turn, and rank them. `passes` run the model on fixed inputs."""

    def outputs(layers: Sequence[str]) -> Tensor:
        with prepared.quantizing(only=layers):
            return torch.cat([run().flatten() for run in passes])

    dense = outputs([])

    def error(layers: Sequence[str]) -> float:
        return float((outputs(layers) - dense).norm() / dense.norm().clamp(min=1e-30))

    names = with_progress(prepared.gemms, len(prepared.gemms), "Quantizing each layer in turn")
    ranked = dict(sorted(((name, error([name])) for name in names), key=lambda item: -item[1]))
    kept = list(ranked)[:keep]
    rest = [name for name in prepared if name not in kept]
    return Sensitivity(ranked, error(prepared.layers), error(rest), kept)


@dataclass(frozen=True)
class Ranking:
    sensitivity: Sensitivity
    precision_yaml: str


def rank_layers(
    location: str, samples: int, keep: int, accelerator: Accelerator, overrides: Sequence[str] = ()
) -> Ranking:
    """Rank a checkpoint's layers on its own data. One with none quantized is tried in NVFP4."""
    saved = SavedModel.open(Checkpoint.required(location).folder.location, overrides)
    config = saved.config
    recipe = config.precision
    if not isinstance(recipe, LinearRecipe):
        recipe = with_nvfp4_linears(recipe)
    compute, mesh = Compute.resolve(accelerator, recipe.compute_dtype), Mesh()
    clips = [encoded for _, encoded in ValidationSet.open(config, compute).clips(samples)]
    if len(config.model.experts()) > 1:
        raise UserError("sensitivity ranks the layers of a model with one expert")
    denoiser = assemble(
        config.model,
        recipe,
        SingleDevice(),
        compute,
        mesh,
        experts=dict.fromkeys(config.model.experts()),
        weights=lambda expert: as_chunks(read_each(merged_weights(saved, (), expert))),
    )
    ((expert, prepared),) = denoiser.prepared.items()
    prepared.load_state_dict(saved.recipe_state(expert))
    if keep >= len(prepared.gemms):
        raise UserError(f"--keep {keep} leaves none of the {len(prepared.gemms)} layers: lower it")

    def velocity(number: int) -> Tensor:
        """Run one pass. The passes' noise levels are spaced as the sampler's steps are."""
        batch = Batch.collate([Slot(0, 0, number)], [clips[number % len(clips)]])
        source = generator(config.validation.seed, "sensitivity", number)
        noise = {m: torch.randn(x.shape, generator=source).to(x) for m, x in batch.latents.items()}
        shift = shift_for(config.validation.shift, denoiser.geometry.tokens(batch.shape))
        sigma = shift_sigma((number + 0.5) / samples, shift)
        problem = config.task.add_noise(batch, noise, torch.tensor([sigma], device=compute.device))
        found = denoiser(expert, problem.latents, problem.sigma, problem.conditions)
        return torch.cat([v.flatten() for v in found.values()])

    found = measure(prepared, [partial(velocity, number) for number in range(samples)], keep)
    return Ranking(found, _sparing(recipe, found.kept, isinstance(config.precision, LinearRecipe)))


def _sparing(recipe: LinearRecipe, layers: list[str], trained_so: bool) -> str:
    """Return the YAML of a precision that excludes `layers`.

    It has only what differs from the defaults, so that it keeps following them.
    """
    settings: dict[str, Any] = recipe.model_dump(exclude={"target"}, exclude_defaults=True)
    if trained_so:  # their defaults depend on the model
        settings |= recipe.model_dump(include={"start", "damping", "backward"})
    worst = f"^({'|'.join(map(re.escape, layers))})$"
    settings["exclude"] = f"{recipe.exclude}|{worst}" if recipe.exclude else worst
    text = yaml.safe_dump(
        {"defaults": [recipe.label, "_self_"]} | settings, sort_keys=False, width=10**6
    )
    return f"# {recipe.label}, without the layers that `videodit sensitivity` ranked worst.\n{text}"
