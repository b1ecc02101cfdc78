"""Putting a denoiser together. The order of the steps is the point of this file."""

from collections.abc import Callable
from typing import Any, cast

from torch import nn

from videodit.core.device import Compute
from videodit.models.denoiser import Denoiser
from videodit.models.family import Family, Weights
from videodit.parallel.plan import Plan
from videodit.quant.recipe import Prepared, Recipe


def outline(family: Family, recipe: Recipe, expert: str) -> tuple[nn.Module, Prepared]:
    """An expert on the meta device, with its layers swapped. It costs no memory and no download."""
    model = family.build(expert)
    return model, recipe.prepare(model, family.block_linears)


def assemble(
    family: Family,
    recipe: Recipe,
    plan: Plan,
    compute: Compute,
    *,
    recompute_blocks: bool,
    weights: Callable[[str], Weights],
) -> Denoiser:
    """`weights` gives an expert's tensors: the family's initial ones, or a checkpoint's."""
    denoiser = Denoiser(family, compute)
    for expert in family.experts():
        # Layers are swapped first, while they still have their plain names and classes.
        model, prepared = outline(family, recipe, expert)
        if recompute_blocks:
            cast(Any, model).enable_gradient_checkpointing()
        # Loading comes after sharding, so that no rank needs room for the whole model.
        plan.shard(model, family.blocks(model), compute.device)
        plan.load(model, weights(expert))
        denoiser.add_expert(expert, model, prepared)
    return denoiser
