"""`videodit export`: a saved model in the format that another tool loads."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

import torch

from videodit.assembly import outline
from videodit.core.console import warn
from videodit.core.device import Accelerator, Compute
from videodit.core.errors import UserError
from videodit.export.diffusers import config_of, write_config
from videodit.export.layouts import Layout, values_of
from videodit.export.ledger import Ledger
from videodit.lora.files import read_adapter, write_adapter
from videodit.lora.layer import DOWN, UP
from videodit.quant import FP8, NVFP4QAT
from videodit.quant.attention_qat import with_nvfp4_linears
from videodit.runs.card import write_card
from videodit.runs.export import Expert, file_for, write_dense
from videodit.runs.folder import METRICS
from videodit.runs.record import IN_EXPORT, Record
from videodit.runs.store import Store
from videodit.runs.weights import BASE
from videodit.serving.calibration import PASSES, served_scales
from videodit.serving.packing import Packer, narrowed, packable
from videodit.serving.saved import COMFYUI_STEM, PACKED_FILE, Saved

Format = Literal["diffusers", "nvfp4", "comfyui", "lora"]
_LAYOUTS = {"diffusers": "diffusers", "nvfp4": "modelopt", "comfyui": "comfyui", "lora": "lora"}


@dataclass(frozen=True)
class Options:
    dtype: torch.dtype = torch.float32
    """Of the matrices that are not quantized."""
    whole_pipeline: bool = True
    passes: int = PASSES
    accelerator: Accelerator = "auto"


def export(saved: Saved, out: Store, form: Format, options: Options = Options()) -> Record:
    """It replaces `out`, which for `comfyui` may be the name of a file."""
    if form == "nvfp4" and not isinstance(recipe := saved.config.precision, NVFP4QAT | FP8):
        saved = saved.under(with_nvfp4_linears(recipe))
    record = _record(saved, form)
    if record.packed_layers and any(record.rounded_layers.values()):
        raise UserError(
            f"{saved.location} trained an adapter beside a base in "
            f"{record.config['adapter']['base']}, and rounding their sum would erase most of what "
            "it learned: use --format lora or diffusers, or train with precision=nvfp4_qat"
        )
    is_file = out.name.endswith(".safetensors")
    if is_file and form != "comfyui":
        raise UserError(f"--format {form} writes a folder: name one in place of {out.name}")
    with out.parent.adding() if is_file else out.replacing(IN_EXPORT) as folder:
        folder.mkdir(exist_ok=True)
        if form == "diffusers":
            _write_pipeline(folder, saved, record, options)
            return record
        if form == "lora":
            _write_adapters(folder, saved)
        else:
            stem = out.name.removesuffix(".safetensors") if is_file else COMFYUI_STEM
            _write_packed(folder, saved, record, options, stem)
        if not is_file:
            write_card(folder, saved.config, record)
            (folder / IN_EXPORT).write_bytes(record.dumps())
    return record


def check_destination(saved: Saved, out: Store, form: Format, force: bool) -> None:
    """Even with `force`, only an export is replaced, and never one that a model or run needs."""
    places = [out]
    if out.name.endswith(".safetensors"):
        stem, family = out.name.removesuffix(".safetensors"), saved.config.model
        places = [out.parent / file_for(stem, family, expert) for expert in family.experts()]
        if (taken := [file for file in places if file.is_file()]) and not force:
            raise UserError(f"{taken[0]} exists: choose another name, or add --force")
    elif out.names() or out.is_file():
        is_export = Record.load(out, IN_EXPORT) is not None
        if not (force and is_export):
            fix = "choose another" + ", or add --force" * is_export
            raise UserError(f"{out} exists and is not an empty folder: {fix}")
    if any(place.holds(Store.at(needed)) for place in places for needed in saved.depends_on()):
        raise UserError(f"{out} holds weights that {saved.location} needs: choose another place")
    is_the_runs = out.name.partition("-")[0] == BASE or (
        out.name == "export" and form != "diffusers"
    )
    if is_the_runs and out.parent.size(METRICS) is not None:
        raise UserError(f"{out} belongs to that run: choose another place")


def _record(saved: Saved, form: Format) -> Record:
    config, family = saved.config, saved.config.model
    record = saved.record or Record(0, 0, {}, {}, [])
    # Only the dense export can do without an expert that did not train.
    trained_only = form in ("diffusers", "lora") and saved.record is not None
    experts = family.trained_experts() if trained_only else list(family.experts())
    outlines = {expert: outline(family, config.precision, expert) for expert in experts}
    layers = {expert: list(prepared) for expert, (_, prepared) in outlines.items()}
    is_foreign = saved.record is None or not saved.recipe_is_its_own
    packed = sum(len(packable(saved, e)) for e in experts) if form in ("nvfp4", "comfyui") else 0
    return replace(
        record,
        config=saved.settings(),
        models={expert: config_of(model) for expert, (model, _) in outlines.items()},
        quantized_layers=layers,
        layout=_LAYOUTS[form],
        packed_layers=packed,
        post_training=record.post_training or (is_foreign and any(layers.values())),
        scores={} if is_foreign else record.scores,
    )


def _write_pipeline(folder: Path, saved: Saved, record: Record, options: Options) -> None:
    def expert(name: str) -> Expert:
        lazy = saved.weights(name).items()
        weights = ((key, narrowed(key, values_of(read()), options.dtype)) for key, read in lazy)
        return Expert(weights, saved.factors(name), saved.recipe_state(name))

    write_dense(folder, saved.config, record, expert, options.whole_pipeline)


def _write_packed(folder: Path, saved: Saved, record: Record, options: Options, stem: str) -> None:
    compute = Compute.resolve(options.accelerator, saved.config.precision.compute_dtype)
    scales = served_scales(saved, compute, options.passes)
    layout: Layout = "comfyui" if record.layout == "comfyui" else "modelopt"
    if layout == "modelopt" and getattr(saved.config.precision, "weight_only", False):
        warn("this layout cannot say weight_only: on Blackwell, diffusers quantizes the inputs too")
    packer = Packer(saved, record, layout, options.dtype)
    for expert, settings in record.models.items():
        file = folder / file_for(stem, saved.config.model, expert)
        if layout == "modelopt":
            write_config(folder / expert, settings)
            file = folder / expert / PACKED_FILE
        packer.write(file, expert, scales.get(expert, {}))


def _write_adapters(folder: Path, saved: Saved) -> None:
    family, tuning = saved.config.model, saved.config.tuning
    if not any(by_expert := {e: f for e in family.experts() if (f := saved.factors(e))}):
        raise UserError(
            f"{saved.location} has no adapter: train with adapter=lora, or use another --format"
        )
    if tuning.untrained_base or (tuning.lora and tuning.lora.also_train):
        warn("other weights trained beside the adapter, and only --format diffusers has those")
    for expert, factors in by_expert.items():
        shapes = {name: p.shape for name, p in family.build(expert).named_parameters()}
        for stem in ("adapter", "comfyui"):
            file, ledger = folder / file_for(stem, family, expert), Ledger()
            rename = family.original_name if stem == "comfyui" else None
            write_adapter(file, dict(ledger.expecting(factors.items())), rename)
            changes = read_adapter(file, family.adapted_name, shapes).by_tensor.items()
            ledger.check(
                (name.removesuffix(".weight") + suffix, factor)
                for name, change in changes
                for suffix, factor in [(DOWN, change.down), (UP, change.up)]
                if factor is not None
            )
