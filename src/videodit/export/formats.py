"""`videodit export`: a saved model in the format that another tool loads.

The weights come from a `SavedModel`, and go to `export.dense` or `export.packed`.
"""

from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, Literal

import torch
from pydantic import PositiveInt

from videodit.assembly import meta_model
from videodit.config.serving import method_traits
from videodit.config.specs import Config
from videodit.core.console import console, counted, print_rows, warn
from videodit.core.device import Accelerator, Compute
from videodit.core.errors import Damaged, UserError
from videodit.core.spec import Spec
from videodit.export.adapters import export_adapters
from videodit.export.dense import (
    DTYPES,
    ExpertTensors,
    complete_pipeline,
    default_dtype,
    write_dense,
)
from videodit.export.diffusers import config_of
from videodit.export.engines import ENGINE_FORMATS, check_served, engine_index
from videodit.export.model_card import branch_rows, single_file_usage, write_card
from videodit.export.packed import PackedFormat, Packing, as_served, for_engines, write_packed
from videodit.export.side_files import with_side_files
from videodit.export.workflow import WORKFLOW, workflow_file, workflow_of
from videodit.files.inventory import has_mark
from videodit.files.store import ObjectStore, Store
from videodit.files.tensor_files import read_header
from videodit.inference.activation_scales import PASSES, ActivationMeter
from videodit.lora.files import SETTINGS
from videodit.models.family import file_for
from videodit.models.workflow import VIDEO_PREFIX
from videodit.quant.conversions import for_export, without_rounding
from videodit.quant.storage import values_of
from videodit.runs.checkpoints import step_folders
from videodit.runs.folder import METRICS
from videodit.runs.published import write_record
from videodit.runs.record import ADAPTERS, BASE, FILE_MARK, IN_EXPORT, IN_FILE, Record
from videodit.runs.saved import SavedModel
from videodit.runs.side_files import DEFAULT_STEM, ID, branch_file, folds_file, packed_stem

Format = Literal["diffusers", "lora"] | PackedFormat


class ExportOptions(Spec):
    """The flags of `videodit export`, and the keyword arguments of `Model.export`."""

    format: Literal["diffusers", "lora", PackedFormat] = "diffusers"
    dtype: Literal["bf16", "fp32"] | None = None
    """The dtype of the matrices that are not quantized. None is the `default_dtype`."""
    transformer_only: bool = False
    calibration_passes: PositiveInt = PASSES
    """How many forward passes of each expert calibrate its activation scales."""
    nearest: bool = False
    """Whether a dense model is only rounded to FP4, which `ptq.export` otherwise calibrates."""
    accelerator: Accelerator = "auto"
    force: bool = False
    """Whether an earlier export may be replaced."""

    def check_all_are_used(self) -> None:
        """Raise UserError if an option was given that the format has no use for."""
        form, has_passes = self.format, "calibration_passes" in self.model_fields_set
        unused = {
            "--dtype": self.dtype and form == "lora",
            "--transformer-only": self.transformer_only
            and form not in ("diffusers", *ENGINE_FORMATS),
            "--nearest": self.nearest and form in ("diffusers", "lora"),
            "--calibration-passes": has_passes and form in ("diffusers", "lora"),
        }
        for flag, is_unused in unused.items():
            if is_unused:
                raise UserError(f"{flag} has no effect on --format {form}: remove it")


def export(
    saved: SavedModel, out: Store, options: ExportOptions, meter: ActivationMeter | None = None
) -> Record:
    """Write `saved` in the place of `out`, which for `comfyui` and `lora` may name a file.

    A caller that has measured this model already gives its `meter`, to save loading it again.
    """
    form, whole = options.format, not options.transformer_only
    check = partial(check_destination, saved, out, form, options.force)
    check()
    if form not in ("diffusers", "lora"):
        saved, form = as_packed(saved, form)
    if form == "diffusers" or not saved.in_trained_precision:
        saved.check_can_be_unpacked()
    if form == "diffusers" and saved.has_branch:  # its sum with the codes is on no grid
        saved = saved.with_precision(without_rounding(saved.config.precision))
    dtype = dtype_of(saved.config, form, options.dtype)
    packing = None if form == "diffusers" or form == "lora" else Packing(saved, form, dtype)
    record = _export_record(saved, form, packing)
    if record.packed_layers:
        _check_rounding(saved, record)
    is_file = out.name.endswith(".safetensors")
    if is_file and form not in ("comfyui", "lora"):
        raise UserError(f"--format {form} writes a folder: name one in place of {out.name}")
    caveats = list(packing.caveats()) if packing else []
    check_served(served := as_served(saved.config, form, bool(record.branches)))
    for caveat in caveats:
        warn(caveat)
    if sparse := saved.config.model.sparse_attention():
        warn(
            f"this model needs sparse attention at a sparsity of {sparse.share:g}, which diffusers "
            "and ComfyUI lack: serve it with videodit, FastVideo or SGLang"
        )
    if is_file:
        writing = out.parent.adding(out.name, lambda file: _is_export(Store.at(file)), check)
    else:
        writing = out.replacing(IN_EXPORT, check)
    saved.keep_record_in(out.parent)
    with saved.held(), writing as folder:
        if form == "diffusers":
            read_expert = partial(_dense_tensors, saved)
            write_dense(folder, saved.config, record, read_expert, whole, dtype)
            return record
        usage, absent = None, list[str]()
        stem = out.name.removesuffix(".safetensors") if is_file else None
        if packing is None:
            caveats = export_adapters(folder, saved, record, stem)
        else:
            compute = Compute.resolve(options.accelerator, saved.config.precision.compute_dtype)
            meter = meter or ActivationMeter(saved, compute, options.calibration_passes)
            input_amax = meter.scales(packing.static_inputs)
            del meter  # and with it the model and the encoders
            stem = stem or DEFAULT_STEM
            write_packed(folder, packing, record, input_amax, stem)
            if form == "comfyui":
                usage = single_file_usage(saved.config, record, stem, packing.comfyui_formats())
                if workflow := workflow_of(saved.config, stem, bool(record.branches)):
                    (folder / workflow_file(stem)).write_text(workflow, encoding="utf-8")
        if form in ENGINE_FORMATS:
            index = engine_index(served)
            absent = complete_pipeline(folder, saved.config, record, None, whole, index)
        if not is_file:
            write_card(folder, served, record, absent, usage, caveats)
            write_record(folder, record)
    if is_file and usage:  # which has no card
        console.print(usage)
    return record


def dtype_of(config: Config, form: Format, given: str | None) -> torch.dtype:
    """Return the dtype of the matrices that an export does not quantize."""
    makers_dtype = config.model.single_file.dtype if form == "comfyui" else None
    return DTYPES[given] if given else makers_dtype or default_dtype(config)


def print_export(saved: SavedModel, out: Store, form: Format, record: Record) -> None:
    """Print what `export` has written."""
    layers = counted(sum(map(len, record.quantized_layers.values())), "quantized layer")
    recipe = record.config["precision"]["_target_"].rpartition(".")[2]
    after = ", after training (PTQ)" if record.post_training else ""
    if record.is_calibrated:
        after = ", calibrated"
    packed = record.packed_layers
    stored = f"{counted(packed, 'layer')} packed" if packed else "not packed"
    rows = [("from", saved.describe()), ("precision", f"{recipe}, {layers}{after}")]
    rows += [("format", f"{form}, {stored}, and read back equal"), ("export", str(out))]
    if record.branches and out.name.endswith(".safetensors"):
        rows[-1] = ("export", str(places_of(out, saved)[0]))
    rows += branch_rows(saved.config.model, record, out)
    if packed and record.post_training and not record.calibration:
        rows.append(("", "these weights were rounded to nearest: `videodit quantize` loses less"))
    print_rows(f"Exported step {record.step}", rows)


def _check_rounding(saved: SavedModel, record: Record) -> None:
    """Raise UserError if packing would undo what the model learned, or what calibration chose."""
    if any(record.rounded_layers.values()):
        raise UserError(
            f"{saved.location} trained an adapter beside a base in "
            f"{record.config['adapter']['base']}, and rounding their sum would erase most of what "
            "it learned: use --format lora or diffusers, or train with precision=nvfp4_qat"
        )
    keeps_codes = saved.in_trained_precision if saved.is_packed else saved.has_own_codes
    if record.calibration and not keeps_codes:
        raise UserError(
            f"{saved.location} was calibrated for its own precision, and another would round it a "
            "second time: export it in that precision, or quantize the dense model anew"
        )


def as_packed(saved: SavedModel, asked_for: str) -> tuple[SavedModel, Any]:
    """Return the model as it will be packed, which may round a dense one, and the format."""
    recipe, form = for_export(saved.config.precision, asked_for)
    if recipe is not saved.config.precision:
        saved = saved.with_precision(recipe)
    is_rounded_here = not (saved.is_packed or (saved.record and saved.in_trained_precision))
    if form in ENGINE_FORMATS and is_rounded_here and not saved.has_own_codes:
        return saved.with_precision(for_engines(recipe, saved.config.model)), form
    return saved, form


def places_of(out: Store, saved: SavedModel) -> list[Store]:
    """Return what an export to `out` writes: that folder, or each expert's files, weights first."""
    if not out.name.endswith(".safetensors"):
        return [out]
    family, experts = saved.config.model, saved.config.model.experts()
    stem = packed_stem(out.name.removesuffix(".safetensors"), saved.has_branch)
    names = [file_for(stem, family, expert) for expert in experts]
    names += [branch_file("comfyui", family, e, stem) for e in experts if saved.has_branch]
    names += [folds_file(family, expert, stem) for expert in experts if saved.folds(expert)]
    names += [workflow_file(stem)] if workflow_of(saved.config, stem, False) else []
    return [out.parent / name for name in names]


def check_destination(saved: SavedModel, out: Store, form: Format, force: bool) -> None:
    """Raise UserError unless `out` may be written.

    Even with `force`, only an export is replaced, and never one that a model or a run needs.
    """
    places, family = places_of(out, saved), saved.config.model
    if form == "lora":
        places = [place for place in places if not place.name.endswith(WORKFLOW)]
    if out.name.endswith(".safetensors"):  # calibration may yet give it a branch and folds
        stem = packed_stem(out.name.removesuffix(".safetensors"), has_branch=True)
        for expert in family.experts():
            places += [out.parent / file_for(stem, family, expert)]
            places += [out.parent / folds_file(family, expert, stem)]
    if any(place.holds(Store.at(needed)) for place in places for needed in saved.depends_on()):
        raise UserError(f"{out} holds weights that {saved.location} needs: choose another place")
    for place in places:
        if not place.is_empty() and not (force and _is_export(place)):
            fix = "choose another, or add --force" if _is_export(place) else "choose another"
            raise UserError(f"{place} exists and is not an empty folder: {fix}")
    if _belongs_to_a_run(out, saved, form):
        raise UserError(f"{out} belongs to that run: choose another place")


def _is_export(place: Store) -> bool:
    if not place.is_file():
        return place.size(IN_EXPORT) is not None
    if place.name.endswith(WORKFLOW):
        return VIDEO_PREFIX.encode() in (place.parent.read(place.name) or b"")
    with suppress(Damaged):
        metadata = read_header(place.parent, place.name).metadata
        is_lone_lora = SETTINGS in metadata and place.parent.size(IN_EXPORT) is None
        return IN_FILE in metadata or ID in metadata or is_lone_lora
    return has_mark(Path(place.location), FILE_MARK)


def _belongs_to_a_run(out: Store, saved: SavedModel, form: Format) -> bool:
    """Return whether a run keeps weights there. Only its own newest may replace its export."""
    if not isinstance(out, ObjectStore):
        out = Store(str(Path(out.location).resolve()))
    if out.parent.name in ("checkpoints", ADAPTERS):
        return out.parent.parent.size(METRICS) is not None
    if out.name.partition("-")[0] != BASE and out.name != "export":
        return False
    if out.parent.size(METRICS) is None:
        return False
    if out.name != "export" or form != "diffusers" or not saved.is_checkpoint_in(out.parent):
        return True
    steps = list(step_folders(out.parent / "checkpoints"))
    if record := Record.load_if_whole(out, IN_EXPORT):
        steps.append(record.step)
    return saved.record is None or saved.record.step < max(steps)


def _export_record(saved: SavedModel, form: Format, packing: Packing | None) -> Record:
    """Return the export's `videodit.json`: the run's record, with what this export changes."""
    config, family = saved.config, saved.config.model
    record = saved.record or Record(0, 0, {}, {}, [])
    # Only the dense export can do without an expert that did not train.
    has_run = saved.record is not None and not saved.merged_files
    trained_only = form in ("diffusers", "lora") and has_run
    experts = family.trained_experts() if trained_only else list(family.experts())
    meta_models = {expert: meta_model(family, config.precision, expert) for expert in experts}
    layers = {expert: list(prepared) for expert, (_, prepared) in meta_models.items()}
    as_trained = saved.record is not None and saved.in_trained_precision
    packed = sum(len(packing.layers(expert)) for expert in experts) if packing else 0
    has_folds = bool(record.calibration) and form != "lora" and not saved.lacks_folds
    record = replace(record, branches={}, folds=dict.fromkeys(experts if has_folds else (), ""))
    for expert in experts:
        branch = saved.branch(expert) if packing else {}
        record = with_side_files(record, expert, branch, saved.folds(expert) if has_folds else {})
    return replace(
        record,
        config=saved.settings(),
        method_traits=method_traits(config.method),
        models={expert: config_of(model) for expert, (model, _) in meta_models.items()},
        quantized_layers=layers,
        layout=packing.layout if packing else form,
        format=form,
        packed_layers=packed,
        post_training=(record.is_only_rounded or not as_trained) and any(layers.values()),
        scores=record.scores if as_trained else {},
        base_ids=saved.base_ids(),
        files={},
    )


def _dense_tensors(saved: SavedModel, expert: str) -> ExpertTensors:
    weights = saved.merged_weights((), expert) if saved.has_branch else saved.weights(expert)
    dense = {name: partial(lambda name: values_of(weights[name]()), name) for name in weights}
    state = saved.recipe_state(expert) | saved.weight_scales(expert)
    folds = {} if saved.lacks_folds else saved.folds(expert)
    return ExpertTensors(dense, saved.factors(expert), state, folds=folds)
