"""`videodit export`, and the one choice between packing a model and calibrating it first."""

import torch

from videodit.cluster.world import World
from videodit.core.console import console
from videodit.core.errors import UserError
from videodit.export.engines import ENGINE_FORMATS
from videodit.export.formats import ExportOptions, as_packed, dtype_of, export
from videodit.files.store import Store
from videodit.inference.model import ServedModel
from videodit.ptq.quantize import quantize
from videodit.ptq.settings import QuantizeOptions
from videodit.quant.conversions import for_calibration
from videodit.runs.record import Record
from videodit.runs.saved import SavedModel


def calibrates(saved: SavedModel, options: ExportOptions) -> bool:
    """Return whether an export would round dense weights to FP4, and so calibrates them.

    Weights that trained under their quantizer, or whose codes are chosen, are packed as they are.
    """
    record = saved.record
    if options.nearest or options.format in ("diffusers", "lora"):
        return False
    if saved.is_packed or (record and record.calibration):
        return False
    packed, _ = as_packed(saved, options.format)
    is_trained = record and packed.in_trained_precision and not record.is_only_rounded
    if is_trained or not (recipe := packed.config.precision).keeps_calibrated_scales:
        return False
    return for_calibration(recipe, "nvfp4") == recipe  # not with unit scales, or a user's Gemm


def export_model(
    model: ServedModel, out: Store, options: ExportOptions, world: World | None = None
) -> Record | None:
    """Write a model, with its LoRAs, in the place of `out`, and return what plain packing wrote.

    If it calibrates, it resumes and prints as `videodit quantize` does, and returns None. Every
    rank of a `world` must call it, and they share a calibration's sampling.
    """
    saved, world = model.saved, world or World()
    if options.nearest and saved.record and saved.record.calibration:
        raise UserError(f"{saved.location} is calibrated, and keeps its codes: remove --nearest")
    if not calibrates(saved, options):
        return world.on_rank_zero(lambda: export(saved.with_adapters(model.adapters), out, options))
    if "calibration_passes" in options.model_fields_set:
        raise UserError(
            f"{saved.location} is dense, so it is calibrated, which sets its activation scales "
            "too: remove --calibration-passes, or add --nearest to round it plainly"
        )
    _, form = as_packed(saved, options.format)
    quantizing = QuantizeOptions(
        format=form,
        dtype="bf16" if dtype_of(saved.config, form, options.dtype) == torch.bfloat16 else "fp32",
        transformer_only=options.transformer_only and form in ENGINE_FORMATS,
        seeds=0,
        force=options.force,
    )
    console.print(
        f"{saved.location} is dense, so it is calibrated first. --nearest only rounds it, which "
        "is far faster and loses more."
    )
    quantize(model, out, quantizing, world)
    return None
