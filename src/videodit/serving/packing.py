"""One expert as one file, in ModelOpt's layout or in ComfyUI's, checked by reading it back."""

import json
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import chain
from pathlib import Path

import torch
from torch import Tensor

from videodit.assembly import outline
from videodit.core.pieces import lazily
from videodit.core.tensor_files import check_finite, stream_tensors
from videodit.export import layouts
from videodit.export.layouts import Layout, values_of
from videodit.export.ledger import Ledger
from videodit.quant import NVFP4Tensor, quantize_nvfp4
from videodit.quant.fp8_gemm import FP8Gemm
from videodit.quant.linear import Gemm
from videodit.quant.nvfp4_qat import NVFP4Gemm
from videodit.runs.piece_files import open_pieces
from videodit.runs.record import IN_FILE, Record
from videodit.runs.store import Store
from videodit.serving.saved import Saved, open_comfyui

_COMFYUI_FORMATS = {NVFP4Gemm: "nvfp4", FP8Gemm: "float8_e4m3fn"}


def packable(saved: Saved, expert: str) -> dict[str, Gemm]:
    """By layer. None of them, under a precision that has no layout on disk."""
    gemms = outline(saved.config.model, saved.config.precision, expert)[1].gemms
    return dict(gemms) if all(type(gemm) in _COMFYUI_FORMATS for gemm in gemms.values()) else {}


def narrowed(name: str, tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """Norms, biases and tables are small, and stay in fp32."""
    return tensor.to(dtype if tensor.ndim > 1 and name.endswith(".weight") else torch.float32)


@dataclass(frozen=True)
class Packer:
    saved: Saved
    record: Record
    layout: Layout
    dtype: torch.dtype

    def write(self, file: Path, expert: str, input_amax: Mapping[str, Tensor]) -> None:
        family, gemms = self.saved.config.model, packable(self.saved, expert)
        ledger = Ledger(family.build(expert))
        tensors = self._tensors(expert, gemms, input_amax, ledger)
        metadata = {IN_FILE: self.record.dumps().decode(), "layout": self.layout}
        if self.layout == "comfyui":
            others, theirs = family.rest_of_single_file()
            tensors = chain(((family.original_name(name), t) for name, t in tensors), others)
            metadata = theirs | metadata | self._for_comfyui(gemms)
        file.parent.mkdir(parents=True, exist_ok=True)
        stream_tensors(file, tensors, metadata)
        ledger.check(self._read_back(file, expert))

    def _tensors(
        self, expert: str, gemms: dict[str, Gemm], input_amax: Mapping[str, Tensor], ledger: Ledger
    ) -> Iterator[tuple[str, Tensor]]:
        """The ledger gets what training's own kernels make of each weight."""
        for name, read in self.saved.weights(expert).items():
            weight, layer = read(), name.removesuffix(".weight")
            values, gemm = values_of(weight), gemms.get(layer)
            check_finite([(name, values)], self.record.step)
            if isinstance(gemm, NVFP4Gemm):
                is_packed = isinstance(weight, NVFP4Tensor)
                ledger.expect(name, values if is_packed else gemm.weight_as_used(values))
                ledger.expect(f"{layer}.input_amax", input_amax[layer].reshape(()))
                packed = weight if isinstance(weight, NVFP4Tensor) else quantize_nvfp4(weight)
                yield from layouts.nvfp4_tensors(layer, packed, input_amax[layer], self.layout)
            elif isinstance(gemm, FP8Gemm):
                ledger.expect(name, (scaled := gemm.pack(values)).dequantize())
                yield from layouts.fp8_tensors(layer, scaled, self.layout)
            else:
                yield from ledger.expecting([(name, narrowed(name, values, self.dtype))])

    def _read_back(self, file: Path, expert: str) -> Iterator[tuple[str, Tensor]]:
        folder = Store.at(file.parent)
        if self.layout == "comfyui":
            stored = open_comfyui(folder, file.name, self.saved.config, expert)
        else:
            stored = lazily(open_pieces(folder, file.name))
        for name, read in layouts.read_weights(stored, self.layout).items():
            yield name, values_of(read())
        for layer, amax in layouts.read_input_amax(stored).items():
            yield f"{layer}.input_amax", amax

    def _for_comfyui(self, gemms: dict[str, Gemm]) -> dict[str, str]:
        rename = self.saved.config.model.original_name
        layers: dict[str, dict[str, str | bool]] = {}
        for layer, gemm in gemms.items():
            own = layers[rename(f"{layer}.weight").removesuffix(".weight")] = {}
            own["format"] = _COMFYUI_FORMATS[type(gemm)]
            if isinstance(gemm, NVFP4Gemm) and gemm.weight_only:
                own["full_precision_matrix_mult"] = True
        listed = json.dumps({"format_version": "1.0", "layers": layers})
        return {"_quantization_metadata": listed} if layers else {}
