"""Pack a video, or a folder of clips with .txt captions, into indexed WebDataset tars."""

from argparse import ArgumentParser, Namespace
from pathlib import Path

EXAMPLES = """\
  videodit pack clips/ shards/
  videodit train data.train=shards/
"""


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("source", type=Path, metavar="SOURCE")
    parser.add_argument("out", type=Path, metavar="OUT", help="a new or empty folder")


def run(options: Namespace) -> None:
    from videodit.core.console import console, counted, warn
    from videodit.data.layouts import find_clips
    from videodit.data.pack import pack

    packed = pack(find_clips(options.source), options.source, options.out.absolute())
    for skip in packed.skipped:
        warn(f"skipping {skip}")
    console.print(
        f"Packed {counted(packed.clips, 'clip')} into {counted(packed.shards, 'tar')} in "
        f"{options.out}, and skipped {len(packed.skipped)}."
    )
