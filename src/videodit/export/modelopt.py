"""ModelOpt's `quantization_config`, which tells an engine how each layer is stored.

An engine matches the names in it against those of its own layers, which are not always diffusers'.
"""

import re
from collections.abc import Collection, Iterable, Mapping
from typing import Any

from torch import nn

from videodit.core.version import __version__
from videodit.models.family import Family
from videodit.models.parts import renamed
from videodit.quant.storage import Storage


def quantization_config(
    family: Family, model: nn.Module, storages: Mapping[str, Storage], form: str
) -> dict[str, Any]:
    """Return the settings of a model whose layers of these names are packed."""
    kinds = (nn.Linear, nn.Conv1d, nn.Conv2d, nn.Conv3d)
    dense = [n for n, m in model.named_modules() if isinstance(m, kinds) and n not in storages]
    details = {name: storage.modelopt_settings()[0] for name, storage in storages.items()}
    algorithms = {each["quant_algo"] for each in details.values()}
    config: dict[str, Any] = {
        "quant_method": "modelopt",
        "producer": {"name": "videodit", "version": __version__},
    }
    if form == "vllm-omni":
        if len(algorithms) == 1 and "W4A16_NVFP4" not in algorithms:
            ignored = (theirs for name in dense for theirs in _in_vllm_omni(family, name))
            return config | next(iter(details.values())) | {"ignore": _ignored(ignored, storages)}
        layers = {  # it all goes on a command line, so it says no more than it must
            theirs: {"quant_algo": own["quant_algo"]}
            for name, own in details.items()
            for theirs in _in_vllm_omni(family, name)
        }
        return config | {"quant_algo": "MIXED_PRECISION", "quantized_layers": layers}
    others = (renamed(name, family.engine_names.get("TensorRT-LLM", ())) for name in dense)
    own, group = next(iter(storages.values())).modelopt_settings()
    return (
        config
        | own
        | {
            "ignore": _ignored([*dense, *others], storages),
            "quant_type": own["quant_algo"],  # or SGLang would add it to the file
            "config_groups": {"group_0": group | {"targets": ["Linear"]}},
        }
    )


def _in_vllm_omni(family: Family, name: str) -> list[str]:
    """Return a layer's name there, and that of the one layer which may stand for q, k and v."""
    own = renamed(name, family.engine_names.get("vLLM-Omni", ()))
    return [own, f"{own}kv"] if own.endswith("attn1.to_q") else [own]


def _ignored(dense: Iterable[str], packed: Collection[str]) -> list[str]:
    """Return the dense layers. A block or an embedder that is all dense is one wildcard."""
    root = re.compile(r"\w+\.(\d+\.)?(?=\w)")
    with_packed = {found[0] for name in packed if (found := root.match(name))}
    roots = ((name, root.match(name)) for name in dense)
    return sorted({f"{r[0]}*" if r and r[0] not in with_packed else name for name, r in roots})
