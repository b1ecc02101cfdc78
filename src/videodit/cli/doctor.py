"""Report the versions, the devices, and the kernels that will run here."""

from argparse import ArgumentParser, Namespace

from videodit.cli.arguments import add_accelerator

EXAMPLES = """\
  videodit doctor
  srun --gpus=1 videodit doctor
"""


def add_arguments(parser: ArgumentParser) -> None:
    add_accelerator(parser)


def run(options: Namespace) -> None:
    from videodit.training.doctor import print_findings

    print_findings(options.accelerator)
