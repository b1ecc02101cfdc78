"""Write a run's model as another tool loads it, and check it by reading it back."""

from argparse import ArgumentParser, Namespace

from videodit.cli.arguments import add_source, checked_location, positive
from videodit.core.errors import UserError

EXAMPLES = """\
  videodit export runs/my-run exported/
  videodit export runs/my-run packed/ --format nvfp4
  videodit export runs/my-run served/ --format modelopt
  videodit export runs/my-run my-model.safetensors --format comfyui
  videodit export runs/dense packed/ --format nvfp4 precision=nvfp4_qat precision.layers=ffn
  videodit export s3://bucket/my-run/checkpoints/step-000500 adapter/ --format lora
"""


def add_arguments(parser: ArgumentParser) -> None:
    add_source(
        parser, then=("out", "OUT", "a new folder; for comfyui and lora, also NAME.safetensors")
    )
    formats = ["diffusers", "nvfp4", "modelopt", "comfyui", "lora"]
    parser.add_argument("--format", choices=formats, default=formats[0], help="default: diffusers")
    parser.add_argument(
        "--dtype",
        choices=["fp32", "bf16"],
        help="of matrices that are not packed; default: bf16, and fp32 for nano or an fp32 run",
    )
    parser.add_argument(
        "--transformer-only", action="store_true", help="leave the encoders out of a pipeline"
    )
    parser.add_argument(
        "--calibration-passes", type=positive, metavar="N", help="for input scales; default: 16"
    )
    parser.add_argument("--force", action="store_true", help="replace an export that is there")


def run(options: Namespace) -> None:
    form = options.format
    unused = {
        "--dtype": options.dtype and form == "lora",
        "--transformer-only": options.transformer_only and form not in ("diffusers", "modelopt"),
        "--calibration-passes": options.calibration_passes and form in ("diffusers", "lora"),
    }
    for flag, is_unused in unused.items():
        if is_unused:
            raise UserError(f"{flag} has no effect on --format {form}: remove it")

    import torch

    from videodit.core.console import counted, print_rows
    from videodit.export.formats import ExportOptions, export
    from videodit.files.store import Store
    from videodit.inference.activation_scales import PASSES
    from videodit.runs.saved import SavedModel

    out = Store.at(checked_location(options.out))
    saved = SavedModel.open(options.source, options.overrides, not options.no_ema)
    dtype = {"bf16": torch.bfloat16, "fp32": torch.float32}.get(options.dtype)
    passes = options.calibration_passes or PASSES
    whole = not options.transformer_only
    record = export(
        saved, out, form, ExportOptions(dtype, whole, passes, options.accelerator, options.force)
    )

    layers = counted(sum(map(len, record.quantized_layers.values())), "quantized layer")
    recipe = record.config["precision"]["_target_"].rpartition(".")[2]
    after = ", after training (PTQ)" if record.post_training else ""
    if record.is_calibrated:
        after = ", calibrated"
    stored = (
        f"{counted(record.packed_layers, 'layer')} packed" if record.packed_layers else "not packed"
    )
    rows = [("from", saved.describe()), ("precision", f"{recipe}, {layers}{after}")]
    rows += [("format", f"{form}, {stored}, and read back equal"), ("export", str(out))]
    if record.packed_layers and record.post_training and not record.calibration:
        rows.append(("", "these weights were rounded to nearest: `videodit quantize` loses less"))
    print_rows(f"Exported step {record.step}", rows)
