"""Writing the transformers of a packed export, in ModelOpt's layout or in ComfyUI's.

The weights come from `SavedModel.packed_weights`, and the activation scales from
`inference.activation_scales`. Each layer's Gemm packs its weight, which is written before the next
is read. The file is then read back, as a `SavedModel` would read it, and checked.

SGLang and TensorRT-LLM read the `quantization_config` in a transformer's `config.json`. vLLM-Omni
fails on one there, so its format has that in a file, for its command line.
"""

import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import chain
from pathlib import Path
from typing import Literal, TypeVar

import torch
from torch import Tensor, nn

from videodit.assembly import meta_model
from videodit.config.specs import Config
from videodit.core.errors import UserError
from videodit.export.adapters import key_styles
from videodit.export.dense import cast_for_export
from videodit.export.diffusers import Checksums, write_config, write_model
from videodit.export.engines import ENGINE_FORMATS, VLLM_QUANTIZATION, Served
from videodit.export.modelopt import quantization_config
from videodit.export.side_files import needs_branch, write_for_vllm_omni, write_side_files
from videodit.files.store import Store
from videodit.files.tensor_files import check_finite, save_tensors, stream_tensors
from videodit.inference.loading import InputAmax
from videodit.models.family import Family, Weights
from videodit.models.parts import renamed
from videodit.quant.linear import Gemm
from videodit.quant.packed import (
    OWN_STATE,
    checked_packing,
    read_input_amax,
    read_weights,
    rescales_inputs,
    with_fused_scales,
)
from videodit.quant.prepared import Prepared
from videodit.quant.recipe import Recipe, fused_groups
from videodit.quant.storage import Layout, Storage, Weight, values_of, without_mixing
from videodit.runs.published import published
from videodit.runs.record import IN_FILE, Record
from videodit.runs.saved import SavedModel
from videodit.runs.side_files import branch_file, packed_stem
from videodit.runs.weights import open_packed, packed_file

R = TypeVar("R", bound=Recipe)
PackedFormat = Literal["nvfp4", "modelopt", "vllm-omni", "comfyui", "packed"]


@dataclass(frozen=True)
class Packing:
    """How one format stores a saved model, given what its readers can take."""

    saved: SavedModel
    form: PackedFormat
    dtype: torch.dtype
    """The dtype of the matrices that are not quantized."""

    @property
    def layout(self) -> Layout:
        return "comfyui" if self.form == "comfyui" else "modelopt"

    @cached_property
    def prepared(self) -> dict[str, Prepared]:
        """Each expert's Gemms, with any parameters and state that they have learned."""
        saved, family, found = self.saved, self.saved.config.model, {}
        for expert in family.experts():
            found[expert] = meta_model(family, saved.config.precision, expert)[1]
            if found[expert].has_own_state:
                found[expert].load_own_state(saved.recipe_state(expert), saved.weights(expert))
        return found

    def layers(self, expert: str) -> dict[str, Storage]:
        """Return the storage of each layer that is stored packed."""
        storages = _storages(self.prepared[expert])
        mixes = mixes_formats(self.form, self.saved.config.model)
        return storages if mixes else without_mixing(storages)

    def static_inputs(self, expert: str) -> list[str]:
        """Return the layers that get an `input_scale`. The others have dynamic scales."""
        can_be_dynamic = not self.saved.config.model.single_file.needs_input_scale
        storages = self.layers(expert).items()
        return [
            name for name, each in storages if each.needs_input_scale(self.form, can_be_dynamic)
        ]

    def fused(self, expert: str) -> Sequence[Sequence[str]]:
        """Return the groups of layers that are stored under one global scale."""
        if self.form in ENGINE_FORMATS:
            return _fused_by_engines(self.saved.config.model, expert, self.layers(expert))
        return self.prepared[expert].fused

    def comfyui_formats(self) -> set[str]:
        storages = (storage for e in self.prepared for storage in self.layers(e).values())
        return {storage.comfyui_label(1)["format"] for storage in storages}

    def cast(self, name: str, tensor: Tensor) -> Tensor:
        """Return a tensor that is not packed in the dtype in which it is stored."""
        has_one_dtype = self.form == "comfyui" and self.saved.config.model.single_file.dtype
        if has_one_dtype and "table" not in name:
            return tensor.to(self.dtype)
        return cast_for_export(name, tensor, self.dtype)

    def caveats(self) -> Iterator[str]:
        """Yield a sentence on each way in which a reader will not get what was trained.

        Raise UserError if it would get another model altogether.
        """
        recipe, wanted = self.saved.config.precision, self.saved.config.model.single_file.dtype
        if self.form != "comfyui" and not all(map(self.layers, self.prepared)):
            raise UserError(
                f"a layer of {type(recipe).__name__} does not say how it is stored, so none can be "
                "packed: give each Gemm a pack(weight), or use --format diffusers"
            )
        if recipe.storage and (caveat := recipe.storage.caveat(self.form)):
            yield caveat
        if self.form != "packed" and (caveat := self._caveat_on_inputs()):
            yield caveat
        if not recipe.fuses_scales and any(map(self.fused, self.prepared)):
            yield (
                "q, k and v each had a global scale of their own, and engines need one for all, so "
                "this export rounds those weights again: to avoid that, train with "
                "precision.fused_scales=true, or use `videodit quantize --format modelopt`"
            )
        if any(len(self.layers(e)) < len(_storages(each)) for e, each in self.prepared.items()):
            yield "its readers run one format in a file, so the FP8 layers are stored decoded"
        if self.form == "comfyui" and wanted not in (None, self.dtype):
            yield "the makers' pipelines run only a file in bf16: leave out --dtype for them"

    def _caveat_on_inputs(self) -> str | None:
        """Say what other programs miss of a user's Gemm, since they read only its weights."""
        caveat = None
        for expert, prepared in self.prepared.items():
            own = {
                name: gemm
                for name, gemm in prepared.gemms.items()
                if gemm.has_own_inputs and gemm.storage
            }
            model = self.saved.config.model.build(expert) if own else nn.Module()
            for layer, gemm in own.items():
                name, inputs = type(gemm).__name__, model.get_parameter(f"{layer}.weight").shape[1]
                caveat = (
                    f"only videodit rounds activations as {name} does: other programs run these "
                    "weights with their own rounding"
                )
                if not rescales_inputs(gemm, inputs):
                    continue
                # A wrong `pack` would look the same, so that is ruled out first.
                checked_packing(layer, gemm, self.saved.weights(expert)[f"{layer}.weight"]())
                problem = f"{name} rescales the input of {layer}, which no other program would do"
                if self.form != "nvfp4":
                    raise UserError(f"{problem}: use --format nvfp4, and serve it with videodit")
                return f"{problem}, so only videodit computes what was trained from this file"
        return caveat


def write_packed(
    folder: Path, packing: Packing, record: Record, input_amax: InputAmax, stem: str
) -> None:
    """Write and check each expert's file or folder, with any branch and folds beside it."""
    saved, family, layout = packing.saved, packing.saved.config.model, packing.layout
    stem = packed_stem(stem, bool(record.branches))
    for expert, model_config in record.models.items():
        checksums = Checksums(model := family.build(expert))
        tensors = _pack_weights(packing, expert, record, input_amax.get(expert, {}), checksums)
        file = folder / (name := packed_file(layout, family, expert, stem))
        note = needs_branch(record, family, expert, stem)
        metadata = {IN_FILE: published(record).dumps().decode(), "layout": layout} | note
        if packing.form in ENGINE_FORMATS:
            stated = quantization_config(family, model, packing.layers(expert), packing.form)
            config, name = model_config | {"quantization_config": stated}, f"{expert}/"
            if packing.form == "vllm-omni":
                (folder / VLLM_QUANTIZATION).write_text(json.dumps(stated, separators=(",", ":")))
                config, tensors = model_config, _for_vllm_omni(tensors, family)
            write_model(folder / expert, config, tensors, metadata=note)
        elif packing.form == "comfyui":
            _write_single_file(file, packing, expert, tensors, metadata)
        else:
            write_config(folder / expert, model_config)
            stream_tensors(file, tensors, metadata)
        if layout == "modelopt" and (state := packing.prepared[expert].own_state()):
            save_tensors(folder / f"{expert}.recipe.safetensors", state.items())
        branch, folds = saved.branch(expert), saved.folds(expert)
        write_side_files(folder, family, expert, record, branch, folds, stem, name)

        stored = open_packed(Store.at(folder), layout, family, expert, stem)
        weights = read_weights(stored, layout, saved.config.precision.storage)
        decoded = ((name, values_of(read())) for name, read in weights.items())
        maxima = ((f"{layer}.input_amax", amax) for layer, amax in read_input_amax(stored).items())
        checksums.check(chain(decoded, maxima))
    if packing.form == "vllm-omni" and record.branches:
        write_for_vllm_omni(folder, family, record)


def _for_vllm_omni(tensors: Weights, family: Family) -> Iterator[tuple[str, Tensor]]:
    """Give a feed-forward network the engine's names: under diffusers' it drops the scales."""
    for name, tensor in tensors:
        theirs = renamed(name, family.engine_names.get("vLLM-Omni", ()))
        yield theirs if ".net_" in theirs else name, tensor


def _pack_weights(
    packing: Packing,
    expert: str,
    record: Record,
    input_amax: Mapping[str, Tensor],
    checksums: Checksums,
) -> Iterator[tuple[str, Tensor]]:
    """Yield the tensors to store, and tell `checksums` what each must decode to."""

    def finite(name: str, read: Callable[[], Weight]) -> Weight:
        check_finite([(name, values_of(weight := read()))], record.step)
        return weight

    prepared, stored_packed = packing.prepared[expert], packing.layers(expert)
    rounded = _storages(prepared)
    saved = packing.saved.packed_weights(expert)
    weights = {name: partial(finite, name, read) for name, read in saved.items()}
    for name, read in with_fused_scales(weights, packing.fused(expert), prepared.gemms).items():
        weight, layer = read(), name.removesuffix(".weight")
        if layer in rounded:
            weight = checked_packing(layer, prepared.gemms[layer], weight)
        if isinstance(weight, Tensor) or layer not in stored_packed:
            checksums.expect(name, values := packing.cast(name, values_of(weight)))
            yield name, values
            continue
        checksums.expect(name, weight.dequantize())
        if (amax := input_amax.get(layer)) is not None:
            checksums.expect(f"{layer}.input_amax", amax.reshape(()))
        try:
            tensors = weight.tensors(packing.layout, amax)
        except UserError as error:
            raise UserError(f"{layer} {error}") from None
        yield from ((f"{layer}.{key}", tensor) for key, tensor in tensors.items())


def _write_single_file(
    file: Path, packing: Packing, expert: str, tensors: Weights, metadata: dict[str, str]
) -> None:
    """Write an expert under its makers' names, with all else that their file has."""
    family, prepared = packing.saved.config.model, packing.prepared[expert]
    layers, model = {}, family.build(expert)
    for layer, storage in packing.layers(expert).items():
        label = storage.comfyui_label(model.get_parameter(f"{layer}.weight").shape[1])
        layers[family.original_name(f"{layer}.weight").removesuffix(".weight")] = label
    # ComfyUI reads either list of the quantized layers, and SGLang only the tensors.
    if layers:
        metadata["_quantization_metadata"] = json.dumps({"format_version": "1.0", "layers": layers})
    labels = (
        (f"{layer}.comfy_quant", torch.tensor(list(json.dumps(label).encode()), dtype=torch.uint8))
        for layer, label in layers.items()
    )
    others, their_metadata = family.rest_of_single_file()
    if packing.dtype != torch.float32:
        others = ((n, packing.cast(n, t) if t.dtype == torch.float32 else t) for n, t in others)
    # Other programs report tensors that they do not know, so these go in only where they are used.
    is_used = any(gemm.has_own_inputs for gemm in prepared.gemms.values())
    state = {OWN_STATE + key: t for key, t in prepared.own_state().items()} if is_used else {}
    renamed = ((family.original_name(name), tensor) for name, tensor in tensors)
    stream_tensors(file, chain(renamed, labels, others, state.items()), their_metadata | metadata)


def _fused_by_engines(
    family: Family, expert: str, storages: Mapping[str, Storage]
) -> list[list[str]]:
    """Return the groups that engines fuse under one scale. Raise UserError for a mixed group."""
    linears = (n for n, m in family.build(expert).named_modules() if isinstance(m, nn.Linear))
    groups = fused_groups(linears, family.fused_layers)
    for group in groups:
        if len({type(storages.get(name)) for name in group}) > 1:
            raise UserError(
                f"engines run {', '.join(group)} as one layer, and these have different formats: "
                "quantize all or none of them, or use --format nvfp4"
            )
    return [g for g in groups if g[0] in storages and storages[g[0]].has_global_scale]


def for_engines(recipe: R, family: Family, form: str = "modelopt") -> R:
    """Return the precision with fused scales, if engines fuse any layers that need those.

    Another format takes them too, so that it converts to ModelOpt's without a second rounding,
    unless the precision says otherwise or its layers fit no engine.
    """
    if form not in ENGINE_FORMATS:
        with suppress(UserError):
            return for_engines(recipe, family) if recipe.leaves_fusing_open else recipe
        return recipe
    expert = next(iter(family.experts()))
    storages = _storages(meta_model(family, recipe, expert)[1])
    return recipe.with_fused_scales() if _fused_by_engines(family, expert, storages) else recipe


def mixes_formats(form: str, family: Family) -> bool:
    """Return whether a format's readers take FP8 layers beside NVFP4 ones."""
    return family.single_file.mixes_formats if form == "comfyui" else form != "modelopt"


def as_served(config: Config, form: str, has_branch: bool) -> Served:
    """Return what an engine must support to run an export of this model. It needs no weights."""
    family = config.model
    storages = _storages(meta_model(family, config.precision, next(iter(family.experts())))[1])
    storages = storages if mixes_formats(form, family) else without_mixing(storages)
    packed = storages.values() if form in ENGINE_FORMATS else ()
    numbers = {storage.modelopt_settings()[0]["quant_algo"] for storage in packed}
    experts = family.experts() if has_branch else ()
    return Served(config, form, numbers, {e: branch_file("modelopt", family, e) for e in experts})


def export_format(config: Config) -> str:
    """Return the format of what a run is for: its packed model, its LoRA or its dense weights."""
    return own_format(config) or ("lora" if config.trainable.lora else "diffusers")


def own_format(config: Config) -> str | None:
    """Return the packed format that a run ends with by default, if it has one."""
    storage, family = config.precision.storage, config.model
    if not (
        storage and storage.ends_a_run and packable_layers(config, family.trained_experts()[0])
    ):
        return None
    form = storage.formats[0]
    return form if form != "comfyui" or "comfyui" in key_styles(family) else None


def packable_layers(config: Config, expert: str) -> dict[str, Gemm]:
    """Return the Gemm of each quantized layer, or none if the precision has no layout on disk."""
    _, prepared = meta_model(config.model, config.precision, expert)
    return dict(prepared.gemms) if _storages(prepared) else {}


def _storages(prepared: Prepared) -> dict[str, Storage]:
    """Return the storage of each quantized layer, or none unless all of them have one."""
    found = {name: gemm.storage for name, gemm in prepared.gemms.items() if gemm.storage}
    return found if len(found) == len(prepared.gemms) else {}
