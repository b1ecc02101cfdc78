"""Loading a saved model as a frozen denoiser.

The weights come from `Saved.weights`, get any `--lora` files added, and go to `assembly.assemble`.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial

from torch import Tensor

from videodit.assembly import assemble, meta_model
from videodit.core.chunks import Chunk, Lazy, LazyChunk, Region, lazily
from videodit.core.device import Compute
from videodit.core.errors import UserError
from videodit.inference.saved import Saved
from videodit.lora.adapter import AdapterFile
from videodit.models.adapters import with_merged_files
from videodit.models.blocks.activation_checkpointing import SavedActivations
from videodit.models.blocks.offload import Offload
from videodit.models.blocks.wrap import BlockWrapper
from videodit.models.denoiser import Denoiser
from videodit.parallel import SingleDevice
from videodit.parallel.mesh import Mesh
from videodit.quant import NVFP4QAT, Recipe
from videodit.quant.packed import LazyPacked, runs_packed
from videodit.quant.storage import Weight, values_of

InputAmax = Mapping[str, Mapping[str, Tensor]]
"""The largest input of each quantized layer, by expert and layer."""


def load_denoiser(
    saved: Saved,
    compute: Compute,
    input_amax: InputAmax,
    *,
    adapters: Sequence[AdapterFile] = (),
    offload: Offload = "none",
    saved_activations: SavedActivations | None = None,
) -> Denoiser:
    """Build the saved model on one device, with `input_amax` as any static activation scales."""
    family = saved.config.model
    denoiser = assemble(
        family,
        served_recipe(saved),
        SingleDevice(),
        compute,
        Mesh(),
        experts=dict.fromkeys(family.experts()),
        weights=partial(_weights, saved, adapters),
        block_wrapper=BlockWrapper(saved_activations, offload=offload),
        # Otherwise packing pays only for weights that are kept.
        packs=saved.has_own_codes or offload != "disk",
    )
    for expert, prepared in denoiser.prepared.items():
        static = {name for name, gemm in prepared.gemms.items() if gemm.static is not None}
        scales = input_amax.get(expert, {}).items()
        prepared.load_state_dict({f"{n}.input_amax": amax for n, amax in scales if n in static})
    return denoiser.eval()


def served_recipe(saved: Saved) -> Recipe:
    """Return the precision that it runs in: a packed export takes its scales from the file."""
    recipe = saved.config.precision
    if saved.is_packed and isinstance(recipe, NVFP4QAT) and not recipe.weight_only:
        return recipe.model_copy(update={"activation_scale": "static"})
    return recipe


def merged_weights(saved: Saved, adapters: Sequence[AdapterFile], expert: str) -> Lazy[Tensor]:
    """Return an expert's parameters as ordinary tensors, with the adapters added."""
    _, merged = _chunks(saved, saved.weights(expert), adapters, expert)
    return lazily(merged)


def _weights(
    saved: Saved, adapters: Sequence[AdapterFile], expert: str
) -> Iterator[LazyChunk | LazyPacked]:
    """Yield an expert's weights unread. A packed one stays packed, unless an adapter changes it."""
    weights = saved.packed_weights(expert)
    _, prepared = meta_model(saved.config.model, saved.config.precision, expert)
    has_codes = [
        n for n, gemm in prepared.gemms.items() if saved.has_own_codes and runs_packed(gemm)
    ]
    for chunk, merged in zip(*_chunks(saved, weights, adapters, expert), strict=True):
        name = chunk.region.name
        if name.removesuffix(".weight") in has_codes and merged is chunk:
            yield LazyPacked(name, weights[name])
        else:
            yield merged


def _chunks(
    saved: Saved, weights: Lazy[Weight], adapters: Sequence[AdapterFile], expert: str
) -> tuple[list[LazyChunk], Iterable[LazyChunk]]:
    """Return an expert's weights as chunks: without the adapters, and with them."""
    family = saved.config.model
    shapes = {name: parameter.shape for name, parameter in family.build(expert).named_parameters()}
    if odd := sorted(weights.keys() ^ shapes.keys()):
        raise UserError(
            f"the weights of {saved.location} and its model differ in {odd[0]}: check both"
        )
    regions = [Region.whole(name, shapes[name]) for name in weights]
    chunks = [LazyChunk(r, partial(_read_rows, weights[r.name], r)) for r in regions]
    return chunks, with_merged_files(chunks, adapters, family, expert)


def _read_rows(read: Callable[[], Weight], region: Region, rows: slice) -> Tensor:
    if (values := values_of(read())).shape != region.shape:
        raise UserError(
            f"{region.name} has shape {list(values.shape)}, which does not fit the model: check "
            "its config"
        )
    return Chunk.whole(region.name, values).values[rows]
