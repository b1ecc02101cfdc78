"""Which training a model's weights hold, and which an adapter needs beneath it.

An id names a run, by its `run_digest`, another trainer's adapter, by its values, or a calibration.
A record lists the ids that each expert holds. An adapter's file lists its own, and those of its
base. Comparing them reads none of the model's weights, and holds in any dtype or number format.
"""

import json
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from pydantic import TypeAdapter, ValidationError

from videodit.core.console import counted
from videodit.core.errors import Damaged, UserError
from videodit.files.checksums import digest_of
from videodit.files.paths import exists
from videodit.files.store import Store
from videodit.files.tensor_files import checksum
from videodit.lora.adapter import Adapter, AdapterFile
from videodit.lora.files import Change, Changes
from videodit.models.adapters import REGARDLESS, attach
from videodit.models.family import Family
from videodit.models.repository import Repository, without_downloads
from videodit.runs.checkpoints import run_of
from videodit.runs.record import BASE, IN_EXPORT, Record

Ids = dict[str, list[str]]
"""The ids of some training, by expert."""


class Lineage(NamedTuple):
    """What an adapter file brings to its expert, and what the model that it trained in held."""

    ids: Sequence[str]
    base_ids: Mapping[str, Sequence[str]] = {}
    is_whole: bool = True
    """Whether it has all the weights that trained with it."""


_LINEAGE = TypeAdapter(Lineage)


def check_adapters(files: Sequence[AdapterFile], family: Family, held: Ids, model: str) -> None:
    """Raise UserError if a file would be applied twice, in part, or without its base.

    `held` is what the weights hold before the files are added, and `model` names those weights.
    """
    attached = []
    for expert in family.experts():
        for file, changes in attach(files, family, expert):
            attached.append((expert, file, _lineage(changes, family)))
            lacking = [name for name in changes.unattached if not family.text_name(name)]
            if lacking and not file.any_base:
                raise UserError(
                    f"{file.path} changes {counted(len(lacking), 'tensor')} that {model} lacks, "
                    f"such as {lacking[0]}, so it was made for another model. {REGARDLESS}"
                )
    there = joined(held, *({expert: lineage.ids} for expert, _, lineage in attached))
    strengths = {(expert, each): 1.0 for expert, ids in held.items() for each in ids}
    for expert, file, lineage in attached:
        for each in lineage.ids:
            before = strengths.get((expert, each))
            strengths[expert, each] = (before or 0) + file.scale
            # Blending two steps of a run, or taking a LoRA out again, applies nothing twice.
            if before is not None and before + file.scale > 1 + 1e-6:
                where = model if each in held.get(expert, ()) else "another of the adapters"
                raise UserError(
                    f"{file.path} would be applied twice, since {where} holds its training "
                    "already: remove one of the two"
                )
        if file.any_base:
            continue
        if not lineage.is_whole:
            raise UserError(
                f"{file.path} lacks the other weights that trained with it: use its run as the "
                f"model. {REGARDLESS}"
            )
        if joined(there, lineage.base_ids) != there:
            raise UserError(
                f"{file.path} was trained on top of a fine-tuned model or another adapter, which "
                f"{model} lacks: use its run as the model, or add what it was trained on. "
                f"{REGARDLESS}"
            )


def joined(*all_ids: Mapping[str, Sequence[str]]) -> Ids:
    """Return the union of several lists of ids, for each expert that has any."""
    experts = dict.fromkeys(expert for ids in all_ids for expert in ids)
    both = {e: sorted({each for ids in all_ids for each in ids.get(e, ())}) for e in experts}
    return {expert: ids for expert, ids in both.items() if ids}


def ids_of_family(family: Family) -> Ids:
    """Return what a family's own weights hold, which is nothing unless they are an export's."""
    return _ids_of_model(family.model_dump(mode="json"), family)


def with_ids(record: Record, run: Store, family: Family) -> Record:
    """Return a record with all its ids. Without `has_ids`, the files that it names give them."""
    if record.calibration:  # its folds make it another base than the model that it came from
        own = [_calibration_id(record)]
        record = replace(
            record, base_ids=joined(record.base_ids, dict.fromkeys(record.models, own))
        )
    if record.has_ids:
        return record
    adapter, base, going_on = record.config["adapter"], Ids(), Ids()
    # A file may have changed since, and that must not keep the model from opening.
    with suppress(UserError, ValueError), without_downloads():
        if record.base and (kept := Record.load(run / BASE, IN_EXPORT)):
            kept = with_ids(replace(kept, base=None), run, family)
            base = joined(kept.base_ids, kept.trained_ids)
        elif not record.config["init_from"]:
            base = _ids_of_model(record.config["model"], family)
        files = (Adapter(merge=adapter.get(key, ())).merge for key in ("merge", "init_from"))
        merged, going_on = (ids_of_files(each, family) for each in files)
        base = joined(base, merged)
    trained = joined(record.trained_ids, going_on)
    return replace(
        record, base_ids=joined(record.base_ids, base), trained_ids=trained, has_ids=True
    )


def is_made_for(changes: Changes, calibrated: Record, family: Family) -> bool:
    """Return whether an adapter is in a calibrated model's channels, and not in its source's."""
    beneath = _lineage(changes, family).base_ids.values()
    return any(_calibration_id(calibrated) in ids for ids in beneath)


def _calibration_id(record: Record) -> str:
    return digest_of(json.dumps(record.calibration, sort_keys=True))


def has_random_base(record: Record, family: Family) -> bool:
    """Return whether a run began with untrained weights, which no other model has."""
    return family.starts_random() and not (record.base or record.base_ids)


def ids_of_files(files: Sequence[AdapterFile], family: Family) -> Ids:
    """Return what adapter files add. One that has gone since it was merged is passed over."""
    present = [file for file in files if exists(file.path)]
    return joined(
        *(
            {expert: _lineage(changes, family).ids}
            for expert in family.experts()
            for _, changes in attach(present, family, expert)
        )
    )


def id_of_values(changes: Mapping[str, Change]) -> str:
    """Name an adapter by its first factors, which no converter multiplies alpha into."""
    downs = {name: c.down for name, c in changes.items() if c.down is not None}
    whole = {name: c.difference for name, c in changes.items() if c.difference is not None}
    return digest_of(sorted((name, checksum(t.bfloat16())) for name, t in (downs or whole).items()))


def _lineage(changes: Changes, family: Family) -> Lineage:
    if changes.settings.get("ids"):
        try:
            stated = {key: changes.settings.get(key) for key in Lineage._fields}
            return _LINEAGE.validate_python(stated)
        except ValidationError:
            raise UserError(f"the settings of {changes.file} are damaged: get it again") from None
    # Our own files that state no ids have them in the record of their export.
    folder = Store.at(changes.file.parent)
    record = Record.load_if_whole(folder, IN_EXPORT)
    if record and record.run_digest and changes.file.name.startswith(("adapter", "comfyui")):
        record = with_ids(record, run_of(folder), family)
        is_partial = record.config["adapter"].get("also_train") or has_random_base(record, family)
        ids = sorted({each for ids in record.trained_ids.values() for each in ids})
        return Lineage(ids, record.base_ids, not is_partial)
    return Lineage([id_of_values(changes.by_tensor)])


def _ids_of_model(settings: Mapping[str, Any], family: Family) -> Ids:
    found: Ids = {}
    for expert in [] if family.starts_random() else family.experts():
        own = settings.get(expert)
        with suppress(UserError):  # loading its weights will say what is wrong
            revision = None if own else settings.get("revision")
            if near := _record_near(Repository("model", own or settings["pretrained"], revision)):
                record = with_ids(near[1], run_of(near[0]), family)
                found[expert] = joined(record.base_ids, record.trained_ids).get(expert, [])
    return joined(found)


def _record_near(source: Repository) -> tuple[Store, Record] | None:
    """Find the export that is given as a pipeline, a run, an expert's folder or a file."""
    path = Path(source.location)
    if not source.is_local:
        folders = [] if source.is_file else [file.parent for file in source.files("", IN_EXPORT)]
    elif path.is_file():
        with suppress(Damaged):
            if record := Record.in_file(Store.at(path)):
                return Store.at(path.parent), record
        folders = [path.parent.parent] if path.parent.name.startswith("transformer") else []
    else:
        folders = [path, path / "export", *[path.parent] * path.name.startswith("transformer")]
    found = ((each, Record.load_if_whole(each, IN_EXPORT)) for each in map(Store.at, folders))
    return next(((folder, record) for folder, record in found if record), None)
