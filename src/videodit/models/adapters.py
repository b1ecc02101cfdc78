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
from videodit.core.errors import UserError
from videodit.core.seeding import generator
from videodit.lora import LoRA
from videodit.lora.adapter import AdapterFile
from videodit.lora.files import DIFFERENCE, Change, Changes, check_shape, experts_in, read_adapter
from videodit.lora.layer import DOWN, UP, LoRALinear
from videodit.models.family import Family, Weights

REGARDLESS = (
    "To apply it regardless, give it as FILE:any_base after --lora, or as "
    "'[{path: FILE, any_base: true}]' in a setting"
)


def shapes_of(family: Family, expert: str) -> dict[str, torch.Size]:
    return {name: parameter.shape for name, parameter in family.build(expert).named_parameters()}


def attach(
    files: Sequence[AdapterFile], family: Family, expert: str
) -> Iterator[tuple[AdapterFile, Changes]]:
    """Yield each of the files that is for this expert, with what it changes."""
    routes = [(file, experts_of(file, family)) for file in files]
    if own := [(file, route[expert]) for file, route in routes if expert in route]:
        shapes = shapes_of(family, expert)
        for file, half in own:
            yield file, read_adapter(Path(file.path), family.adapted_name, shapes, half)


def experts_of(file: AdapterFile, family: Family) -> dict[str, int | None]:
    """Return each expert that a file is for, with the number of its keys if the file has two sets.

    The user's word comes first, then the keys. Most pairs of files differ only in their names.
    """
    experts, numbers = list(family.experts()), experts_in(Path(file.path))
    if len(experts) == 1:
        if file.expert is not None:
            raise UserError(
                f"the model has one expert: remove expert={file.expert} from {file.path}"
            )
        if len(numbers) > 1:
            raise UserError(f"{file.path} is for two experts, and the model has one: use another")
        return {experts[0]: None}
    if numbers and file.expert is None:
        return {experts[number]: number for number in sorted(numbers)}
    labels, text = family.expert_labels, file.expert or Path(file.path).name
    if len(named := [expert for expert in experts if _says(text, labels[expert])]) == 1:
        return {named[0]: experts.index(named[0]) if len(numbers) > 1 else None}
    raise UserError(
        f"{file.path} does not say which expert it is for: give it as FILE:1:NAME after --lora, or "
        f"as '[{{path: FILE, expert: NAME}}]' in a setting, with {' or '.join(labels.values())}"
    )


def text_changes(files: Sequence[AdapterFile], family: Family) -> list["Given"]:
    """Return what the files add to the text encoder's `adapted` module."""
    found = []
    for file, changes in attach(files, family, next(iter(family.experts()))):
        left = changes.unattached.items()
        if own := {ours: change for name, change in left if (ours := family.text_name(name))}:
            found.append(Given(file.path, own, file.scale))
    return found


def check_only_for_experts(files: Sequence[AdapterFile], family: Family) -> None:
    """Raise UserError if a file changes the text encoder too, which only sampling can follow."""
    for path, changes, _ in text_changes([file for file in files if not file.any_base], family):
        raise UserError(
            f"{path} also changes the text encoder's {next(iter(changes))}, which only `videodit "
            f"sample` applies. {REGARDLESS}"
        )


def add_to(module: nn.Module, sources: Sequence["Given"]) -> None:
    """Add the changes to a loaded module's parameters."""
    parameters = dict(module.named_parameters())
    for path, changes, scale in sources:
        for name, change in changes.items():
            if (parameter := parameters.get(name)) is None:
                raise UserError(f"{path} changes {name}, which this model's text encoder lacks")
            check_shape(Path(path), name, change, tuple(parameter.shape))
            update = scale * change.rows(range(len(parameter))).view_as(parameter)
            parameter.data = (parameter + update.to(parameter.device)).to(parameter.dtype)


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
