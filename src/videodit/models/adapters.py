"""Applying LoRA files to a family's experts: merged into the weights, or as a new LoRA's start."""

import math
import re
from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from pathlib import Path

import torch
from torch import Tensor, nn

from videodit.core.chunks import LazyChunk
from videodit.core.console import counted, warn
from videodit.core.errors import UserError
from videodit.core.seeding import generator
from videodit.lora import LoRA
from videodit.lora.adapter import AdapterFile
from videodit.lora.files import Change, Changes, read_adapter
from videodit.lora.layer import DOWN, UP, LoRALinear
from videodit.models.family import Family, Weights


def attach(
    files: Sequence[AdapterFile], family: Family, expert: str
) -> Iterator[tuple[AdapterFile, Changes]]:
    """Yield each of the files that is for this expert, with what it changes."""
    if own := [file for file in files if expert_of(file, family) == expert]:
        shapes = {name: p.shape for name, p in family.build(expert).named_parameters()}
        for file in own:
            yield file, read_adapter(Path(file.path), family.adapted_name, shapes)


def warn_of_unattached(files: Sequence[AdapterFile], family: Family) -> None:
    """Warn of each file that has layers which the model lacks."""
    for expert in family.experts():
        for file, changes in attach(files, family, expert):
            if left := changes.unattached:
                layers = counted(len(left), "layer")
                warn(f"{file.path} has {layers} that the model lacks, such as {left[0]}")


def expert_of(file: AdapterFile, family: Family) -> str:
    """Return the expert that a file is for.

    The two files of a pair have the same keys, so only their names tell them apart.
    """
    first, *more = experts = family.experts()
    if not more and file.expert is None:
        return first
    labels = {expert: family.expert_labels[expert] for expert in experts if more}
    text = _letters(file.expert or Path(file.path).name)
    if len(named := [e for e, label in labels.items() if _letters(label) in text]) == 1:
        return named[0]
    if not more:
        raise UserError(f"the model has one expert: remove expert={file.expert} from {file.path}")
    raise UserError(
        f"{file.path} does not say which expert it is for: give it as "
        f"'{{path: FILE, expert: NAME}}', with {' or '.join(labels.values())}"
    )


def with_merged_files(
    weights: Iterable[LazyChunk], files: Sequence[AdapterFile], family: Family, expert: str
) -> Iterable[LazyChunk]:
    """Add the files to the weights as they are read. A chunk that none changes is passed as is."""
    for file, changes in attach(files, family, expert):
        weights = map(partial(_changed, changes, file.scale), weights)
    return weights


def initial_factors(
    lora: LoRA, family: Family, model: nn.Module, expert: str, seed: int
) -> Weights:
    """Yield a new LoRA's factors, started as peft does, so that the update is zero.

    The files of `adapter.init_from` take the first ranks.
    """
    layers = {name: m for name, m in model.named_modules() if isinstance(m, LoRALinear)}
    given: dict[str, list[tuple[Tensor, Tensor]]] = {f"{name}.weight": [] for name in layers}
    for file, changes in attach(lora.init_from, family, expert):
        for name, change in changes.by_tensor.items():
            if (idle := family.idle_part()) and re.search(idle, name):
                raise UserError(
                    f"{file.path} changes {name}, which is frozen since this run has no use for "
                    "it: put the file in adapter.merge, in place of adapter.init_from"
                )
            is_plain = change.difference is None and name in given
            if not is_plain or change.down is None or change.up is None:
                raise UserError(
                    f"{file.path} changes {name} in a way that this adapter cannot: widen "
                    "adapter.targets, or put the file in adapter.merge"
                )
            given[name].append((change.down, change.up * (file.scale / lora.scale)))
    for name, layer in layers.items():
        parts, bound = given[f"{name}.weight"], 1 / math.sqrt(layer.in_features)
        if (taken := sum(len(down) for down, _ in parts)) > lora.rank:
            raise UserError(
                f"adapter.init_from has rank {taken} in {name}: use adapter.rank={taken}"
            )
        down = torch.empty(lora.rank - taken, layer.in_features)
        down.uniform_(-bound, bound, generator=generator(seed, "adapter", expert, name))
        parts.append((down, torch.zeros(layer.out_features, len(down))))
        yield name + DOWN, torch.cat([down for down, _ in parts])
        yield name + UP, torch.cat([up for _, up in parts], dim=1)


def _changed(changes: Changes, scale: float, stored: LazyChunk) -> LazyChunk:
    def read(change: Change, rows: slice) -> Tensor:
        columns = slice(stored.region.columns.start, stored.region.columns.stop)
        update = change.rows(stored.region.rows[rows])[:, columns]
        return stored.read(rows).float() + scale * update

    change = changes.by_tensor.get(stored.region.name)
    return stored if change is None else LazyChunk(stored.region, partial(read, change))


def _letters(text: str) -> str:
    return "".join(filter(str.isalpha, text.lower()))
