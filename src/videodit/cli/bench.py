"""Time each precision beside dense, FP4 attention beside SDPA, and the data path."""

import json
from argparse import ArgumentParser, Namespace
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from videodit.cli.arguments import positive

EXAMPLES = """\
  videodit bench
  videodit bench --only qat --tokens 1024 32760 --json bench.json
"""


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("--only", choices=["qat", "attention", "data"], help="default: all")
    parser.add_argument("--tokens", type=positive, nargs="+", default=[1024], help="default: 1024")
    parser.add_argument("--rounds", type=positive, default=9, help="timed rounds; default: 9")
    parser.add_argument("--accelerator", choices=["auto", "cpu", "cuda"], default="auto")
    parser.add_argument("--compute-dtype", choices=["auto", "bf16", "fp32"], default="auto")
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write the results here")


def run(options: Namespace) -> None:
    from videodit.core.storage import write_text

    results = []
    for result in _results(options):
        results.append(result)
        if options.json:
            write_text(options.json, json.dumps(results, indent=2))


def _results(options: Namespace) -> Iterator[dict[str, Any]]:
    from videodit.bench import attention, block, data
    from videodit.core.device import Compute

    compute = Compute.resolve(options.accelerator, options.compute_dtype)
    for tokens in options.tokens:
        arguments = (block.WAN_1_3B, compute, tokens, options.rounds)
        if options.only in (None, "qat"):
            block.print_result(result := block.bench_block(*arguments))
            yield result
        if options.only in (None, "attention"):
            attention.print_result(result := attention.bench_attention(*arguments))
            yield result
    if options.only in (None, "data"):
        data.print_result(result := data.bench_data(data.REAL_SIZES, options.rounds))
        yield result
