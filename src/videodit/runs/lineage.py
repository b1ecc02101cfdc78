"""Which training a model's weights hold, and which an adapter needs beneath it.

An id names a run, by its `run_digest`, or another trainer's adapter, by its values. A record lists
the ids that each expert holds. An adapter's file lists its own, and those of its base. Comparing
them reads none of the model's weights, and holds in any dtype or number format.
"""

from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from videodit.core.digest import digest_of
from videodit.core.errors import Damaged, UserError
from videodit.core.paths import exists, paths_in
from videodit.core.tensor_files import checksum
from videodit.lora.adapter import AdapterFile
from videodit.lora.files import Changes
from videodit.models.adapters import attach
from videodit.models.family import Family
from videodit.runs.chunk_files import read_header
from videodit.runs.record import IN_EXPORT, IN_FILE, Record
from videodit.runs.store import Store

Ids = dict[str, list[str]]
"""The ids of some training, by expert."""


class Lineage(NamedTuple):
    """What an adapter file brings, and what it was trained on top of."""

    ids: Sequence[str]
    base_ids: Sequence[str]


def joined(*all_ids: Mapping[str, Sequence[str]]) -> Ids:
    experts = dict.fromkeys(expert for ids in all_ids for expert in ids)
    both = {e: sorted({each for ids in all_ids for each in ids.get(e, ())}) for e in experts}
    return {expert: ids for expert, ids in both.items() if ids}


def ids_of_family(family: Family) -> Ids:
    """Return what a family's own weights hold, which is nothing unless they are an export's."""
    found: Ids = {}
    for expert in [] if family.starts_random() else family.experts():
        source = getattr(family, expert, None) or family.pretrained
        if paths_in(source) and (record := _record_near(Path(str(source)))):
            found[expert] = joined(record.base_ids, record.trained_ids).get(expert, [])
    return joined(found)


def ids_of_files(files: Sequence[AdapterFile], family: Family) -> Ids:
    """Return what adapter files add. One that has gone since it was merged is passed over."""
    present = [file for file in files if exists(file.path)]
    return joined(
        *(
            {expert: _lineage(changes).ids}
            for expert in family.experts()
            for _, changes in attach(present, family, expert)
        )
    )


def check_adapters(files: Sequence[AdapterFile], family: Family, held: Ids, model: str) -> None:
    """Raise UserError if a file would be applied twice, or without what it was trained with.

    `held` is what the weights hold before the files are added, and `model` names those weights.
    """
    for expert in family.experts():
        own = [
            (file, changes, _lineage(changes)) for file, changes in attach(files, family, expert)
        ]
        strengths: Counter[str] = Counter(held.get(expert, ()))
        there = {*strengths, *(each for *_, lineage in own for each in lineage.ids)}
        for file, changes, lineage in own:
            _check_whole(file, changes)
            # Blending two steps of a run, or taking a LoRA out again, applies nothing twice.
            for each in lineage.ids:
                if each in strengths and strengths[each] + file.scale > 1 + 1e-6:
                    where = model if each in held.get(expert, ()) else "another of the adapters"
                    raise UserError(
                        f"{file.path} would be applied twice, since {where} holds its training "
                        "already: remove one of the two"
                    )
            strengths.update(dict.fromkeys(lineage.ids, file.scale))  # type: ignore[arg-type]
            if not (file.any_base or there.issuperset(lineage.base_ids)):
                raise UserError(
                    f"{file.path} was trained on top of a fine-tuned model or another adapter, "
                    f"which {model} lacks: use its run as the model, or add what it was trained "
                    "on. To apply it regardless, give it as FILE:any_base after --lora, or as "
                    "'[{path: FILE, any_base: true}]' in a setting"
                )


def _lineage(changes: Changes) -> Lineage:
    if ids := changes.settings.get("ids"):
        return Lineage(ids, changes.settings.get("base_ids", ()))
    if (record := _record_beside(changes.file)) and record.run_digest:
        return Lineage([record.run_digest], ())
    # The first factor is the same whatever alpha a converter has multiplied into the second.
    values = {
        name: change.difference if change.down is None else change.down
        for name, change in changes.by_tensor.items()
    }
    sums = sorted((name, checksum(t.bfloat16())) for name, t in values.items() if t is not None)
    return Lineage([digest_of(sums)], ())


def _check_whole(file: AdapterFile, changes: Changes) -> None:
    """Refuse a file of format 6 or earlier that left out the weights which trained beside it."""
    if "ids" in changes.settings or (record := _record_beside(changes.file)) is None:
        return
    folder = changes.file.parent
    if record.config["adapter"].get("also_train") or any(folder.glob("*.rest.safetensors")):
        raise UserError(
            f"{file.path} lacks the other weights that trained with it: `videodit export RUN OUT "
            "--format lora` writes one that has them"
        )


def _record_beside(file: Path) -> Record | None:
    """Return the record of the export that an adapter's file is a part of, if it is."""
    record = Record.load_if_whole(Store.at(file.parent), IN_EXPORT)
    return record if record and file.name.startswith(("adapter", "comfyui")) else None


def _record_near(source: Path) -> Record | None:
    """Return the record of an export that is given as a pipeline, a run, an expert or a file."""
    if source.is_file():
        with suppress(Damaged):
            if text := read_header(Store.at(source.parent), source.name).metadata.get(IN_FILE):
                return Record.loads(text, str(source))
        source = source.parent
    folders = [source, source / "export"]
    folders += [source.parent] if source.name.startswith("transformer") else []
    return next(filter(None, (Record.load_if_whole(Store.at(f), IN_EXPORT) for f in folders)), None)
