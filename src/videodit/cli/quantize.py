"""Calibrate a model on its own samples, and write it packed, with a report in OUT-report."""

from argparse import ArgumentParser, Namespace
from pathlib import Path

from videodit.cli.arguments import add_lora, add_source, flags, load_source, positive
from videodit.core import signals

EXAMPLES = """\
  videodit quantize runs/my-run packed/
  videodit quantize t2v-1.3b packed/ --prompts prompts.txt --lora style.safetensors:0.8
  videodit quantize t2v-14b packed/ --effort quick --size 10GB --format comfyui
  videodit quantize i2v-a14b packed/ data.val=clips/ validation.steps=20
"""


def add_arguments(parser: ArgumentParser) -> None:
    add_source(parser, then=("out", "OUT", "a new folder, or for comfyui a NAME.safetensors"))
    add = parser.add_argument
    add("--prompts", type=Path, metavar="FILE", help="one on each line; default: a varied list")
    add("--to", choices=["nvfp4", "fp8", "int8"], help="default: nvfp4")
    formats = ["nvfp4", "modelopt", "vllm-omni", "comfyui"]
    add("--format", choices=formats, help="as in export; default: nvfp4, or for int8 comfyui")
    add("--effort", choices=["quick", "standard", "thorough"], help="default: standard")
    add(
        "--samples", type=positive, metavar="N", help="videos to calibrate on; default: 8, 32 or 64"
    )
    add("--rank", type=positive, metavar="N", help="of a low-rank branch, shipped as a LoRA")
    add("--size", help="such as 9.5GB: spare the costliest layers until it is reached")
    add("--dtype", choices=["bf16", "fp32"], help="of matrices that are not packed")
    add_lora(parser)
    add(
        "--seeds",
        type=int,
        metavar="N",
        help="of the report, at most 16; 0 is none; default: 1 to 3",
    )
    add("--devices", type=positive, metavar="N", help="default: every GPU")
    add("--offload", action="store_true", help="hold one block at a time, even if all would fit")
    add("--force", action="store_true", help="replace an export or report that is there")
    add("--check", action="store_true", help="check the arguments, print the plan, and stop")
    add("--ignore-plan", action="store_true", help="start even if the plan says it does not fit")


def run(options: Namespace) -> None:
    given = flags(options, "prompts", "to", "format", "effort", "samples", "size", "dtype")
    given |= flags(options, "rank", "seeds", "force", "check", "ignore_plan")
    with signals.catching(signals.REQUEUEING):  # from the start, or one would end the process
        load_source(options).quantize(options.out, devices=options.devices or "auto", **given)
