"""Train a model, or resume the run that the same overrides started."""

from argparse import ArgumentParser, Namespace

import videodit
from videodit.cli.arguments import add_overrides

EXAMPLES = """\
  videodit train model=wan precision=nvfp4_qat
  videodit train model=wan precision=nvfp4_qat data.train=my.mp4
  videodit train precision=nvfp4_qat model.pretrained=Wan-AI/Wan2.1-T2V-1.3B-Diffusers
"""


def add_arguments(parser: ArgumentParser) -> None:
    add_overrides(parser)
    parser.add_argument(
        "--cfg", choices=["job"], help="print the resolved config, and do not train"
    )


def run(options: Namespace) -> None:
    config = videodit.compose(options.overrides)
    if options.cfg:
        print(config.to_yaml(), end="")
    else:
        videodit.train(config)
