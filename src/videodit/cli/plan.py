"""Say what a run needs before it starts: sizes, FLOPs and memory. It loads no weights."""

import json
import math
from argparse import ArgumentParser, ArgumentTypeError, Namespace
from contextlib import suppress
from pathlib import Path

import videodit
from videodit.cli.arguments import add_config_dir, add_overrides, overrides_of
from videodit.core.errors import UserError

EXAMPLES = """\
  videodit plan model.variant=t2v-1.3b precision=nvfp4_qat --gpu H100
  videodit plan experiment=wan_t2v_14b trainer.devices=8 data.train=encoded/ --gpu-memory 80
  videodit plan experiment=lora_wan_14b --gpu RTX4090 --host-memory 32
  videodit plan model.variant=t2v-14b data.height=480 data.width=832 --quantize standard
"""
_MARK = '\n  "gpu_bytes": '
"""A line of an earlier `--json` file, which may be replaced."""


def add_arguments(parser: ArgumentParser) -> None:
    add_overrides(parser)
    parser.add_argument(
        "--gpu-memory",
        type=_gib,
        metavar="GIB",
        help="say whether it fits such a GPU, and what would; default: this machine's, if any",
    )
    parser.add_argument(
        "--host-memory", type=_gib, metavar="GIB", help="the same for each node's own memory"
    )
    parser.add_argument(
        "--gpu", metavar="NAME", help="such as H100: take its memory, and estimate the time"
    )
    parser.add_argument(
        "--quantize",
        choices=["quick", "standard", "thorough"],
        help="plan `videodit quantize`, and no run",
    )
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write the figures here")
    add_config_dir(parser)


def run(options: Namespace) -> None:
    config = videodit.compose(overrides := overrides_of(options))
    gib, on_gpu = options.gpu_memory, config.trainer.accelerator != "cpu"
    if (gpu := options.gpu) and gpu[0].isdigit():  # `--gpu 24` is short for `--gpu-memory 24`
        with suppress(ArgumentTypeError):
            gib, gpu = _gib(gpu), None
    if (gib or gpu) and not on_gpu:
        flag = "--gpu-memory" if gib else "--gpu"
        raise UserError(f"{flag} has no effect with trainer.accelerator=cpu: remove one")

    from videodit.files import outputs

    if options.json:
        outputs.check_file(options.json, _MARK)

    import torch

    from videodit.core.device import host_memory
    from videodit.planning.estimate import Workload
    from videodit.planning.flops import GPU_GIB
    from videodit.planning.report import plan
    from videodit.training.preflight import meta_models_of

    host = options.host_memory
    if gpu:
        known = {name.lower().replace(" ", ""): name for name in GPU_GIB}
        if (gpu := known.get(gpu.lower().replace(" ", ""))) is None:
            raise UserError(f"--gpu {options.gpu} is not known: use one of {', '.join(GPU_GIB)}")
        gib = gib or GPU_GIB[gpu]
    if gib is None and on_gpu and torch.cuda.is_available():
        gpu = torch.cuda.get_device_name(0)
        gib = round(torch.cuda.get_device_properties(0).total_memory / 2**30, 1)
        host = host or round(host_memory() / 2**30, 1)
    if options.quantize:
        from videodit.ptq.plan import plan_quantizing

        summary = plan_quantizing(config, options.quantize, gib, gpu, host)
    else:
        config, workload = Workload.of(config)
        meta_models_of(config)  # which checks it
        summary = plan(config, workload, overrides, gib, gpu, host)
    if options.json:
        outputs.write_text(options.json, json.dumps(summary, indent=2), _MARK)


def _gib(text: str) -> float:
    try:
        size = float(text.lower().removesuffix("b").removesuffix("i").removesuffix("g"))
    except ValueError:
        size = 0
    if not 0 < size < math.inf:
        raise ArgumentTypeError(f"{text} is not a size in GiB, such as 24")
    return size
