"""Measure speed and memory beside baselines, in turns, and say which targets are met."""

import json
from argparse import ArgumentParser, Namespace
from pathlib import Path

from videodit.cli.arguments import add_accelerator, check_writable, positive
from videodit.core.storage import write_text

SUITES = {
    "qat": "one block in each precision, beside dense and torchao",
    "nvfp4": "the same for nvfp4_qat alone",
    "quantizer": "the NVFP4 quantizer, beside a copy",
    "step": "a whole training step of nano and of one block, beside a bare loop",
    "model": "one of Wan 1.3B at 81x480x832, dense and QAT; it needs a GPU of 80 GB",
    "tuned": "the same, compiled and keeping attention's outputs",
    "attention": "FP4 attention, beside SDPA",
    "startup": "help and errors, beside importing torch",
    "data": "reading and decoding",
}
_BY_DEFAULT = ("qat", "quantizer", "step", "attention", "startup", "data")

EXAMPLES = """\
  videodit bench
  videodit bench --only nvfp4 step --tokens 1024 4096 --json bench.json

suites:
""" + "".join(f"  {name:<11}{text}\n" for name, text in SUITES.items())


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--only",
        choices=SUITES,
        nargs="+",
        default=_BY_DEFAULT,
        metavar="SUITE",
        help=f"default: {' '.join(_BY_DEFAULT)}",
    )
    parser.add_argument("--tokens", type=positive, nargs="+", default=[1024], help="default: 1024")
    parser.add_argument("--rounds", type=positive, default=9, help="timed rounds; default: 9")
    add_accelerator(parser)
    parser.add_argument("--compute-dtype", choices=["auto", "bf16", "fp32"], default="auto")
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write the results here")


def run(options: Namespace) -> None:
    if options.json:
        check_writable(options.json)

    from videodit.bench.suites import run_suite
    from videodit.core.device import Compute

    compute, results = Compute.resolve(options.accelerator, options.compute_dtype), []
    for name in options.only:
        for result in run_suite(name, compute, options.tokens, options.rounds):
            results.append(result)
            if options.json:
                write_text(options.json, json.dumps(results, indent=2))
