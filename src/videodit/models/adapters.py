"""Applying LoRA files to a family's experts: merged into the weights, or as a new LoRA's start."""

import math
import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor, nn

from videodit.core.chunks import LazyChunk
from videodit.core.console import counted, warn
from videodit.core.errors import UserError
from videodit.core.seeding import generator
from videodit.lora import LoRA
from videodit.lora.adapter import AdapterFile
from videodit.lora.files import DIFFERENCE, Change, Changes, read_adapter
from videodit.lora.layer import DOWN, UP, LoRALinear
from videodit.models.family import Family, Weights


def shapes_of(family: Family, expert: str) -> dict[str, torch.Size]:
    return {name: parameter.shape for name, parameter in family.build(expert).named_parameters()}


def attach(
    files: Sequence[AdapterFile], family: Family, expert: str
) -> Iterator[tuple[AdapterFile, Changes]]:
    """Yield each of the files that is for this expert, with what it changes."""
    if own := [file for file in files if expert_of(file, family) == expert]:
        shapes = shapes_of(family, expert)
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
    text = file.expert or Path(file.path).name
    if len(named := [expert for expert, label in labels.items() if _says(text, label)]) == 1:
        return named[0]
    if not more:
        raise UserError(f"the model has one expert: remove expert={file.expert} from {file.path}")
    raise UserError(
        f"{file.path} does not say which expert it is for: give it as FILE:1:NAME after --lora, or "
        f"as '[{{path: FILE, expert: NAME}}]' in a setting, with {' or '.join(labels.values())}"
    )


def with_merged_files(
    weights: Iterable[LazyChunk], files: Sequence[AdapterFile], family: Family, expert: str
) -> Iterable[LazyChunk]:
    """Add the files to the weights as they are read. A chunk that none changes is passed as is."""
    for file, changes in attach(files, family, expert):
        weights = with_changes(weights, changes.by_tensor, file.scale)
    return weights


def with_changes(
    weights: Iterable[LazyChunk], changes: Mapping[str, Change], scale: float
) -> Iterator[LazyChunk]:
    """Add `scale` times the changes to the weights, as they are read."""

    def read(stored: LazyChunk, change: Change, rows: slice) -> Tensor:
        columns = slice(stored.region.columns.start, stored.region.columns.stop)
        update = change.rows(stored.region.rows[rows])[:, columns]
        return stored.read(rows).float() + scale * update

    for stored in weights:
        change = changes.get(stored.region.name)
        yield stored if change is None else LazyChunk(stored.region, partial(read, stored, change))


class Given(NamedTuple):
    """Changes to a model's tensors, at some scale: a file's, a run's or a calibration's."""

    name: str
    changes: Mapping[str, Change]
    scale: float = 1.0


def as_factors(sources: Sequence[Given], matrices: Collection[str] = ()) -> dict[str, Tensor]:
    """Return one LoRA that does all that the sources do, with their ranks side by side.

    Even a whole difference becomes factors if its tensor has some, or is one of `matrices`.
    """
    by_tensor: dict[str, list[tuple[Change, float]]] = defaultdict(list)
    for _, changes, scale in sources:
        for name, change in changes.items():
            by_tensor[name].append((change, scale))
    factors = {}
    for name, own in by_tensor.items():
        if name in matrices or any(change.down is not None for change, _ in own):
            parts = [(down, up * scale) for change, scale in own for down, up in change.factors()]
            layer = name.removesuffix(".weight")
            factors[layer + DOWN] = torch.cat([down for down, _ in parts])
            factors[layer + UP] = torch.cat([up for _, up in parts], dim=1)
        else:
            whole = [c.difference * scale for c, scale in own if c.difference is not None]
            factors[name + DIFFERENCE] = torch.stack(whole).sum(dim=0)
    return factors


def split_at(
    sources: Sequence[Given], layers: Iterable[str]
) -> tuple[dict[str, Tensor], list[Given]]:
    """Return the branch that does to these layers' weights what the sources do, and their rest."""
    apart = {f"{layer}.weight" for layer in layers}
    beside, rest = (
        [
            Given(name, {key: c for key, c in changes.items() if (key in apart) == wanted}, scale)
            for name, changes, scale in sources
        ]
        for wanted in (True, False)
    )
    return as_factors(beside, apart), rest


def initial_factors(
    lora: LoRA, sources: Sequence[Given], family: Family, model: nn.Module, expert: str, seed: int
) -> Weights:
    """Yield a new LoRA's factors. The sources take the first ranks, and the others start at zero.

    Raise UserError if the LoRA cannot hold all of the sources.
    """
    layers = {name: m for name, m in model.named_modules() if isinstance(m, LoRALinear)}
    given: dict[str, list[tuple[Tensor, Tensor]]] = {f"{name}.weight": [] for name in layers}
    for source in sources:
        instead = "or give its LoRA file as adapter.merge, to train a new LoRA on top"
        for name, change in source.changes.items():
            if (idle := family.idle_part()) and re.search(idle, name):
                raise UserError(
                    f"{source.name} changes {name}, which is frozen since this run has no use for "
                    "it: give its LoRA file as adapter.merge, to train a new LoRA on top"
                )
            if change.down is None or change.up is None:
                if not model.get_parameter(name).requires_grad:
                    raise UserError(
                        f"{source.name} trained {name} whole: widen adapter.also_train, {instead}"
                    )
            elif change.difference is None and name in given:
                given[name].append((change.down, change.up * (source.scale / lora.scale)))
            else:
                raise UserError(
                    f"{source.name} changes {name} in a way that this adapter cannot: widen "
                    f"adapter.targets, {instead}"
                )
    for name, layer in layers.items():
        parts, bound = given[f"{name}.weight"], 1 / math.sqrt(layer.in_features)
        if (taken := sum(len(down) for down, _ in parts)) > lora.rank:
            names = " with ".join(source.name for source in sources)
            raise UserError(f"{names} has rank {taken} in {name}: use adapter.rank={taken}")
        down = torch.empty(lora.rank - taken, layer.in_features)
        down.uniform_(-bound, bound, generator=generator(seed, "adapter", expert, name))
        parts.append((down, torch.zeros(layer.out_features, len(down))))
        yield name + DOWN, torch.cat([down for down, _ in parts])
        yield name + UP, torch.cat([up for _, up in parts], dim=1)


def _says(text: str, label: str) -> bool:
    """Return whether a name has a label: `HighNoise` has `high_noise`, `thigh_noise` has not."""
    words = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", text).lower()
    apart = "(?<![a-z])" + label.replace("_", "[^a-z]*")
    return label.replace("_", "") in words or bool(re.search(apart, words))
