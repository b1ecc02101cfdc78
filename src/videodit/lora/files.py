"""Reading any trainer's adapter file as changes to a model's tensors, and writing ours."""

import json
import math
import re
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from torch import Tensor

from videodit.core.errors import UserError
from videodit.files.tensor_files import is_whole, load_tensors, save_tensors
from videodit.lora.keys import Key, adapter_files_among, parse_keys, stated_scaling
from videodit.lora.layer import DOWN, UP

Shapes = Mapping[str, Sequence[int]]

SETTINGS = "videodit_lora"
"""The key in a LoRA file's metadata under which its settings stand, as JSON."""
BRANCH, NEEDED_BRANCH = "videodit_branch", "videodit_needs_branch"
"""The keys in the metadata of a calibration's low-rank branch, and of the weights that need it."""
DIFFERENCE = ".difference"
"""What follows the name of a tensor that trained whole beside a LoRA, in that of its change."""
_FLAT_PREFIX = re.compile(r"^(lora_unet|lora_transformer|lycoris)_")
"""What comes before a name that has underscores for dots."""


@dataclass(frozen=True)
class Change:
    """What a file adds to one tensor: `up @ down`, with alpha folded in, plus `difference`."""

    down: Tensor | None = None
    up: Tensor | None = None
    difference: Tensor | None = None

    def rows(self, rows: range) -> Tensor:
        """Return some rows of the change, as a matrix of the tensor's first axis by the others."""
        parts, own = [], slice(rows.start, rows.stop)
        if self.down is not None and self.up is not None:
            with torch.autocast("cpu", enabled=False):  # a block on disk is read inside a pass
                parts.append(self.up[own] @ self.down)
        if self.difference is not None:
            parts.append(self.difference.unsqueeze(-1).flatten(1)[own])
        return sum(parts[1:], parts[0])

    def factors(self) -> Iterator[tuple[Tensor, Tensor]]:
        """Yield pairs of A and B whose products add up to the change of a matrix."""
        if self.down is not None and self.up is not None:
            yield self.down, self.up
        if self.difference is not None:
            yield self.difference.flatten(1), torch.eye(len(self.difference))


@dataclass
class Changes:
    """What one adapter file adds to a model's tensors."""

    file: Path
    settings: dict[str, Any] = field(default_factory=dict)
    """What the file says under `SETTINGS`, if videodit wrote it."""
    by_tensor: dict[str, Change] = field(default_factory=dict)
    unattached: dict[str, Change] = field(default_factory=dict)
    """What it adds to tensors that the model does not have, by their names in the file."""


def adapter_file(path: Path) -> Path:
    """Return the file at `path`, or the one adapter in that folder."""
    inside = adapter_files_among(each.name for each in path.glob("*"))
    if len(inside) > 1:
        raise UserError(f"{path} has an adapter for each expert: name its files, one by one")
    if path.is_dir() and not inside:
        if other := max(path.glob("*.safetensors"), default=None):
            raise UserError(f"{path} is a folder: name the LoRA's file, such as {other}")
        raise UserError(
            f"{path} holds no adapter file: for a run or a checkpoint, `videodit export {path} OUT "
            "--format lora` writes one"
        )
    if not is_whole(file := path.joinpath(*inside)):
        raise UserError(f"{file} is missing, or is not a whole safetensors file: check the path")
    return file


def experts_in(path: Path) -> set[int]:
    """Return the numbers of the experts that an adapter's keys name, which is usually none."""
    with safe_open(file := adapter_file(path), "pt") as opened:
        keys = parse_keys(file, opened.keys()).values()
    return {key.expert for key in keys if key.expert is not None}


def read_adapter(
    path: Path, rename: Callable[[str], str], shapes: Shapes, expert: int | None = None
) -> Changes:
    """Read an adapter file for a model whose tensors have `shapes`.

    `rename` turns a name in the file into the model's. `expert` chooses among the keys of a file
    that has two.
    """
    found = Changes(file := adapter_file(path), read_settings(file))
    with safe_open(file, "pt") as opened:
        keys, metadata = parse_keys(file, opened.keys()), opened.metadata() or {}
    keys = {name: key for name, key in keys.items() if expert in (None, key.expert)}
    scaling = stated_scaling(file, metadata, keys, next((k.expert for k in keys.values()), None))
    flat = {name.replace(".", "_"): name for name in shapes}
    for layer, tensors in _by_layer(file, keys).items():
        for leaf, change in _changes(file, layer, tensors, scaling).items():
            names = [rename(f"{layer}.{leaf}"), rename(layer)]  # a table has no leaf
            names.append(flat.get(_FLAT_PREFIX.sub("", f"{layer}_{leaf}"), ""))
            if name := next((name for name in names if name in shapes), None):
                check_shape(file, name, change, tuple(shapes[name]))
                found.by_tensor[name] = change
            else:
                found.unattached[f"{layer}.{leaf}"] = change
    if not found.by_tensor:
        example = next((f" It has layers such as {name}." for name in found.unattached), "")
        raise UserError(f"{file} attaches to nothing: use an adapter for this model.{example}")
    return found


def write_adapter(
    file: Path,
    factors: Mapping[str, Tensor],
    original: Callable[[str], str] | None = None,
    metadata: Mapping[str, str] | None = None,
) -> None:
    """Write factors in diffusers' keys or, given the way to `original` names, in ComfyUI's.

    A difference gets ComfyUI's `diff` or `diff_b` in both, unless `fits_peft`. diffusers refuses a
    file that has one.
    """
    tensors: dict[str, Tensor] = {}
    of_bias = "lora_B.bias" if original is None and fits_peft(factors) else "diff_b"
    for name, change in as_changes(factors).items():
        key = f"transformer.{name}"
        if original is not None:
            key = f"diffusion_model.{original(name).removeprefix('model.diffusion_model.')}"
        layer = key.removesuffix(".weight").removesuffix(".bias")
        if change.down is not None and change.up is not None:
            tensors |= {f"{layer}.lora_A.weight": change.down, f"{layer}.lora_B.weight": change.up}
        if change.difference is not None:
            tensors[f"{layer}.{of_bias if key.endswith('.bias') else 'diff'}"] = change.difference
    save_tensors(file, tensors.items(), **metadata or {})


def fits_peft(factors: Collection[str]) -> bool:
    """Return whether peft can hold them: with no difference, or one for each layer's bias."""
    whole = {name.removesuffix(DIFFERENCE) for name in factors if name.endswith(DIFFERENCE)}
    return whole in (set(), {n.removesuffix(DOWN) + ".bias" for n in factors if n.endswith(DOWN)})


def as_changes(factors: Mapping[str, Tensor]) -> dict[str, Change]:
    """Return what factors and differences under our own names add to each tensor."""
    changes = {}
    for name, tensor in factors.items():
        if name.endswith(DIFFERENCE):
            changes[name.removesuffix(DIFFERENCE)] = Change(difference=tensor)
        elif name.endswith(DOWN):
            layer = name.removesuffix(DOWN)
            changes[f"{layer}.weight"] = Change(tensor, factors[layer + UP])
    return changes


def exported_factors(tensors: Mapping[str, Tensor], shapes: Shapes) -> dict[str, Tensor]:
    """Return what `write_adapter` stored in diffusers' keys, under our names."""
    factors = {}
    for key, tensor in tensors.items():
        name = key.removeprefix("transformer.").replace(".lora_B.bias", ".diff_b")
        layer, _, kind = name.removesuffix(".weight").rpartition(".")
        weight = "" if layer in shapes else ".weight"  # a table has no leaf
        suffixes = {"diff": weight + DIFFERENCE, "diff_b": f".bias{DIFFERENCE}"}
        factors[layer + (suffixes | {"lora_A": DOWN, "lora_B": UP})[kind]] = tensor
    return factors


def _by_layer(file: Path, keys: Mapping[str, Key]) -> dict[str, dict[str, Tensor]]:
    """Return the tensors of these keys by layer and by kind."""
    layers: dict[str, dict[str, Tensor]] = defaultdict(dict)
    for key, tensor in load_tensors(file):
        if key not in keys:
            continue
        _, layer, kind = keys[key]
        if kind in layers[layer]:
            raise UserError(f"{file} holds two adapters for {layer}: give each a file of its own")
        layers[layer][kind] = values = tensor.float()
        if not values.isfinite().all():
            raise UserError(f"{file} has values that are not finite in {key}: use another file")
    return layers


def _changes(
    file: Path, layer: str, tensors: dict[str, Tensor], settings: dict[str, Any]
) -> dict[str, Change]:
    """Return what a layer's tensors add to its `weight` and its `bias`."""
    if ("down" in tensors) != ("up" in tensors):
        raise UserError(f"{file} has only one of the two factors of {layer}: download it again")
    changes, bias = {}, tensors.get("diff_b")
    if "down" in tensors:
        rank = len(tensors["down"])
        patterns = settings.get("alpha_pattern") or {}
        own = (alpha for key, alpha in patterns.items() if re.fullmatch(rf"(.*\.)?{key}", layer))
        alpha = float(tensors.get("alpha", next(own, settings.get("lora_alpha", rank))))
        scale = alpha / (rank**0.5 if settings.get("use_rslora") else rank)
        up = tensors["up"].flatten(1) * scale
        changes["weight"] = Change(tensors["down"].flatten(1), up, tensors.get("diff"))
        bias = tensors["up_bias"] * scale if "up_bias" in tensors else bias
    elif "diff" in tensors:
        changes["weight"] = Change(difference=tensors["diff"])
    return changes if bias is None else changes | {"bias": Change(difference=bias)}


def read_settings(file: Path) -> dict[str, Any]:
    """Return what a file says under `SETTINGS`."""
    with safe_open(file, "pt") as opened:
        metadata = opened.metadata() or {}
    if BRANCH in metadata:
        raise UserError(
            f"{file} is the low-rank branch of one calibrated model, which loads it by itself, and "
            "it fits no other: remove it from the adapters, and name that model"
        )
    try:
        return dict(json.loads(metadata.get(SETTINGS, "{}")))
    except (ValueError, TypeError):
        raise UserError(f"the settings of {file} are damaged: download it again") from None


def check_shape(file: Path, name: str, change: Change, shape: tuple[int, ...]) -> None:
    """Raise UserError unless a change fits a tensor of this shape."""
    matrix = (shape[0], math.prod(shape[1:]))
    fits = change.difference is None or tuple(change.difference.shape) == shape
    if change.down is not None and change.up is not None:
        fits &= (len(change.up), change.down.shape[1]) == matrix
        fits &= change.up.shape[1] == len(change.down)
    if not fits:
        raise UserError(
            f"{file} does not fit {name}, of shape {shape}: it is for a model of another size"
        )
