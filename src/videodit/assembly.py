"""Building a denoiser, for training and for serving. The order of the steps is the point.

Its weights come from `runs.weights` for training, and from `inference.loading` for serving.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence

import torch
from torch import nn

from videodit.core.chunks import LazyChunk, fill
from videodit.core.device import Compute
from videodit.models.blocks.offload import CPUOffload, allocate_on_host
from videodit.models.blocks.wrap import NO_WRAPPER, BlockWrapper
from videodit.models.denoiser import Denoiser
from videodit.models.family import Family
from videodit.models.trainable import FrozenWeights, Trainable
from videodit.parallel.local_shards import chunks_of
from videodit.parallel.mesh import Mesh
from videodit.parallel.strategy import Strategy
from videodit.quant import Prepared, Recipe
from videodit.quant.packed import LazyPacked, runs_packed, swap_for_packed
from videodit.quant.recipe import Anatomy


def meta_model(
    family: Family, recipe: Recipe, expert: str, trainable: Trainable | None = None
) -> tuple[nn.Module, Prepared]:
    """Build an expert on the meta device and swap its layers. Without `trainable` it is frozen."""
    model = family.build(expert)
    parts = (family.trunk(model), family.self_attention, family.idle_part(), family.fused_layers)
    anatomy = Anatomy(family.layer_sets, *parts)
    prepared = recipe.prepare(model, anatomy)
    if trainable is None:
        model.requires_grad_(False)
    else:
        trainable.apply(family, model)
    return model, prepared


def assemble(
    family: Family,
    recipe: Recipe,
    strategy: Strategy,
    compute: Compute,
    mesh: Mesh,
    *,
    experts: Mapping[str, Trainable | None],
    weights: Callable[[str], Iterable[LazyChunk | LazyPacked]],
    block_wrapper: BlockWrapper = NO_WRAPPER,
    twins: Sequence[Denoiser] = (),
    packs: bool = False,
) -> Denoiser:
    """Build, shard and load each of `experts`, whose tensors `weights` gives.

    `twins` started from the same weights. What is frozen here and in one of them is held once.
    With `packs`, which is for serving, layers that can hold their codes have no dense weight.
    """
    denoiser, device, offload = Denoiser(family, compute), compute.device, block_wrapper.offload
    frozen_dtype = compute.dtype if strategy.holds_bf16 else torch.float32
    for expert, trainable in experts.items():
        # Layers are swapped first, while they still have their plain names and classes.
        model, prepared = meta_model(family, recipe, expert, trainable)
        if packs:
            for name, gemm in prepared.gemms.items():
                if runs_packed(gemm):
                    swap_for_packed(model.get_submodule(name))
        blocks = family.blocks(model)
        if trained := frozenset(name for name, p in model.named_parameters() if p.requires_grad):
            denoiser.trained[expert] = trained
        if mesh.sample.size > 1:
            family.split(model, mesh)
        frozen = FrozenWeights(model, blocks, trainable, frozen_dtype, device, offload)
        block_wrapper.apply_to_all(blocks, device)

        # Loading comes after sharding, so that no rank needs room for the whole model.
        donors = [twin.get_submodule(expert) for twin in twins if expert in twin.prepared]
        with strategy.borrowing(model, frozen.shared_with(donors)) as borrowed:
            if offload != "none":
                for block in blocks:
                    allocate_on_host(block, device)
            strategy.distribute(model, blocks, compute, mesh)
        empty = chunks_of(strategy.local_shards(model, mesh))
        stored = frozen.load(weights(expert), donors)
        fill(
            (chunk for chunk in empty if chunk.region.name not in borrowed),
            (chunk for chunk in stored if chunk.region.name not in borrowed),
        )

        denoiser.add_expert(expert, model, prepared)
        if offload == "idle_expert":
            denoiser.offloads[expert] = CPUOffload(nn.ModuleList(blocks), device)
    return denoiser


def rewrap(denoiser: Denoiser, block_wrapper: BlockWrapper) -> None:
    """Give an assembled denoiser's blocks another level of activation checkpointing."""
    for expert in denoiser.prepared:
        blocks = denoiser.family.blocks(denoiser.get_submodule(expert))
        block_wrapper.apply_to_all(blocks, denoiser.compute.device)
