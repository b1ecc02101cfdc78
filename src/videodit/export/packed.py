"""Writing the transformers of a packed export, in ModelOpt's layout or in ComfyUI's.

The weights come from `SavedModel.packed_weights`, and the activation scales from
`inference.calibration`. Each weight is quantized, encoded by `quant.storage` and written before the
next is read. The file is then read back, as `inference.saved` would read it, and checked.

vLLM-Omni, SGLang and TensorRT-LLM read the `quantization_config` in a transformer's `config.json`.
"""

import json
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import chain
from pathlib import Path
from typing import Any, Literal, TypeVar

import torch
from torch import Tensor, nn

from videodit.assembly import meta_model
from videodit.config.specs import Config
from videodit.core.errors import UserError
from videodit.core.version import __version__
from videodit.export.adapters import key_styles
from videodit.export.dense import cast_for_export
from videodit.export.diffusers import Checksums, write_config, write_model
from videodit.files.store import Store
from videodit.files.tensor_files import check_finite, stream_tensors
from videodit.inference.loading import InputAmax
from videodit.models.family import Family, Weights
from videodit.quant import NVFP4QAT, NVFP4Tensor, quantize_nvfp4, storage
from videodit.quant.fp8_gemm import FP8Gemm
from videodit.quant.fused import with_fused_scales
from videodit.quant.int8 import Int8Tensor, group_for, quantize_int8
from videodit.quant.int8_qat import Int8Gemm
from videodit.quant.linear import Gemm
from videodit.quant.nvfp4 import BLOCK
from videodit.quant.nvfp4_qat import NVFP4Gemm
from videodit.quant.recipe import Recipe, fused_groups
from videodit.quant.storage import Layout, values_of
from videodit.runs.published import published
from videodit.runs.record import IN_FILE, Record
from videodit.runs.saved import SavedModel
from videodit.runs.weights import open_packed, packed_file

R = TypeVar("R", bound=Recipe)

_FP4 = {"dynamic": False, "num_bits": 4, "type": "float", "group_size": BLOCK}
_FP8 = {"dynamic": False, "num_bits": 8, "type": "float"}
_SCHEMES: dict[str, dict[str, Any]] = {
    "NVFP4": {"input_activations": _FP4, "weights": _FP4},
    "W4A16_NVFP4": {"weights": _FP4},
    "FP8": {"input_activations": _FP8, "weights": _FP8},
    "FP8_PER_CHANNEL_PER_TOKEN": {
        "input_activations": _FP8 | {"dynamic": True, "strategy": "token"},
        "weights": _FP8 | {"strategy": "channel"},
    },
}


def algorithm_of(gemm: Gemm) -> str:
    """Return ModelOpt's name for a layer's format."""
    if isinstance(gemm, NVFP4Gemm):
        return "W4A16_NVFP4" if gemm.weight_only else "NVFP4"
    assert isinstance(gemm, FP8Gemm)
    return "FP8" if gemm.scaling == "tensor" else "FP8_PER_CHANNEL_PER_TOKEN"


def quantization_config(model: nn.Module, gemms: Mapping[str, Gemm]) -> dict[str, Any]:
    """Return the settings of a model whose layers of these names are packed."""
    layers = defaultdict(list)
    for name, gemm in gemms.items():
        layers[algorithm_of(gemm)].append(name)
    kinds = (nn.Linear, nn.Conv1d, nn.Conv2d, nn.Conv3d)
    dense = [n for n, m in model.named_modules() if isinstance(m, kinds) and n not in gemms]
    config: dict[str, Any] = {
        "quant_method": "modelopt",
        "producer": {"name": "videodit", "version": __version__},
        "ignore": sorted(dense),
    }
    if len(layers) == 1:
        (algorithm,) = layers
        groups = {"group_0": _SCHEMES[algorithm] | {"targets": ["Linear"]}}
        return config | _details(algorithm) | {"config_groups": groups}
    return config | {
        "quant_algo": "MIXED_PRECISION",
        "quantized_layers": {name: _details(algorithm_of(gemm)) for name, gemm in gemms.items()},
        "config_groups": {
            f"group_{number}": _SCHEMES[algorithm] | {"targets": sorted(names)}
            for number, (algorithm, names) in enumerate(layers.items())
        },
    }


def fused_nvfp4(family: Family, expert: str, gemms: Mapping[str, Gemm]) -> list[list[str]]:
    """Return the groups of NVFP4 layers that engines fuse. Raise UserError for a mixed group."""
    linears = (n for n, m in family.build(expert).named_modules() if isinstance(m, nn.Linear))
    groups = fused_groups(linears, family.fused_layers)
    for group in groups:
        if len({type(gemms.get(name)) for name in group}) > 1:
            raise UserError(
                f"engines run {', '.join(group)} as one layer, and these have different formats: "
                "quantize all or none of them, or use --format nvfp4"
            )
    return [group for group in groups if isinstance(gemms.get(group[0]), NVFP4Gemm)]


def for_engines(recipe: R, family: Family) -> R:
    """Return the precision with `fused_scales`, if it has NVFP4 layers that engines fuse."""
    expert = next(iter(family.experts()))
    if fused_nvfp4(family, expert, meta_model(family, recipe, expert)[1].gemms):
        return recipe.model_copy(update={"fused_scales": True})
    return recipe


def _details(algorithm: str) -> dict[str, Any]:
    return {"quant_algo": algorithm} | ({"group_size": BLOCK} if "NVFP4" in algorithm else {})


PackedFormat = Literal["nvfp4", "modelopt", "comfyui"]
_COMFYUI_FORMATS = {NVFP4Gemm: "nvfp4", FP8Gemm: "float8_e4m3fn", Int8Gemm: "int8_tensorwise"}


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

    @property
    def static_inputs(self) -> tuple[type[Gemm], ...]:
        """The kinds of layers that get an `input_scale`. The others have dynamic scales."""
        config, kinds = self.saved.config, list[type[Gemm]]()
        is_dynamic = getattr(config.precision, "activation_scale", None) == "dynamic"
        needs_nvfp4 = {
            "nvfp4": True,
            "modelopt": not getattr(config.precision, "weight_only", False),
            "comfyui": not is_dynamic or config.model.single_file.needs_input_scale,
        }
        if needs_nvfp4[self.form]:
            kinds.append(NVFP4Gemm)
        by_row = getattr(config.precision, "scaling", None) == "row"
        if self.form != "nvfp4" and not by_row and not self._is_mixed_in_vain:
            kinds.append(FP8Gemm)
        return tuple(kinds)

    @cached_property
    def packable(self) -> dict[str, dict[str, Gemm]]:
        """Each expert's `packable_layers`, which take building its model to find."""
        experts = self.saved.config.model.experts()
        return {expert: packable_layers(self.saved.config, expert) for expert in experts}

    def layers(self, expert: str) -> dict[str, Gemm]:
        """Return the GEMM of each layer that is stored packed."""
        gemms = self.packable[expert]
        if self._is_mixed_in_vain:
            return {name: gemm for name, gemm in gemms.items() if isinstance(gemm, NVFP4Gemm)}
        return gemms

    def fused(self, expert: str) -> Sequence[Sequence[str]]:
        """Return the groups of layers that are stored under one global scale."""
        config = self.saved.config
        if self.form == "modelopt":
            return fused_nvfp4(config.model, expert, self.layers(expert))
        return meta_model(config.model, config.precision, expert)[1].fused

    def comfyui_formats(self) -> set[str]:
        experts = self.saved.config.model.experts()
        return {_COMFYUI_FORMATS[type(g)] for e in experts for g in self.layers(e).values()}

    def cast(self, name: str, tensor: Tensor) -> Tensor:
        """Return a tensor that is not packed in the dtype in which it is stored."""
        has_one_dtype = self.form == "comfyui" and self.saved.config.model.single_file.dtype
        if has_one_dtype and "table" not in name:
            return tensor.to(self.dtype)
        return cast_for_export(name, tensor, self.dtype)

    def caveats(self) -> Iterator[str]:
        """Yield a sentence on each way in which a reader will not get what was trained."""
        config, recipe = self.saved.config, self.saved.config.precision
        experts, wanted = config.model.experts(), config.model.single_file.dtype
        if self.form == "nvfp4" and getattr(recipe, "weight_only", False):
            yield (
                "this layout cannot say weight_only: on Blackwell, diffusers quantizes the inputs "
                "too"
            )
        if not getattr(recipe, "fused_scales", False) and any(map(self.fused, experts)):
            yield (
                "q, k and v each had a global scale of their own, and engines need one for all, so "
                "this export rounds those weights again: to avoid that, train with "
                "precision.fused_scales=true, or use `videodit quantize --format modelopt`"
            )
        if any(len(self.layers(e)) < len(self.packable[e]) for e in experts):
            yield "the makers' code runs one format in a file, so the FP8 layers are stored decoded"
        if self.form == "comfyui" and wanted not in (None, self.dtype):
            yield "the makers' pipelines run only a file in bf16: leave out --dtype for them"

    @property
    def _is_mixed_in_vain(self) -> bool:
        """Whether the precision is NVFP4, and a reader would refuse any FP8 layers beside that."""
        config = self.saved.config
        is_nvfp4 = isinstance(config.precision, NVFP4QAT)
        return self.form == "comfyui" and is_nvfp4 and not config.model.single_file.mixes_formats


def write_packed(
    folder: Path, packing: Packing, record: Record, input_amax: InputAmax, stem: str
) -> None:
    """Write and check each expert's file or folder."""
    family, layout = packing.saved.config.model, packing.layout
    for expert, model_config in record.models.items():
        checksums = Checksums(model := family.build(expert))
        tensors = _pack_weights(packing, expert, record, input_amax.get(expert, {}), checksums)
        file = folder / packed_file(layout, family, expert, stem)
        metadata = {IN_FILE: published(record).dumps().decode(), "layout": layout}
        if packing.form == "modelopt":
            stated = quantization_config(model, packing.layers(expert))
            write_model(folder / expert, model_config | {"quantization_config": stated}, tensors)
        elif packing.form == "nvfp4":
            write_config(folder / expert, model_config)
            stream_tensors(file, tensors, metadata)
        else:
            _write_single_file(file, packing, expert, tensors, metadata)
        checksums.check(_read_back(folder, layout, family, expert, stem))


def _write_single_file(
    file: Path, packing: Packing, expert: str, tensors: Weights, metadata: dict[str, str]
) -> None:
    """Write an expert under its makers' names, with all else that their file has."""
    family, layers = packing.saved.config.model, _comfyui_layers(packing, expert)
    others, their_metadata = family.rest_of_single_file()
    if packing.dtype != torch.float32:
        others = ((n, packing.cast(n, t) if t.dtype == torch.float32 else t) for n, t in others)
    # ComfyUI reads either list of the quantized layers, and SGLang only the tensors.
    labels = (
        (
            f"{layer}.comfy_quant",
            torch.tensor(list(json.dumps(details).encode()), dtype=torch.uint8),
        )
        for layer, details in layers.items()
    )
    if layers:
        metadata["_quantization_metadata"] = json.dumps({"format_version": "1.0", "layers": layers})
    renamed = ((family.original_name(name), tensor) for name, tensor in tensors)
    stream_tensors(file, chain(renamed, labels, others), their_metadata | metadata)


def _pack_weights(
    packing: Packing,
    expert: str,
    record: Record,
    input_amax: Mapping[str, Tensor],
    checksums: Checksums,
) -> Iterator[tuple[str, Tensor]]:
    """Yield the tensors to store, and tell `checksums` what training's kernels make of each."""
    gemms, layout = packing.packable[expert], packing.layout
    packed = packing.layers(expert)
    weights = with_fused_scales(packing.saved.packed_weights(expert), packing.fused(expert))
    for name, read in weights.items():
        weight, layer = read(), name.removesuffix(".weight")
        values, gemm, amax = values_of(weight), gemms.get(layer), input_amax.get(layer)
        check_finite([(name, values)], record.step)
        if amax is not None:
            checksums.expect(f"{layer}.input_amax", amax.reshape(()))
        if isinstance(gemm, NVFP4Gemm):
            if isinstance(weight, NVFP4Tensor):  # calibrated, fused, or from another packed export
                checksums.expect(name, values)
            else:
                checksums.expect(name, gemm.weight_as_used(values))
                weight = quantize_nvfp4(values)
            yield from storage.nvfp4_tensors(layer, weight, amax, layout)
        elif isinstance(gemm, Int8Gemm):
            rotated = weight if isinstance(weight, Int8Tensor) else quantize_int8(values)
            checksums.expect(name, rotated.dequantize())
            yield from storage.int8_tensors(layer, rotated)
        elif isinstance(gemm, FP8Gemm) and layer in packed:
            scaled = gemm.pack(values)
            checksums.expect(name, scaled.dequantize())
            yield from storage.fp8_tensors(layer, scaled, amax, layout)
        else:
            if isinstance(gemm, FP8Gemm):
                values = gemm.pack(values).dequantize()
            values = packing.cast(name, values)
            checksums.expect(name, values)
            yield name, values


def _read_back(
    folder: Path, layout: Layout, family: Family, expert: str, stem: str
) -> Iterator[tuple[str, Tensor]]:
    """Yield the written file's weights and input amaxes, decoded."""
    stored = open_packed(Store.at(folder), layout, family, expert, stem)
    for name, read in storage.read_weights(stored, layout).items():
        yield name, values_of(read())
    for layer, amax in storage.read_input_amax(stored).items():
        yield f"{layer}.input_amax", amax


def _comfyui_layers(packing: Packing, expert: str) -> dict[str, dict[str, Any]]:
    """Return what ComfyUI is told of each packed layer, by the makers' name for it."""
    family = packing.saved.config.model
    layers, model = {}, family.build(expert)
    for layer, gemm in packing.layers(expert).items():
        details: dict[str, str | int] = {"format": _COMFYUI_FORMATS[type(gemm)]}
        if isinstance(gemm, NVFP4Gemm) and gemm.weight_only:
            details["full_precision_matrix_mult"] = True
        if isinstance(gemm, Int8Gemm):
            group = group_for(model.get_parameter(f"{layer}.weight").shape[1])
            details |= {"convrot": True, "convrot_groupsize": group} if group > 1 else {}
        layers[family.original_name(f"{layer}.weight").removesuffix(".weight")] = details
    return layers


def export_format(config: Config) -> str:
    """Return the format of what a run is for: its packed model, its LoRA or its dense weights."""
    return own_format(config) or ("lora" if config.trainable.lora else "diffusers")


def own_format(config: Config) -> PackedFormat | None:
    """Return the format that holds a run's NVFP4 or INT8 layers packed, if it has such layers."""
    kinds = set(map(type, packable_layers(config, config.model.trained_experts()[0]).values()))
    if NVFP4Gemm in kinds:
        return "nvfp4"
    return "comfyui" if Int8Gemm in kinds and "comfyui" in key_styles(config.model) else None


def packable_layers(config: Config, expert: str) -> dict[str, Gemm]:
    """Return the GEMM of each quantized layer, or none if the precision has no layout on disk."""
    _, prepared = meta_model(config.model, config.precision, expert)
    gemms = prepared.gemms.values()
    if all(type(gemm) in _COMFYUI_FORMATS and getattr(gemm, "rotates", True) for gemm in gemms):
        return dict(prepared.gemms)
    return {}
