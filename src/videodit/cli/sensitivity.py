"""Rank a model's layers by the output error that quantizing each causes, and spare the worst."""

import json
import shlex
from argparse import ArgumentParser, Namespace
from dataclasses import asdict
from pathlib import Path

from videodit.cli.arguments import add_source, load_source, positive

EXAMPLES = """\
  videodit sensitivity runs/my-run --keep 8 --out spared/
  videodit train --config-dir spared/ precision=spared
  videodit sensitivity t2v-1.3b data.frames=17 validation.steps=10
"""
_SHOWN = 20


def add_arguments(parser: ArgumentParser) -> None:
    add_source(parser)
    parser.add_argument("--keep", type=positive, default=4, help="layers to spare; default: 4")
    parser.add_argument(
        "--samples", type=positive, default=4, help="passes, each at its own sigma; default: 4"
    )
    parser.add_argument(
        "--out", type=Path, default=Path("sensitivity"), help="a new folder; default: sensitivity"
    )


def run(options: Namespace) -> None:
    from videodit.files import outputs

    outputs.check_new(options.out)

    from videodit.core.console import console, counted, print_table
    from videodit.files.atomic import write_text
    from videodit.ptq.sensitivity import rank_layers

    with outputs.folder(options.out) as folder:
        found, precision = rank_layers(load_source(options), options.samples, options.keep)
        write_text(folder / "sensitivity.json", json.dumps(asdict(found), indent=2))
        write_text(folder / "precision" / "spared.yaml", precision)

    worst = list(found.layers.items())[: max(_SHOWN, options.keep)]
    rows = [[name, f"{error:.4f}", "spared" if name in found.kept else ""] for name, error in worst]
    print_table("Output error with one layer quantized", ["layer", "error", ""], rows)
    console.print(
        f"With all {len(found.layers)} quantized it is {found.everything:.4f}, and with the worst "
        f"{counted(len(found.kept), 'layer')} spared {found.without_worst:.4f}.\n"
        f"All the figures are in {options.out / 'sensitivity.json'}. To train so, add: "
        f"--config-dir {shlex.quote(str(options.out))} precision=spared"
    )
