"""Building a denoiser, for training and for serving. The order of the steps is the point.

Its weights come from `runs.start_weights` for training, and from `inference.loading` for serving.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace

import torch
from torch import Tensor, nn

from videodit.core.chunks import LazyChunk, as_chunks, fill, lazily
from videodit.core.device import Compute
from videodit.core.errors import UserError
from videodit.models.blocks.offload import CPUOffload, allocate_on_host
from videodit.models.blocks.wrap import NO_WRAPPER, BlockWrapper
from videodit.models.denoiser import Denoiser
from videodit.models.family import Family
from videodit.models.sparse.kernels import FLEX_OPTIONS
from videodit.models.sparse.vsa import select_kernel, tiler_of
from videodit.models.trainable import FrozenWeights, Trainable
from videodit.parallel.local_shards import chunks_of
from videodit.parallel.mesh import Mesh
from videodit.parallel.strategy import Strategy
from videodit.quant import Prepared, Recipe
from videodit.quant.learned import is_learned
from videodit.quant.linear import starting_values
from videodit.quant.packed import LazyPacked, runs_packed, swap_for_packed
from videodit.quant.recipe import Anatomy
from videodit.quant.storage import Weight, values_of


def meta_model(
    family: Family, recipe: Recipe, expert: str, trainable: Trainable | None = None
) -> tuple[nn.Module, Prepared]:
    """Build an expert on the meta device and swap its layers. Without `trainable` it is frozen."""
    model = family.build(expert)
    parts = (family.trunk(model), family.self_attention, family.idle_part(), family.fused_layers)
    anatomy = Anatomy(family.layer_sets, *parts)
    own = {name for name, _ in model.named_parameters()}
    prepared = recipe.prepare(model, anatomy)
    if added := [n for n, _ in model.named_parameters() if n not in own and not is_learned(n)]:
        raise UserError(
            f"{type(recipe).__name__}.prepare adds the parameter {added[0]}, which nothing would "
            "initialise: return it from its Gemm's initial_parameters, as in docs/extending.md"
        )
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
    has_codes: bool = False,
    weight_scales: Callable[[str], Mapping[str, Tensor]] | None = None,
) -> Denoiser:
    """Build, shard and load each of `experts`, whose tensors `weights` gives.

    `twins` started from the same weights. What is frozen here and in one of them is held once.
    `packs=True` keeps only quantized weights, which cannot train.
    `has_codes` says that they come packed already. `weight_scales` gives a calibration's scales,
    under which an expert's weights round to its codes.
    """
    denoiser, device, offload = Denoiser(family, compute), compute.device, block_wrapper.offload
    frozen_dtype = compute.dtype if strategy.holds_bf16 else torch.float32
    for expert, trainable in experts.items():
        # Layers are swapped first, while they still have their plain names and classes.
        model, prepared = meta_model(family, recipe, expert, trainable)
        if weight_scales:
            prepared.load_state_dict(weight_scales(expert))
        if packs:
            for name, gemm in prepared.gemms.items():
                if runs_packed(gemm, has_codes):
                    swap_for_packed(model.get_submodule(name))
        blocks = family.blocks(model)
        if trained := frozenset(name for name, p in model.named_parameters() if p.requires_grad):
            denoiser.trained[expert] = trained
        if mesh.sample.size > 1:
            family.split(model, mesh)
        frozen = FrozenWeights(family, model, trainable, frozen_dtype, device, offload)
        _wrap(model, blocks, block_wrapper, compute)

        # Loading comes after sharding, so that no rank needs room for the whole model.
        donors = [twin.get_submodule(expert) for twin in twins if expert in twin.prepared]
        with strategy.borrowing(model, frozen.shared_with(donors)) as borrowed:
            if offload != "none":
                for block in blocks:
                    allocate_on_host(block, frozen.slabs)
            strategy.distribute(model, blocks, compute, mesh)
        empty = chunks_of(strategy.local_shards(model, mesh))
        stored = frozen.load(_with_learned(weights(expert), prepared), donors)
        fill(
            (chunk for chunk in empty if chunk.region.name not in borrowed),
            (chunk for chunk in stored if chunk.region.name not in borrowed),
        )

        denoiser.add_expert(expert, model, prepared)
        if offload == "idle_expert":
            denoiser.offloads[expert] = CPUOffload(nn.ModuleList(blocks), device)
    return denoiser


def _with_learned(
    weights: Iterable[LazyChunk | LazyPacked], prepared: Prepared
) -> Iterator[LazyChunk | LazyPacked]:
    """Yield the weights, and then the starting value of each precision's parameter they lack."""
    gemms = {f"{n}.weight": gemm for n, gemm in prepared.gemms.items() if gemm.learned is not None}
    chunks, given = list[LazyChunk](), set[str]()
    readers: dict[str, Callable[[], Weight]] = {}
    for stored in weights:
        if isinstance(stored, LazyPacked):
            readers[stored.name] = stored.read
        elif is_learned(stored.region.name):
            given.add(stored.region.name)
        elif stored.region.name in gemms:
            chunks.append(stored)
        yield stored
    readers |= lazily(chunks)
    for name, gemm in gemms.items():
        prefix = f"{name.removesuffix('.weight')}.quantizer."
        assert gemm.learned is not None
        lacking = [own for own, _ in gemm.learned.named_parameters() if prefix + own not in given]
        if lacking and name in readers:
            values = starting_values(gemm, values_of(readers[name]()))
            yield from as_chunks((prefix + own, values[own]) for own in lacking)


def rewrap(denoiser: Denoiser, block_wrapper: BlockWrapper) -> None:
    """Give an assembled denoiser's blocks another level of activation checkpointing."""
    for expert in denoiser.prepared:
        model = denoiser.get_submodule(expert)
        _wrap(model, denoiser.family.blocks(model), block_wrapper, denoiser.compute)


def _wrap(
    model: nn.Module, blocks: Sequence[nn.Module], wrapper: BlockWrapper, compute: Compute
) -> None:
    if (tiler := tiler_of(model)) and tiler.sparsity:
        tiler.kernel = select_kernel(wrapper.sparse_kernel, compute, tiler.head_dim)
        if tiler.kernel == "flex":
            wrapper = replace(wrapper, compiler_options=FLEX_OPTIONS)
    wrapper.apply_to_all(blocks, compute.device)
