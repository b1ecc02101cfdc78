"""Compute the mu and sigma of a dataset's frames, which FID compares samples with."""

from argparse import ArgumentParser, Namespace
from pathlib import Path

import videodit
from videodit.cli.arguments import add_overrides, positive

EXAMPLES = """\
  videodit statistics data.train=clips/ --network facebook/dinov2-small --out real.npz
  videodit statistics data.train=pictures/ data.height=256 data.width=256 \\
      --network pt_inception-2015-12-05-6726825d.pth --out real.npz
"""


def add_arguments(parser: ArgumentParser) -> None:
    add_overrides(parser)
    parser.add_argument(
        "--network", required=True, help="a file of Inception's weights, or DINOv2's folder or id"
    )
    parser.add_argument("--out", type=Path, required=True, metavar="FILE", help="a new .npz")
    parser.add_argument("--clips", type=positive, metavar="N", help="only the first N")


def run(options: Namespace) -> None:
    from videodit.files import outputs

    outputs.check_file(options.out)
    config = videodit.compose(options.overrides)

    from videodit.core.console import console, counted
    from videodit.core.device import Compute
    from videodit.evaluation.evaluate import measure_data
    from videodit.evaluation.frechet import Features

    device = Compute.resolve(config.trainer.accelerator, "fp32").device
    moments = measure_data(config, Features("--network", options.network, device), options.clips)
    with outputs.file(options.out) as file:
        moments.statistics().save(file)
    console.print(f"Wrote the statistics of {counted(moments.count, 'frame')} to {options.out}")
