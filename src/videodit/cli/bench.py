"""Measure speed and memory beside baselines, in turns, and say which targets are met."""

import json
from argparse import ArgumentParser, Namespace
from collections.abc import Iterable
from itertools import chain
from pathlib import Path

from videodit.cli.arguments import add_accelerator, positive
from videodit.core.errors import UserError

SUITES = {
    "qat": "one block in each precision, beside dense and torchao",
    "nvfp4": "the same for nvfp4_qat alone",
    "forward": "one block's forward pass in INT8 and packed NVFP4, beside dense and torchao",
    "paired": "a guided step of one block with paired rounding, beside two passes",
    "sparse": "one block with sparse attention, beside dense; it pays from about 8,000 tokens",
    "lora": "a LoRA's step on an INT8 base, beside a dense base",
    "quantizer": "the NVFP4 quantizer, beside a copy",
    "rounding": "calibration's fused rounding, beside plain PyTorch",
    "step": "a whole training step of nano and of one block, beside a bare loop",
    "model": "one of Wan 1.3B at 81x480x832, dense and QAT; it needs a GPU of 80 GB",
    "tuned": "the same, compiled",
    "attention": "FP4 attention, beside SDPA",
    "save": "writing a checkpoint's file with checksums, beside one without",
    "startup": "help and errors, beside importing torch",
    "data": "reading and decoding",
}
_BY_DEFAULT = (
    "qat",
    "forward",
    "paired",
    "lora",
    "quantizer",
    "step",
    "attention",
    "startup",
    "data",
)
_TOKENS = (1024,)
_MARK = '[\n  {\n    "suite": '
"""How an earlier `--json` file begins, which may be replaced."""

EXAMPLES = """\
  videodit bench
  videodit bench --only nvfp4 step --tokens 1024 4096 --json bench.json
  videodit bench runs/my-run data.frames=33

suites:
""" + "".join(f"  {name:<11}{text}\n" for name, text in SUITES.items())


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument(
        "source", nargs="?", metavar="MODEL", help="time this model in each precision, and no suite"
    )
    parser.add_argument("overrides", nargs="*", metavar="KEY=VALUE", help="for that model's config")
    parser.add_argument(
        "--only",
        choices=SUITES,
        nargs="+",
        default=_BY_DEFAULT,
        metavar="SUITE",
        help=f"default: {' '.join(_BY_DEFAULT)}",
    )
    parser.add_argument("--tokens", type=positive, nargs="+", default=_TOKENS, help="default: 1024")
    parser.add_argument("--rounds", type=positive, default=9, help="timed rounds; default: 9")
    add_accelerator(parser)
    parser.add_argument("--compute-dtype", choices=["auto", "bf16", "fp32"], default="auto")
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write the results here")


def run(options: Namespace) -> None:
    from videodit.files import outputs

    if options.json:
        outputs.check_file(options.json, _MARK)
    if options.source and (options.only is not _BY_DEFAULT or options.tokens is not _TOKENS):
        raise UserError("--only and --tokens are for the suites: size a model with data.frames")

    from videodit.bench.serving import bench_saved
    from videodit.bench.suites import run_suite
    from videodit.bench.timing import Result, print_result
    from videodit.core.device import Compute

    compute, results = Compute.resolve(options.accelerator, options.compute_dtype), []
    measured: Iterable[Result]
    if options.source:
        measured = [bench_saved(options.source, options.overrides, compute, options.rounds)]
        print_result(*measured)
    else:
        suites = (run_suite(name, compute, options.tokens, options.rounds) for name in options.only)
        measured = chain.from_iterable(suites)
    for result in measured:  # the file is written after each, since suites take minutes
        results.append(result)
        if options.json:
            outputs.write_text(options.json, json.dumps(results, indent=2), _MARK)
