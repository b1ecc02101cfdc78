"""Loading a saved model as a frozen denoiser.

The weights come from `SavedModel.weights`, get any `--lora` files added, and go to
`assembly.assemble`.
"""

from collections.abc import Iterator, Mapping, Sequence

from torch import Tensor

from videodit.assembly import assemble, meta_model
from videodit.core.chunks import LazyChunk, lazily
from videodit.core.device import Compute
from videodit.lora.adapter import AdapterFile
from videodit.lora.files import as_changes
from videodit.models.adapters import Given, split_at, with_changes
from videodit.models.blocks.activation_checkpointing import SavedActivations
from videodit.models.blocks.offload import Offload
from videodit.models.blocks.wrap import BlockWrapper
from videodit.models.denoiser import Denoiser
from videodit.parallel import SingleDevice
from videodit.parallel.mesh import Mesh
from videodit.quant import Recipe
from videodit.quant.low_rank import Factors
from videodit.quant.packed import LazyPacked, runs_packed, with_fused_scales
from videodit.runs.saved import SavedModel

InputAmax = Mapping[str, Mapping[str, Tensor]]
"""The largest input of each quantized layer, by expert and layer."""


def load_denoiser(
    saved: SavedModel,
    compute: Compute,
    input_amax: InputAmax,
    *,
    adapters: Sequence[AdapterFile] = (),
    offload: Offload = "none",
    saved_activations: SavedActivations | None = None,
    strength: float = 1.0,
    compiles: bool = False,
) -> Denoiser:
    """Build the saved model on one device, with `input_amax` as any static activation scales.

    `strength` multiplies the adapters, and the LoRA that the model trained, but not a
    calibration's branch.
    """
    family = saved.config.model
    parts = {expert: _additions(saved, adapters, strength, expert) for expert in family.experts()}
    packs = saved.has_own_codes or offload != "disk"  # or else it pays only for weights that stay
    kernel = saved.config.trainer.sparse_attention
    denoiser = assemble(
        family,
        served_recipe(saved),
        SingleDevice(),
        compute,
        Mesh(),
        experts=dict.fromkeys(family.experts()),
        weights=lambda expert: _weights(saved, parts[expert][1], packs, expert),
        block_wrapper=BlockWrapper(saved_activations, compiles, offload, sparse_kernel=kernel),
        packs=packs,
        has_codes=saved.has_own_codes,
    )
    for expert, prepared in denoiser.prepared.items():
        if prepared.has_own_state:
            prepared.load_own_state(saved.recipe_state(expert), {})
        for name, amax in input_amax.get(expert, {}).items():
            if (gemm := prepared.gemms.get(name)) and gemm.static is not None:
                gemm.static.load_state_dict({"input_amax": amax})
        for name, change in as_changes(parts[expert][0]).items():
            down, up = (t.to(compute.device, compute.dtype) for t in next(change.factors()))
            layer = denoiser.get_submodule(f"{expert}.{name.removesuffix('.weight')}")
            layer.branch = Factors.fixed(down, up)
    return denoiser.eval()


def _additions(
    saved: SavedModel, adapters: Sequence[AdapterFile], strength: float, expert: str
) -> tuple[dict[str, Tensor], list[Given]]:
    """Return the factors that run beside an expert's layers, and what is added to its weights.

    Rounding a packed weight again would erase a small update, so there it runs as a branch.
    """
    sources = [Given(saved.location, as_changes(saved.branch(expert)))]
    if strength != 1:  # the model holds its own LoRA once
        sources.append(Given(saved.location, as_changes(saved.factors(expert)), strength - 1))
    files = saved.changes_of(adapters, expert)
    sources += [file._replace(scale=file.scale * strength) for file in files]
    _, prepared = meta_model(saved.config.model, saved.config.precision, expert)
    return split_at(sources, prepared.gemms if saved.has_own_codes else ())


def served_recipe(saved: SavedModel) -> Recipe:
    """Return the precision that it runs in: a packed export takes any input scales that it has."""
    recipe = saved.config.precision
    return recipe.with_static_scales() if saved.has_input_scales else recipe


def _weights(
    saved: SavedModel, additions: Sequence[Given], packs: bool, expert: str
) -> Iterator[LazyChunk | LazyPacked]:
    """Yield an expert's weights unread, with the additions made."""
    weights = saved.packed_weights(expert)
    stored = saved.chunks(weights, expert)
    for _, changes, scale in additions:
        stored = list(with_changes(stored, changes, scale))
    _, prepared = meta_model(saved.config.model, saved.config.precision, expert)
    has_codes = saved.has_own_codes
    held = {name for name, gemm in prepared.gemms.items() if packs and runs_packed(gemm, has_codes)}
    chunks = {chunk.region.name: chunk for chunk in stored}
    packed = {f"{name}.weight": weights[f"{name}.weight"] for name in held if has_codes}
    # A layer that packs its own weight cannot see the others'.
    if groups := [group for group in prepared.fused if group[0] in held]:
        fused = with_fused_scales({**lazily(chunks.values()), **packed}, groups, prepared.gemms)
        packed |= {f"{n}.weight": fused[f"{n}.weight"] for group in groups for n in group}
    for name, chunk in chunks.items():
        yield LazyPacked(name, packed[name]) if name in packed else chunk
