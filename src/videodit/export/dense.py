"""Writing the dense export: a diffusers pipeline, which a run can also start from.

Its weights come from a saved model (`export.formats`) or from a running job
(`training.callbacks.export`), and go to `export.diffusers.write_model`.
"""

import shutil
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from videodit.config.specs import Config
from videodit.core.chunks import Lazy, join, lazily, read_each
from videodit.core.console import warn
from videodit.core.errors import UserError
from videodit.export.adapters import write_lora
from videodit.export.diffusers import Checksums, config_of, write_index, write_model
from videodit.export.engines import Served
from videodit.export.model_card import write_card
from videodit.export.side_files import needs_branch, with_side_files, write_side_files
from videodit.files.store import Store
from videodit.files.tensor_files import check_finite, open_folder, save_tensors
from videodit.models.family import Family, file_for
from videodit.runs.folder import RunFolder
from videodit.runs.published import write_record
from videodit.runs.record import BASE, IN_EXPORT, Record
from videodit.runs.resume import StartPoint
from videodit.runs.saved import SavedModel
from videodit.runs.start_weights import folder_for, keeper_of

DTYPES = {"bf16": torch.bfloat16, "fp32": torch.float32}


class ExpertTensors(NamedTuple):
    """Everything that a dense export stores of one expert."""

    weights: Lazy[Tensor]
    """Its parameters, with any LoRA merged in."""
    factors: Mapping[str, Tensor] = {}
    """The tensors of that LoRA's file, as `lora_factors` returns them."""
    recipe_state: Mapping[str, Tensor] = {}
    """The precision's own state, such as calibrated activation scales."""
    branch: Mapping[str, Tensor] = {}
    """A low-rank branch that `weights` leave out, so that they are still calibration's codes."""
    folds: Mapping[str, Tensor] = {}


def default_dtype(config: Config) -> torch.dtype:
    """Return the dtype of an export's matrices: bf16 for a pretrained model that computes in it."""
    is_exact = config.model.pretrained is None or config.precision.compute_dtype == "fp32"
    return torch.float32 if is_exact else torch.bfloat16


def cast_for_export(name: str, tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """Cast a matrix to `dtype`. Norms, biases and tables are small, and stay in fp32."""
    return tensor.to(dtype if tensor.ndim > 1 and name.endswith(".weight") else torch.float32)


def write_dense(
    folder: Path,
    config: Config,
    record: Record,
    read_exact: Callable[[str], ExpertTensors],
    whole_pipeline: bool,
    dtype: torch.dtype,
) -> None:
    """Write the trained experts and, for a `whole_pipeline`, the other experts and the encoders."""
    family = config.model

    def read_expert(expert: str) -> ExpertTensors:
        exact = read_exact(expert)

        def cast(name: str) -> Tensor:
            return cast_for_export(name, exact.weights[name](), dtype)

        return exact._replace(weights={name: partial(cast, name) for name in exact.weights})

    for expert in record.models:
        record = _write_expert(folder, family, expert, record, read_expert(expert))
    absent = complete_pipeline(folder, config, record, read_expert, whole_pipeline)
    write_card(folder, Served(config, "diffusers"), record, absent)
    write_record(folder, record)


def complete_pipeline(
    folder: Path,
    config: Config,
    record: Record,
    read_expert: Callable[[str], ExpertTensors] | None,
    whole: bool,
    index: Mapping[str, str] = {},
) -> list[str]:
    """Make a pipeline of the experts in a folder, and return the parts that it still lacks."""
    if whole:
        _write_untrained_parts(folder, config.model, record, read_expert)
    return write_index(folder, config.model, config.task.label, config.validation, index)


def _write_expert(
    folder: Path, family: Family, expert: str, record: Record, tensors: ExpertTensors
) -> Record:
    """Write and check an expert's folder, and add its other files. Return the record of those."""
    record = with_side_files(record, expert, tensors.branch, tensors.folds)
    model = family.build(expert)
    checksums, settings = Checksums(model), record.models.get(expert) or config_of(model)

    def checked_weights() -> Iterator[tuple[str, Tensor]]:
        for name, tensor in read_each(tensors.weights):
            check_finite([(name, tensor)], record.step)
            checksums.expect(name, tensor)
            yield name, tensor

    note = needs_branch(record, family, expert)
    write_model(folder / expert, settings, checked_weights(), metadata=note)
    checksums.check(join(open_folder(Store.at(folder / expert))))
    if tensors.factors:
        file = folder / file_for("adapter", family, expert)
        write_lora(file, "adapter", family, expert, tensors.factors, record)
    if tensors.recipe_state:
        save_tensors(folder / f"{expert}.recipe.safetensors", tensors.recipe_state.items())
    write_side_files(folder, family, expert, record, tensors.branch, tensors.folds)
    return record


def _write_untrained_parts(
    folder: Path, family: Family, record: Record, read_expert: Callable[[str], ExpertTensors] | None
) -> None:
    """Add all of the encoders and untrained experts, or else warn and add none.

    A run on encoded data may have no encoders, or no room for them, and must still be saved.
    """
    (scratch := folder / ".rest").mkdir()
    try:
        for expert in family.experts():
            if read_expert and expert not in record.models:
                family.check_files(experts=[expert])
                _write_expert(scratch, family, expert, record, read_expert(expert))
        family.save_encoders(scratch)
        for part in scratch.iterdir():
            part.rename(folder / part.name)
    except (UserError, OSError) as error:
        warn(f"the export has only what trained, and is not a whole pipeline: {error}")
    shutil.rmtree(scratch)


def keep_base(folder: RunFolder, config: Config, start: StartPoint) -> StartPoint:
    """Copy the frozen weights of each `init_from` into the run, as dense exports.

    Checkpoints leave those weights out, and the run that they came from may replace or prune them.
    """
    family = config.model
    for role, weights in start.roles.items():
        if keeper_of(config, role) == role:
            role_family = config.role(role).model
            _copy_experts(weights, family.experts(), role_family, folder.store / folder_for(role))
    checkpointed = [] if config.trainable.lora else family.trained_experts()
    frozen = [expert for expert in family.experts() if expert not in checkpointed]
    out = folder.store / BASE
    if start.weights is None or not _copy_experts(start.weights, frozen, family, out):
        return start
    if not checkpointed:  # the export reads it again
        start = replace(start, weights=start.weights.with_copy(out))
    return replace(start, base=out.location)


def _copy_experts(initial: SavedModel, wanted: Iterable[str], family: Family, out: Store) -> bool:
    """Copy those of the wanted experts that `initial` has, and return whether it has any."""
    experts = list(filter(initial.has, wanted))
    if experts and initial.record and not initial.is_at(out):
        models = {expert: config_of(family.build(expert)) for expert in experts}
        record = replace(initial.record, models=models, base=None, base_digests={})
        record = replace(record, layout="diffusers", packed_layers=0, branches={}, files={})
        with out.replacing(IN_EXPORT) as scratch:
            for expert in experts:
                state = initial.learned(expert) | initial.weight_scales(expert)
                beside = initial.branch(expert), initial.folds(expert)
                weights = lazily(family.completed(expert, initial.read(expert)))
                tensors = ExpertTensors(weights, {}, state, *beside)
                record = _write_expert(scratch, family, expert, record, tensors)
            (scratch / IN_EXPORT).write_bytes(record.dumps())
    return bool(experts)
