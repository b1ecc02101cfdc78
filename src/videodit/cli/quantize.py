"""Calibrate a model on its own samples, and write it packed, with a report in OUT-report."""

import re
from argparse import ArgumentParser, ArgumentTypeError, Namespace
from pathlib import Path

from videodit.cli.arguments import add_lora, add_source, checked_location, positive
from videodit.core import signals
from videodit.core.errors import UserError

EXAMPLES = """\
  videodit quantize runs/my-run packed/
  videodit quantize t2v-1.3b packed/ --prompts prompts.txt --lora style.safetensors:0.8
  videodit quantize t2v-14b packed/ --effort quick --size 10GB --format comfyui
  videodit quantize i2v-a14b packed/ data.val=clips/ validation.steps=20
"""
_UNITS = {"K": 10**3, "M": 10**6, "G": 10**9}


def add_arguments(parser: ArgumentParser) -> None:
    add_source(parser, then=("out", "OUT", "a new folder"))
    add = parser.add_argument
    add("--prompts", type=Path, metavar="FILE", help="one on each line; default: a varied list")
    add("--to", choices=["nvfp4", "fp8", "int8"], default="nvfp4", help="default: nvfp4")
    formats = ["nvfp4", "modelopt", "comfyui"]
    add("--format", choices=formats, help="as in export; default: nvfp4, or for int8 comfyui")
    add("--effort", choices=["quick", "thorough"], default="thorough", help="default: thorough")
    add("--samples", type=positive, metavar="N", help="videos to calibrate on; default: 8 or 24")
    add("--size", type=_size, help="such as 9.5GB: spare the costliest layers until it is reached")
    add("--dtype", choices=["bf16", "fp32"], default="bf16", help="of matrices that are not packed")
    add_lora(parser)
    add(
        "--seeds",
        type=int,
        choices=range(17),
        default=3,
        metavar="N",
        help="of the report; 0 is none",
    )
    add("--offload", action="store_true", help="hold one block at a time, even if all would fit")
    add("--force", action="store_true", help="replace an export or report that is there")
    add("--check", action="store_true", help="check the arguments and the model, and stop")


def run(options: Namespace) -> None:
    if options.out.endswith(".safetensors"):
        raise UserError(f"quantize writes a folder: name one, not {options.out}")
    with signals.catching(signals.REQUEUEING):  # from the start, or one would end the process
        _run(options)


def _run(options: Namespace) -> None:
    import torch

    from videodit.cluster.preemption import conclude
    from videodit.cluster.world import World
    from videodit.files.store import Store
    from videodit.inference.model import adapter_files
    from videodit.inference.prompts import prompt_texts
    from videodit.ptq.quantize import QuantizeOptions, check_quantizing
    from videodit.ptq.report import quantize_with_report
    from videodit.runs.saved import SavedModel

    out = Store.at(checked_location(options.out))
    adapters = adapter_files(options.lora)
    saved = SavedModel.open(options.source, options.overrides, not options.no_ema)
    saved = saved.with_trigger_of(adapters)
    chosen = QuantizeOptions(
        prompts=prompt_texts(options.prompts, saved.config.data.trigger),
        to=options.to,
        form=options.format or ("comfyui" if options.to == "int8" else "nvfp4"),
        effort=options.effort,
        samples=options.samples,
        size=options.size,
        adapters=adapters,
        dtype=torch.bfloat16 if options.dtype == "bf16" else torch.float32,
        offload=options.offload,
        accelerator=options.accelerator,
        force=options.force,
    )
    if options.check:
        check_quantizing(saved, out, chosen, reports=options.seeds > 0)
        return
    try:
        quantize_with_report(saved, out, chosen, options.seeds)
    except signals.Stopped as stop:  # every finished part is on disk already
        raise conclude(stop.cause, saved.config.slurm.requeue, World()) from None


def _size(text: str) -> int:
    if not (match := re.fullmatch(r"(\d+\.?\d*) ?([KMG])B", text.upper())):
        raise ArgumentTypeError(f"{text} is not a size such as 9.5GB or 800MB")
    return round(float(match[1]) * _UNITS[match[2]])
