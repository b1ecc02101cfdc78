"""Writing a packed export: one file for each expert, in ModelOpt's layout or in ComfyUI's.

The weights come from `Saved.packed_weights`, and the activation scales from
`inference.calibration`. Each weight is quantized, encoded by `quant.storage` and written before the
next is read. The file is then read back, as `inference.saved` would read it, and checked.
"""

import json
from collections.abc import Iterator, Mapping
from itertools import chain
from pathlib import Path
from typing import cast

import torch
from torch import Tensor

from videodit.assembly import meta_model
from videodit.core.console import warn
from videodit.core.tensor_files import check_finite, stream_tensors
from videodit.export.diffusers import write_config
from videodit.export.verify import Checksums
from videodit.inference.loading import InputAmax
from videodit.inference.packed_files import open_packed, packed_file
from videodit.inference.saved import Saved
from videodit.models.family import Family
from videodit.quant import NVFP4Tensor, quantize_nvfp4, storage
from videodit.quant.fp8_gemm import FP8Gemm
from videodit.quant.int8 import Int8Gemm
from videodit.quant.linear import Gemm
from videodit.quant.nvfp4_qat import NVFP4Gemm
from videodit.quant.rotated_int8 import Int8Tensor, group_for, quantize_int8
from videodit.quant.storage import Layout, values_of
from videodit.runs.record import IN_FILE, Record
from videodit.runs.store import Store

_COMFYUI_FORMATS = {NVFP4Gemm: "nvfp4", FP8Gemm: "float8_e4m3fn", Int8Gemm: "int8_tensorwise"}


def write_packed(
    folder: Path, saved: Saved, record: Record, input_amax: InputAmax, dtype: torch.dtype, stem: str
) -> None:
    """Write and check each expert's file. `dtype` is for the matrices that are not quantized."""
    family, layout = saved.config.model, cast(Layout, record.layout)
    if layout == "modelopt" and getattr(saved.config.precision, "weight_only", False):
        warn("this layout cannot say weight_only: on Blackwell, diffusers quantizes the inputs too")
    for expert, model_config in record.models.items():
        checksums = Checksums(family.build(expert))
        tensors = _pack_weights(saved, expert, record, input_amax.get(expert, {}), dtype, checksums)
        metadata = {IN_FILE: record.dumps().decode(), "layout": layout}
        if layout == "modelopt":
            write_config(folder / expert, model_config)
        else:
            other_tensors, other_metadata = family.rest_of_single_file()
            renamed = ((family.original_name(name), tensor) for name, tensor in tensors)
            tensors = chain(renamed, other_tensors)
            metadata = other_metadata | metadata | _comfyui_metadata(saved, expert)
        stream_tensors(folder / packed_file(layout, family, expert, stem), tensors, metadata)
        checksums.check(_read_back(folder, layout, family, expert, stem))


def _pack_weights(
    saved: Saved,
    expert: str,
    record: Record,
    input_amax: Mapping[str, Tensor],
    dtype: torch.dtype,
    checksums: Checksums,
) -> Iterator[tuple[str, Tensor]]:
    """Yield the tensors to store, and tell `checksums` what training's kernels make of each."""
    gemms, layout = packable_layers(saved, expert), cast(Layout, record.layout)
    for name, read in saved.packed_weights(expert).items():
        weight, layer = read(), name.removesuffix(".weight")
        values, gemm = values_of(weight), gemms.get(layer)
        check_finite([(name, values)], record.step)
        if isinstance(gemm, NVFP4Gemm):
            if isinstance(weight, NVFP4Tensor):  # calibrated, or from another packed export
                checksums.expect(name, values)
            else:
                checksums.expect(name, gemm.weight_as_used(values))
                weight = quantize_nvfp4(values)
            checksums.expect(f"{layer}.input_amax", input_amax[layer].reshape(()))
            yield from storage.nvfp4_tensors(layer, weight, input_amax[layer], layout)
        elif isinstance(gemm, Int8Gemm):
            rotated = weight if isinstance(weight, Int8Tensor) else quantize_int8(values)
            checksums.expect(name, rotated.dequantize())
            yield from storage.int8_tensors(layer, rotated)
        elif isinstance(gemm, FP8Gemm):
            scaled = gemm.pack(values)
            checksums.expect(name, scaled.dequantize())
            yield from storage.fp8_tensors(layer, scaled, layout)
        else:
            values = cast_for_export(name, values, dtype)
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


def _comfyui_metadata(saved: Saved, expert: str) -> dict[str, str]:
    """Return the list of quantized layers that ComfyUI looks for in the file's metadata."""
    layers, model = {}, saved.config.model.build(expert)
    for layer, gemm in packable_layers(saved, expert).items():
        details: dict[str, str | int] = {"format": _COMFYUI_FORMATS[type(gemm)]}
        if isinstance(gemm, NVFP4Gemm) and gemm.weight_only:
            details["full_precision_matrix_mult"] = True
        if isinstance(gemm, Int8Gemm):
            group = group_for(model.get_parameter(f"{layer}.weight").shape[1])
            details |= {"convrot": True, "convrot_groupsize": group} if group > 1 else {}
        original_name = saved.config.model.original_name(f"{layer}.weight")
        layers[original_name.removesuffix(".weight")] = details
    if not layers:
        return {}
    return {"_quantization_metadata": json.dumps({"format_version": "1.0", "layers": layers})}


def packable_layers(saved: Saved, expert: str) -> dict[str, Gemm]:
    """Return the GEMM of each quantized layer, or none if the precision has no layout on disk."""
    _, prepared = meta_model(saved.config.model, saved.config.precision, expert)
    gemms = prepared.gemms.values()
    if all(type(gemm) in _COMFYUI_FORMATS and getattr(gemm, "rotates", True) for gemm in gemms):
        return dict(prepared.gemms)
    return {}


def cast_for_export(name: str, tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """Cast a matrix to `dtype`. Norms, biases and tables are small, and stay in fp32."""
    return tensor.to(dtype if tensor.ndim > 1 and name.endswith(".weight") else torch.float32)
