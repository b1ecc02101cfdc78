"""Putting a denoiser together. The order of the steps is the point of this file."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, cast

from torch import Tensor, nn

from videodit.core.device import Compute
from videodit.core.pieces import Stored, fill
from videodit.models.denoiser import Denoiser
from videodit.models.family import Family
from videodit.parallel.holdings import pieces_of
from videodit.parallel.mesh import Mesh
from videodit.parallel.plan import Plan
from videodit.quant import Prepared, Recipe
from videodit.quant.layers import Anatomy
from videodit.tuning import Tuning


def outline(
    family: Family, recipe: Recipe, expert: str, tuning: Tuning | None = None
) -> tuple[nn.Module, Prepared]:
    """An expert on the meta device, with its layers swapped. Without `tuning` it is frozen."""
    model = family.build(expert)
    anatomy = Anatomy(
        family.layer_sets, family.trunk(model), family.self_attention, family.idle_part()
    )
    prepared = recipe.prepare(model, anatomy)
    if tuning is None:
        model.requires_grad_(False)
    else:
        tuning.apply(family, model)
    return model, prepared


def assemble(
    family: Family,
    recipe: Recipe,
    plan: Plan,
    compute: Compute,
    mesh: Mesh,
    *,
    experts: Mapping[str, Tuning | None],
    recompute_blocks: bool,
    weights: Callable[[str], Iterable[Stored]],
    twins: Sequence[Denoiser] = (),
) -> Denoiser:
    """`weights` gives an expert's tensors: the family's initial ones, or a checkpoint's.

    `twins` started from the same weights. What is frozen here and in one of them is held once.
    """
    denoiser = Denoiser(family, compute)
    for expert, tuning in experts.items():
        # Layers are swapped first, while they still have their plain names and classes.
        model, prepared = outline(family, recipe, expert, tuning)
        if trained := frozenset(name for name, p in model.named_parameters() if p.requires_grad):
            denoiser.trained[expert] = trained
        if mesh.sample.size > 1:
            family.split(model, mesh)
        if recompute_blocks:
            cast(Any, model).enable_gradient_checkpointing()
        # Loading comes after sharding, so that no rank needs room for the whole model.
        with plan.borrowing(model, _frozen_in_both(model, expert, twins)) as loaded:
            plan.distribute(model, family.blocks(model), compute, mesh)
        empty = (p for p in pieces_of(plan.holdings(model, mesh)) if p.region.name not in loaded)
        fill(empty, (stored for stored in weights(expert) if stored.region.name not in loaded))
        denoiser.add_expert(expert, model, prepared)
    return denoiser


def _frozen_in_both(model: nn.Module, expert: str, twins: Sequence[Denoiser]) -> dict[str, Tensor]:
    frozen = {name for name, parameter in model.named_parameters() if not parameter.requires_grad}
    return {
        name: parameter
        for twin in twins
        if expert in twin.prepared
        for name, parameter in twin.get_submodule(expert).named_parameters()
        if name in frozen and not parameter.requires_grad
    }
