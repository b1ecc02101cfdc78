"""A run's layers ranked on its own data, and a precision config that spares the worst."""

import re
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import yaml
from torch import Tensor

from videodit.assembly import assemble
from videodit.config.specs import Config
from videodit.core.batch import Batch
from videodit.core.device import Accelerator, Compute
from videodit.core.errors import UserError
from videodit.core.flow import shift_for, shift_sigma
from videodit.core.pieces import join
from videodit.core.seeding import Slot, generator
from videodit.evaluation.sensitivity import Sensitivity, measure
from videodit.inputs.held_out import HeldOut
from videodit.methods.method import STUDENT
from videodit.parallel import SingleDevice
from videodit.parallel.mesh import Mesh
from videodit.quant.attention_qat import with_nvfp4_linears
from videodit.quant.recipe import LinearRecipe
from videodit.runs.checkpoints import Checkpoint
from videodit.runs.weights import whole_model


@dataclass(frozen=True)
class Ranking:
    sensitivity: Sensitivity
    precision_yaml: str


def rank_layers(location: str, samples: int, keep: int, accelerator: Accelerator) -> Ranking:
    """A run with no quantized linears is measured under NVFP4."""
    checkpoint = Checkpoint.required(location)
    config = Config.model_validate(checkpoint.record.config)
    recipe = config.precision
    if not isinstance(recipe, LinearRecipe):
        recipe = with_nvfp4_linears(recipe)
    compute, mesh = Compute.resolve(accelerator, recipe.compute_dtype), Mesh()
    clips = [encoded for _, encoded in HeldOut.open(config, compute).clips(samples)]
    if len(config.model.experts()) > 1:
        raise UserError("sensitivity ranks the layers of a model with one expert")
    denoiser = assemble(
        config.model,
        recipe,
        SingleDevice(),
        compute,
        mesh,
        experts=dict.fromkeys(config.model.experts()),
        weights=partial(whole_model, checkpoint),
    )
    ((expert, prepared),) = denoiser.prepared.items()
    prepared.load_state_dict(dict(join(checkpoint.read(f"{STUDENT}/{expert}.recipe"))))
    if keep >= len(prepared.gemms):
        raise UserError(f"--keep {keep} leaves none of the {len(prepared.gemms)} layers: lower it")

    def velocity(number: int) -> Tensor:
        """At noise levels that are spaced as the sampler's steps are."""
        batch = Batch.collate([Slot(0, 0, number)], [clips[number % len(clips)]])
        source = generator(config.validation.seed, "sensitivity", number)
        noise = {m: torch.randn(x.shape, generator=source).to(x) for m, x in batch.latents.items()}
        shift = shift_for(config.validation.shift, denoiser.geometry.tokens(batch.shape))
        sigma = shift_sigma((number + 0.5) / samples, shift)
        problem = config.task.pose(batch, noise, torch.tensor([sigma], device=compute.device))
        found = denoiser(expert, problem.latents, problem.sigma, problem.conditions)
        return torch.cat([v.flatten() for v in found.values()])

    found = measure(prepared, [partial(velocity, number) for number in range(samples)], keep)
    return Ranking(found, _sparing(recipe, found.kept, isinstance(config.precision, LinearRecipe)))


def _sparing(recipe: LinearRecipe, layers: list[str], trained_so: bool) -> str:
    """Only what differs from the defaults, so that it keeps following them."""
    settings: dict[str, Any] = recipe.model_dump(exclude={"target"}, exclude_defaults=True)
    if trained_so:  # their defaults depend on the model
        settings |= recipe.model_dump(include={"start", "damping", "backward"})
    worst = f"^({'|'.join(map(re.escape, layers))})$"
    settings["exclude"] = f"{recipe.exclude}|{worst}" if recipe.exclude else worst
    text = yaml.safe_dump(
        {"defaults": [recipe.label, "_self_"]} | settings, sort_keys=False, width=10**6
    )
    return f"# {recipe.label}, without the layers that `videodit sensitivity` ranked worst.\n{text}"
