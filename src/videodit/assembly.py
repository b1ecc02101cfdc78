"""Putting a denoiser together. The order of the steps is the point of this file."""

from collections.abc import Callable, Iterable, Mapping, Sequence

import torch
from torch import nn

from videodit.core.device import Compute
from videodit.core.pieces import Stored, fill
from videodit.execution.blocks import AS_THEY_ARE, Execution
from videodit.execution.offload import Visitors, allocate_on_host
from videodit.models.denoiser import Denoiser
from videodit.models.family import Family
from videodit.parallel.holdings import pieces_of
from videodit.parallel.mesh import Mesh
from videodit.parallel.plan import Plan
from videodit.quant import Prepared, Recipe
from videodit.quant.layers import Anatomy
from videodit.tuning import Tuning
from videodit.tuning.frozen import FrozenBase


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
    weights: Callable[[str], Iterable[Stored]],
    execution: Execution = AS_THEY_ARE,
    twins: Sequence[Denoiser] = (),
) -> Denoiser:
    """`weights` gives an expert's tensors: the family's initial ones, or a checkpoint's.

    `twins` started from the same weights. What is frozen here and in one of them is held once.
    """
    denoiser, device = Denoiser(family, compute), compute.device
    for expert, tuning in experts.items():
        # Layers are swapped first, while they still have their plain names and classes.
        model, prepared = outline(family, recipe, expert, tuning)
        blocks = family.blocks(model)
        if trained := frozenset(name for name, p in model.named_parameters() if p.requires_grad):
            denoiser.trained[expert] = trained
        if mesh.sample.size > 1:
            family.split(model, mesh)
        base = FrozenBase(
            model, blocks, tuning, compute.dtype if plan.holds_bf16 else torch.float32
        )
        for block in blocks:
            execution.apply(block, device)

        # Loading comes after sharding, so that no rank needs room for the whole model.
        donors = [twin.get_submodule(expert) for twin in twins if expert in twin.prepared]
        with plan.borrowing(model, base.also_in(donors)) as borrowed:
            for block in blocks if execution.offload != "none" else ():
                allocate_on_host(block, device)
            plan.distribute(model, blocks, compute, mesh)
        dense = base.packing(weights(expert), donors, device, on_host=execution.offload != "none")
        empty = (p for p in pieces_of(plan.holdings(model, mesh)) if p.region.name not in borrowed)
        fill(empty, (stored for stored in dense if stored.region.name not in borrowed))

        denoiser.add_expert(expert, model, prepared)
        if execution.offload == "idle_expert":
            denoiser.visitors[expert] = Visitors(nn.ModuleList(blocks), device)
    return denoiser
