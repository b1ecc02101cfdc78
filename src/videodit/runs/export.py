"""Writing the dense export, which a run makes from its live weights and can start from."""

import shutil
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from torch import Tensor

from videodit.config.specs import Config
from videodit.core.console import warn
from videodit.core.errors import UserError
from videodit.core.pieces import join
from videodit.core.tensor_files import check_finite, save_tensors
from videodit.export.diffusers import config_of, write_model
from videodit.export.ledger import Ledger
from videodit.export.pipeline import write_index
from videodit.lora.files import write_adapter
from videodit.models.family import Family, Weights
from videodit.runs.card import write_card
from videodit.runs.folder import RunFolder
from videodit.runs.piece_files import open_folder
from videodit.runs.record import IN_EXPORT, Record
from videodit.runs.resume import Start
from videodit.runs.role_weights import folder_for, keeper_of
from videodit.runs.store import Store
from videodit.runs.weights import BASE, InitialWeights


class Expert(NamedTuple):
    weights: Weights
    """With any adapter merged in."""
    factors: Mapping[str, Tensor] = {}
    """That adapter's, with its scale folded in."""
    recipe_state: Mapping[str, Tensor] = {}


def write_dense(
    folder: Path, config: Config, record: Record, expert: Callable[[str], Expert], whole: bool
) -> None:
    """A pipeline. Unless it is `whole`, without the encoders or an expert that did not train."""
    family = config.model
    for name in record.models:
        _write_expert(folder, family, name, record, expert(name))
    if whole:
        _add_the_rest(folder, family, record, expert)
    absent = write_index(folder, family, config.task.label, config.validation)
    write_card(folder, config, record, absent)
    (folder / IN_EXPORT).write_bytes(record.dumps())


def _add_the_rest(
    folder: Path, family: Family, record: Record, expert: Callable[[str], Expert]
) -> None:
    """A run on encoded data may have no encoders, or no room for them, and must still be saved."""
    (rest := folder / ".rest").mkdir()
    try:
        for name in (name for name in family.experts() if name not in record.models):
            family.check_files(experts=[name])
            _write_expert(rest, family, name, record, expert(name))
        family.save_encoders(rest)
        for part in rest.iterdir():
            part.rename(folder / part.name)
    except (UserError, OSError) as error:
        warn(f"the export has only what trained, and is no whole pipeline: {error}")
    shutil.rmtree(rest)


def keep_base(folder: RunFolder, config: Config, start: Start) -> Start:
    """Copy the frozen weights of each `init_from`, whose own run may replace or prune them."""
    family = config.model
    for role, weights in start.roles.items():
        if keeper_of(config, role) == role:
            _keep(
                folder.store / folder_for(role), config.role(role).model, weights, family.experts()
            )
    saved = [] if config.tuning.lora else family.trained_experts()
    frozen, out = [e for e in family.experts() if e not in saved], folder.store / BASE
    kept = start.weights is not None and _keep(out, family, start.weights, frozen)
    if kept and not saved and (record := Record.load(out, IN_EXPORT)):
        start = replace(start, weights=InitialWeights(out, record))  # the export reads it again
    return replace(start, base=out.location) if kept else start


def _keep(out: Store, family: Family, initial: InitialWeights, wanted: Iterable[str]) -> bool:
    """False if it has none of the wanted experts."""
    experts = list(filter(initial.has, wanted))
    if experts and not (isinstance(initial.source, Store) and initial.source.is_same(out)):
        models = {expert: config_of(family.build(expert)) for expert in experts}
        record = replace(initial.record, models=models, base=None, base_digests={})
        with out.replacing(IN_EXPORT) as scratch:
            for name in experts:
                _write_expert(scratch, family, name, record, Expert(join(initial.read(name))))
            (scratch / IN_EXPORT).write_bytes(record.dumps())
    return bool(experts)


def file_for(stem: str, family: Family, expert: str) -> str:
    """Other tools tell two experts' files apart by these names."""
    label = f"_{family.expert_labels[expert]}" if len(family.experts()) > 1 else ""
    return f"{stem}{label}.safetensors"


def finite(weights: Iterable[tuple[str, Tensor]], step: int) -> Iterator[tuple[str, Tensor]]:
    for named in weights:
        check_finite([named], step)
        yield named


def _write_expert(folder: Path, family: Family, name: str, record: Record, expert: Expert) -> None:
    model = family.build(name)
    ledger, settings = Ledger(model), record.models.get(name) or config_of(model)
    write_model(folder / name, settings, ledger.expecting(finite(expert.weights, record.step)))
    ledger.check(join(open_folder(Store.at(folder / name))))
    if expert.factors:
        write_adapter(folder / file_for("adapter", family, name), expert.factors)
    if expert.recipe_state:
        save_tensors(folder / f"{name}.recipe.safetensors", expert.recipe_state.items())
