"""Say what a run needs before it starts: sizes, FLOPs and memory. It loads no weights."""

import json
import math
from argparse import ArgumentParser, ArgumentTypeError, Namespace
from pathlib import Path

import videodit
from videodit.cli.arguments import add_config_dir, add_overrides, check_writable, overrides_of
from videodit.core.errors import UserError
from videodit.core.storage import write_text

EXAMPLES = """\
  videodit plan model.variant=t2v-1.3b precision=nvfp4_qat
  videodit plan experiment=wan_t2v_14b trainer.devices=8 data.train=encoded/ --gpu-memory 80
  videodit plan model.variant=t2v-14b adapter=lora data.height=480 data.width=832 --gpu-memory 24
"""


def add_arguments(parser: ArgumentParser) -> None:
    add_overrides(parser)
    parser.add_argument(
        "--gpu-memory",
        type=_gib,
        metavar="GIB",
        help="say whether it fits such a GPU, and what would; default: this machine's, if any",
    )
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write the figures here")
    add_config_dir(parser)


def run(options: Namespace) -> None:
    config = videodit.compose(overrides := overrides_of(options))
    gib, on_gpu = options.gpu_memory, config.trainer.accelerator != "cpu"
    if gib and not on_gpu:
        raise UserError("--gpu-memory has no effect with trainer.accelerator=cpu: remove one")
    if options.json:
        check_writable(options.json)

    import torch

    from videodit.planning.report import plan

    if gib is None and on_gpu and torch.cuda.is_available():
        gib = round(torch.cuda.get_device_properties(0).total_memory / 2**30, 1)
    summary = plan(config, overrides, gib)
    if options.json:
        write_text(options.json, json.dumps(summary, indent=2))


def _gib(text: str) -> float:
    try:
        size = float(text.lower().removesuffix("b").removesuffix("i").removesuffix("g"))
    except ValueError:
        size = 0
    if not 0 < size < math.inf:
        raise ArgumentTypeError(f"{text} is no size in GiB, such as 24")
    return size
