"""Count the data by source and bucket, list what is skipped, and write an HTML contact sheet."""

from argparse import ArgumentParser, Namespace
from pathlib import Path

import videodit
from videodit.cli.arguments import add_config_dir, add_overrides, overrides_of, positive

EXAMPLES = """\
  videodit inspect data.train=clips/
  videodit inspect data.train=clips/ data.crop=random --out sheet.html
"""


def add_arguments(parser: ArgumentParser) -> None:
    add_overrides(parser)
    add_config_dir(parser)
    parser.add_argument(
        "--out", type=Path, default=Path("inspect.html"), help="default: inspect.html"
    )
    parser.add_argument(
        "--samples", type=positive, default=12, help="how many to show of each bucket; default: 12"
    )


def run(options: Namespace) -> None:
    config = videodit.compose(overrides_of(options))

    from videodit.core.device import Compute
    from videodit.data.inspect import inspect

    page = options.out / "inspect.html" if options.out.is_dir() else options.out
    compute = Compute.resolve(config.trainer.accelerator, config.precision.compute_dtype)
    inspect(config.data_settings, compute, page.absolute(), options.samples)
