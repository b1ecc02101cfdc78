"""Write a caption beside each video and still that has none, with a vision-language model."""

from argparse import ArgumentParser, Namespace
from pathlib import Path

from videodit.cli.arguments import add_accelerator
from videodit.core import signals

EXAMPLES = """\
  videodit caption phone/
  videodit caption phone/ --model Qwen/Qwen3-VL-8B-Instruct
  videodit caption phone/ --question "Say what the dog does, and how the camera moves."
"""


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("folder", type=Path, metavar="FOLDER", help="or one video or picture")
    parser.add_argument(
        "--model", metavar="ID", help="a Hub id or folder; default: Qwen/Qwen3-VL-2B-Instruct"
    )
    parser.add_argument("--question", metavar="TEXT", help="what to ask about each file")
    add_accelerator(parser)


def run(options: Namespace) -> None:
    with signals.catching(signals.REQUEUEING):
        from videodit.cluster.preemption import requeueing
        from videodit.core.device import Compute
        from videodit.data.write_captions import write_captions
        from videodit.models.vision_language import DEFAULT

        compute, folder = Compute.resolve(options.accelerator, "auto"), options.folder.expanduser()
        with requeueing(True):
            write_captions(folder, options.model or DEFAULT, compute, options.question)
