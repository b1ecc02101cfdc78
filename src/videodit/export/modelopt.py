"""What ModelOpt's exporter says of a quantized transformer, and what engines ask of its layers.

vLLM-Omni, SGLang and TensorRT-LLM read the `quantization_config` in a transformer's `config.json`.
"""

from collections import defaultdict
from collections.abc import Mapping
from typing import Any, TypeVar

from torch import nn

from videodit.assembly import meta_model
from videodit.core.errors import UserError
from videodit.core.version import __version__
from videodit.models.family import Family
from videodit.quant.fp8_gemm import FP8Gemm
from videodit.quant.layers import fused_groups
from videodit.quant.linear import Gemm
from videodit.quant.nvfp4 import BLOCK
from videodit.quant.nvfp4_qat import NVFP4Gemm
from videodit.quant.recipe import Recipe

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
