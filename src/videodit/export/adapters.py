"""A LoRA's files, and `RUN/adapters/step-N`, which keeps them for each save.

That folder is an export of the format `lora`. It also has whatever else trained, so that together
with its base it is the whole model of that step, long after the checkpoint has been pruned.
"""

import json
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path

import torch
from torch import Tensor

from videodit.core.console import console
from videodit.core.errors import Damaged, UserError
from videodit.export.diffusers import Checksums
from videodit.files.store import Store
from videodit.files.tensor_files import save_tensors
from videodit.lora.files import (
    DIFFERENCE,
    SETTINGS,
    Change,
    as_changes,
    fits_peft,
    read_adapter,
    write_adapter,
)
from videodit.lora.layer import DOWN
from videodit.models.adapters import as_factors, shapes_of
from videodit.models.family import Family, file_for
from videodit.quant.learned import split_learned
from videodit.quant.weight_scales import only_scales
from videodit.runs.checkpoints import Checkpoint, step_folders
from videodit.runs.folder import RunFolder
from videodit.runs.inputs import relocated
from videodit.runs.lineage import has_random_base, ids_of_files, with_ids
from videodit.runs.published import published, write_record
from videodit.runs.record import IN_EXPORT, Record
from videodit.runs.saved import SavedModel
from videodit.runs.weights import CheckpointReader, is_factor, rest_file


def lora_metadata(record: Record, family: Family, expert: str) -> dict[str, str]:
    """Return what a LoRA's files say of themselves, which is no more than an export does."""
    config = published(record).config
    model, data, lora = config["model"], config["data"], config["adapter"]
    settings = {
        "trigger": data["trigger"],
        "step": record.step,
        "base_model": model["pretrained"],
        "ids": record.trained_ids.get(expert, []),
        "base_ids": record.base_ids,
        "is_whole": not has_random_base(record, family),
        "variant": model["variant"],
        "task": config["task"]["_target_"].rpartition(".")[2],
        "precision": config["precision"]["_target_"].rpartition(".")[2],
        "rank": lora["rank"],
        "trained_alpha": lora["alpha"] or lora["rank"],  # the file has it multiplied in
        "seed": config["seed"],
    } | {key: data[key] for key in ("frames", "height", "width", "fps")}
    trigger = {"modelspec.trigger_phrase": data["trigger"]} if data["trigger"] else {}
    return {SETTINGS: json.dumps(settings)} | trigger


def key_styles(family: Family) -> list[str]:
    """Return the stems of a LoRA's files: `adapter` has diffusers' keys, and `comfyui` its own."""
    has_comfyui = type(family).original_name is not Family.original_name
    return ["adapter", "comfyui"] if has_comfyui else ["adapter"]


def write_lora(
    file: Path,
    style: str,
    family: Family,
    expert: str,
    factors: Mapping[str, Tensor],
    record: Record,
) -> None:
    """Write one expert's factors in one of `key_styles`, with the run's trigger and settings."""
    rename = family.original_name if style == "comfyui" else None
    write_adapter(file, factors, rename, lora_metadata(record, family, expert))


def keep_adapters(run: RunFolder, family: Family, anew: int | None = None) -> None:
    """Write the adapter of the step `anew`, and of any other checkpoint that has none yet."""
    for step, folder in step_folders(run.checkpoints.folder).items():
        out = run.adapters / folder.name
        if step == anew or out.size(IN_EXPORT) is None:
            with suppress(Damaged):  # a resume has named it, and passed over it
                _keep(Checkpoint.open(folder), family, run.store, out)


def _keep(checkpoint: Checkpoint, family: Family, run: Store, out: Store) -> None:
    record = replace(with_ids(checkpoint.record, run, family), layout="lora", files={})
    reader = CheckpointReader(checkpoint.folder, relocated(record, run), checkpoint, ema=True)
    record.keep_in(run)
    with out.replacing(IN_EXPORT) as folder:
        for expert in record.models:
            factors = reader.factors(family, expert)
            for style in key_styles(family):
                file = folder / file_for(style, family, expert)
                write_lora(file, style, family, expert, factors, record)
            trained = split_learned(reader.trained(expert))[0].items()
            if rest := [(name, read()) for name, read in trained if not is_factor(name)]:
                save_tensors(folder / rest_file(expert), rest)
            state = reader.recipe_state(family, expert)
            if record.lora_rounding == "beside":  # its base has these, which are large
                state = {name: state[name] for name in state.keys() - only_scales(state).keys()}
            if state:
                save_tensors(folder / f"{expert}.recipe.safetensors", state.items())
        write_record(folder, record)


def export_adapters(folder: Path, saved: SavedModel, record: Record, stem: str | None) -> list[str]:
    """Write each expert's LoRA in diffusers' keys and in ComfyUI's, and read both back.

    A lone file, named `stem`, has ComfyUI's. Return what its users must know.
    """
    family = saved.config.model
    read = partial(_moved_factors, saved) if saved.merged_files else saved.factors
    if not any(by_expert := {e: f for e in family.experts() if (f := read(e))}):
        raise UserError(
            f"{saved.location} has no adapter: export a run that trained with adapter=lora, or "
            "use another --format"
        )
    notes = []
    if saved.merged_files:  # the file brings their training, and not the model's
        downs = (t for each in by_expert.values() for n, t in each.items() if n.endswith(DOWN))
        lora = {"rank": max(map(len, downs), default=0), "alpha": None}
        ids = ids_of_files(saved.merged_files, family)
        record = replace(record, trained_ids=ids, config=record.config | {"adapter": lora})
    if record.calibration:
        notes.append("this LoRA is in the channels of a calibrated model, and fits no other")
    elif record.base_ids:
        notes.append(
            "this LoRA was trained on top of a fine-tuned model or another adapter, and needs that "
            "beneath it; `--format diffusers` writes them as one model"
        )
    if has_random_base(record, family):
        notes.append("this LoRA trained on random weights, so it is of use only inside its run")
    if not all(map(fits_peft, by_expert.values())):
        notes.append(
            "whole weights trained beside this LoRA. Its files hold their changes, which ComfyUI "
            "and videodit apply. diffusers refuses such a file: use `--format diffusers` for it"
        )
    for note in notes:
        console.print(f"Note: {note}.")
    for expert, factors in by_expert.items():
        shapes = shapes_of(family, expert)
        for style in key_styles(family)[-1 if stem else 0 :]:
            file, checksums = folder / file_for(stem or style, family, expert), Checksums()
            for name, tensor in _parts(as_changes(factors)):
                checksums.expect(name, tensor)
            write_lora(file, style, family, expert, factors, record)
            found = read_adapter(file, family.adapted_name, shapes)
            checksums.check(_parts(found.by_tensor))
    return notes


def _moved_factors(saved: SavedModel, expert: str) -> dict[str, Tensor]:
    """Return the model's LoRA files as one, in its calibrated channels."""
    factors = as_factors(saved.changes_of(saved.merged_files, expert))
    if fits_peft(factors):
        return factors
    # The means that calibration took out of some inputs have made biases. peft needs all or none.
    layers = (name.removesuffix(DOWN) for name in factors if name.endswith(DOWN))
    shapes = shapes_of(saved.config.model, expert)
    biases = (name for layer in layers if (name := f"{layer}.bias") in shapes)
    return {name + DIFFERENCE: torch.zeros(shapes[name]) for name in biases} | factors


def _parts(changes: Mapping[str, Change]) -> Iterator[tuple[str, Tensor]]:
    for name, change in changes.items():
        yield from ((f"{name}.{part}", t) for part, t in vars(change).items() if t is not None)
