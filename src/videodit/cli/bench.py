"""Time an NVFP4 QAT step beside a dense one, on one block of Wan 1.3B with random weights."""

import json
from argparse import ArgumentParser, ArgumentTypeError, Namespace
from pathlib import Path

EXAMPLES = """\
  videodit bench
  videodit bench --tokens 1024 32760 --json bench.json
"""


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("--tokens", type=_positive, nargs="+", default=[1024], help="default: 1024")
    parser.add_argument("--rounds", type=_positive, default=9, help="timed rounds; default: 9")
    parser.add_argument("--accelerator", choices=["auto", "cpu", "cuda"], default="auto")
    parser.add_argument("--compute-dtype", choices=["auto", "bf16", "fp32"], default="auto")
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write the results here")


def run(options: Namespace) -> None:
    from videodit.bench.block import WAN_1_3B, bench_block, print_result
    from videodit.core.device import Compute
    from videodit.core.storage import write_text

    compute = Compute.resolve(options.accelerator, options.compute_dtype)
    results = []
    for tokens in options.tokens:
        results.append(bench_block(WAN_1_3B, compute, tokens, options.rounds))
        print_result(results[-1])
        if options.json:
            write_text(options.json, json.dumps(results, indent=2))


def _positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise ArgumentTypeError(f"{text} is not a positive whole number")
    return int(text)
