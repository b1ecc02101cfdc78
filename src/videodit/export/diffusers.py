"""Writing a diffusers pipeline's files: a transformer's folder, the scheduler and the index."""

import json
import math
from collections.abc import Iterable, Iterator, Mapping
from importlib.metadata import version
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from videodit.core.errors import RunError, UserError
from videodit.core.flow import shift_for
from videodit.files.tensor_files import checksum, save_tensors
from videodit.models.family import Family, Weights
from videodit.models.parts import without_origin
from videodit.models.repository import INDEX
from videodit.runs.checkpoints import FILE_BYTES
from videodit.sampling import Sampler

_STEM = "diffusion_pytorch_model"


def config_of(model: Any) -> dict[str, Any]:
    """Return a model's `config.json`. FSDP renames its class, so call this before sharding."""
    return without_origin(json.loads(model.to_json_string()))


def write_config(folder: Path, config: dict[str, Any]) -> None:
    folder.mkdir(parents=True)
    (folder / "config.json").write_text(json.dumps(config, indent=2) + "\n", encoding="utf-8")


def write_model(
    folder: Path,
    config: dict[str, Any],
    weights: Weights,
    shard_bytes: int = FILE_BYTES,
    metadata: Mapping[str, str] = {},
) -> None:
    """Write a transformer's folder, holding one shard of its weights at a time."""
    write_config(folder, config)
    shards, total = [], 0
    for number, shard in enumerate(_split(weights, shard_bytes)):
        save_tensors(folder / f"{number}.safetensors", shard.items(), **metadata)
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


def write_index(
    folder: Path, family: Family, task: str, sampler: Sampler, changes: Mapping[str, str] = {}
) -> list[str]:
    """Write `model_index.json` and the scheduler, and return the parts that have no folder."""
    scheduler = _scheduler(sampler, family.has_dynamic_shift)
    _write(folder / "scheduler" / "scheduler_config.json", scheduler)
    index = family.pipeline_index(task) | {"scheduler": ("diffusers", scheduler["_class_name"])}
    index |= changes
    absent = [n for n, v in index.items() if isinstance(v, tuple) and not (folder / n).is_dir()]
    _write(folder / INDEX, index | dict.fromkeys(absent, (None, None)))
    return absent


def _scheduler(sampler: Sampler, may_be_dynamic: bool) -> dict[str, Any]:
    """Return the config of the diffusers scheduler that samples as `sampler` does."""
    settings: dict[str, Any] = {"_class_name": "FlowMatchEulerDiscreteScheduler"}
    shift_key = "shift"
    if sampler.solver == "unipc":
        flow = {"prediction_type": "flow_prediction", "use_flow_sigmas": True}
        settings, shift_key = {"_class_name": "UniPCMultistepScheduler"} | flow, "flow_shift"
    if sampler.solver == "renoise":
        settings["stochastic_sampling"] = True
    settings["shift_terminal"] = sampler.last_sigma
    # vLLM-Omni takes an LTX-2 with a fixed shift for a distilled one, so that is a flat line.
    if sampler.shift != "tokens" and not (may_be_dynamic and sampler.last_sigma):
        return settings | {shift_key: sampler.shift}
    for end, tokens in [("base", 1024), ("max", 4096)]:
        shift = round(math.log(shift_for(sampler.shift, tokens)), 9)
        settings |= {f"{end}_image_seq_len": tokens, f"{end}_shift": shift}
    return settings | {"use_dynamic_shifting": True}


def _write(path: Path, settings: dict[str, Any]) -> None:
    path.parent.mkdir(exist_ok=True)
    stamped = {"_diffusers_version": version("diffusers")} | settings
    path.write_text(json.dumps(stamped, indent=2) + "\n", encoding="utf-8")


class Checksums:
    """The checksums of the tensors being written, so that no second copy of them is kept.

    With a `model`, which may be on the meta device, they must be exactly its parameters.
    """

    def __init__(self, model: nn.Module | None = None) -> None:
        named = model.named_parameters() if model else ()
        self._shapes = {name: tuple(parameter.shape) for name, parameter in named}
        self._expected: dict[str, tuple[tuple[int, ...], int]] = {}

    def expect(self, name: str, values: Tensor) -> None:
        self._expected[name] = checksum(values)

    def check(self, decoded: Iterable[tuple[str, Tensor]]) -> None:
        """Raise unless the tensors that were read back are the expected ones."""
        shapes = {n: shape for n, (shape, _) in self._expected.items() if not n.endswith("_amax")}
        if self._shapes and (odd := sorted(shapes.items() ^ self._shapes.items())):
            raise UserError(
                f"the weights and the model's config differ in {odd[0][0]}: check that they are "
                "complete, and that both come from one model"
            )
        found = {name: checksum(values) for name, values in decoded}
        names = sorted(found.keys() | self._expected.keys())
        if wrong := [name for name in names if found.get(name) != self._expected.get(name)]:
            raise RunError(
                f"{len(wrong)} of the export's tensors, such as {wrong[0]}, do not read back as "
                "the model's, so it was not kept: check the disk, or else report a bug"
            )
