"""Write a checkpoint of any strategy as a model that loads elsewhere. It needs no GPU."""

from argparse import ArgumentParser, Namespace

from videodit.cli.arguments import checked_location
from videodit.core.errors import UserError

EXAMPLES = """\
  videodit export runs/my-run exported/
  videodit export s3://bucket/my-run/checkpoints/step-000500 exported/
"""


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("source", metavar="RUN", help="a run folder, or one of its checkpoints")
    parser.add_argument("out", metavar="OUT", help="a folder that is new or empty")
    parser.add_argument("--format", choices=["diffusers"], default="diffusers")
    parser.add_argument(
        "--no-ema", action="store_true", help="the trained weights, even if they were averaged"
    )


def run(options: Namespace) -> None:
    from videodit.core.console import counted, print_rows
    from videodit.runs.export import export_checkpoint
    from videodit.runs.store import Store

    source, out = checked_location(options.source), Store.at(checked_location(options.out))
    if out.names() or out.is_file():
        raise UserError(f"{out} exists and is not an empty folder: choose another")
    checkpoint = export_checkpoint(source, out, averaged=not options.no_ema)
    record = checkpoint.record
    layers = counted(sum(map(len, record.quantized_layers.values())), "quantized layer")
    recipe = record.config["precision"]["_target_"].rpartition(".")[2]
    rows = [("checkpoint", str(checkpoint.folder)), ("precision", f"{recipe}, {layers}")]
    print_rows(f"Exported step {record.step}", [*rows, ("export", str(out))])
