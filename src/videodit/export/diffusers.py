"""A transformer's folder as diffusers' `from_pretrained` reads it."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from torch import Tensor

from videodit.core.tensor_files import save_tensors
from videodit.models.family import Weights

SHARD_BYTES = 5 * 10**9
_STEM = "diffusion_pytorch_model"


def config_of(model: Any) -> dict[str, Any]:
    """What `config.json` holds. FSDP renames a model's class, so ask before it is sharded."""
    return json.loads(model.to_json_string())


def write_config(folder: Path, config: dict[str, Any]) -> None:
    folder.mkdir(parents=True)
    (folder / "config.json").write_text(json.dumps(config, indent=2) + "\n", encoding="utf-8")


def write_model(
    folder: Path, config: dict[str, Any], weights: Weights, shard_bytes: int = SHARD_BYTES
) -> None:
    write_config(folder, config)
    shards, total = [], 0
    for number, shard in enumerate(_split(weights, shard_bytes)):
        save_tensors(folder / f"{number}.safetensors", shard.items())
        shards.append(list(shard))
        total += sum(tensor.nbytes for tensor in shard.values())
        shard.clear()  # before the next one fills

    # The files' names hold their count, which is known only now.
    weight_map: dict[str, str] = {}
    for number, keys in enumerate(shards):
        part = f"-{number + 1:05d}-of-{len(shards):05d}" if len(shards) > 1 else ""
        file = (folder / f"{number}.safetensors").rename(folder / f"{_STEM}{part}.safetensors")
        weight_map |= dict.fromkeys(keys, file.name)
    if len(shards) > 1:
        index = {"metadata": {"total_size": total}, "weight_map": weight_map}
        (folder / f"{_STEM}.safetensors.index.json").write_text(json.dumps(index, indent=2))


def _split(weights: Weights, limit: int) -> Iterator[dict[str, Tensor]]:
    shard: dict[str, Tensor] = {}
    size = 0
    for name, tensor in weights:
        if shard and size + tensor.nbytes > limit:
            yield shard
            shard, size = {}, 0
        shard[name] = tensor
        size += tensor.nbytes
    yield shard
