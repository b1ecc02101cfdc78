"""Pack a dataset in any known layout into indexed WebDataset tars."""

from argparse import ArgumentParser, Namespace
from dataclasses import replace
from pathlib import Path

from videodit.core.errors import UserError

EXAMPLES = """\
  videodit pack clips/ shards/
  videodit pack metadata.csv shards/ --root /data/videos --caption-column long_caption
  videodit train data.train=shards/
"""


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("source", metavar="SOURCE", help="a file, a folder or a pattern")
    parser.add_argument("out", type=Path, metavar="OUT", help="a new or empty folder")
    parser.add_argument("--video-column", metavar="NAME")
    parser.add_argument("--caption-column", metavar="NAME")
    parser.add_argument("--root", type=Path, help="where a metadata file's relative paths start")
    parser.add_argument(
        "--allow-empty-captions", action="store_true", help="mark the captions as optional"
    )
    parser.add_argument(
        "--max-skip-share", type=float, default=0.5, metavar="SHARE", help="default: 0.5"
    )
    parser.add_argument(
        "--shard-mib", type=float, default=1024, metavar="SIZE", help="default: 1024"
    )


def run(options: Namespace) -> None:
    if not (0 <= options.max_skip_share <= 1 and 0 < options.shard_mib < float("inf")):
        raise UserError("--max-skip-share must be from 0 to 1, and --shard-mib above 0")

    from videodit.core.console import console, counted, warn
    from videodit.data.find_shards import find_files
    from videodit.data.layouts.dataset import Dataset, LayoutOptions
    from videodit.data.pack import from_shards, pack

    layout = LayoutOptions(
        options.video_column, options.caption_column, options.root, options.allow_empty_captions
    )
    found = find_files(options.source, layout)
    dataset = found if isinstance(found, Dataset) else from_shards(found)
    console.print(f"Layout: {dataset.layout}")
    shard_bytes = int(options.shard_mib * 2**20)
    if options.allow_empty_captions:
        dataset = replace(dataset, has_captions=False)
    packed = pack(
        dataset, options.source, options.out.absolute(), options.max_skip_share, shard_bytes
    )
    for skip in packed.skipped:
        warn(f"skipping {skip}")
    for line in [*dataset.notes, *(f"not used: {file}" for file in dataset.unused)]:
        console.print(line)
    console.print(
        f"Packed {counted(packed.samples, 'sample')} into {counted(packed.shards, 'tar')} in "
        f"{options.out}, and skipped {len(packed.skipped):,}."
    )
