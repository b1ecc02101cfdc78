"""The `videodit` command. Each subcommand imports what it needs only when it runs."""

import argparse
import os
import signal
import sys
import traceback
from collections.abc import Iterable, Sequence
from itertools import chain
from pathlib import Path

import videodit
from videodit.cli import (
    bench,
    caption,
    compare,
    distill,
    doctor,
    encode,
    evaluate,
    export,
    inspect,
    pack,
    plan,
    quantize,
    sample,
    sensitivity,
    statistics,
    train,
)
from videodit.cli.arguments import load_source, overrides_of
from videodit.cli.memory import explain_out_of_memory
from videodit.core.errors import EXPECTED, UserError, is_out_of_memory
from videodit.core.imports import make_importable
from videodit.core.streams import harmless_output
from videodit.core.version import __version__


def main(arguments: Sequence[str] | None = None) -> int:
    """Run a command, and return its exit status: 2 for a user's mistake, 1 for a failed run."""
    # By default torch's idle threads spin for milliseconds, and on a busy machine keep the working
    # ones from a core. This takes effect since torch has not been imported yet.
    if "OMP_WAIT_POLICY" not in os.environ:
        os.environ.setdefault("GOMP_SPINCOUNT", "2000")
    make_importable([Path.cwd()])  # as `python train.py` and `python -m videodit` have it
    with harmless_output():
        options = parse(arguments)
        try:
            (_check if options.only_check else options.run)(options)
        except KeyboardInterrupt:
            print("Interrupted. The same command resumes a run.", file=sys.stderr)
            return 128 + signal.SIGINT
        except Exception as error:
            lines: Iterable[str] = [f"error: {error}"]
            if is_out_of_memory(error):
                lines = explain_out_of_memory(error, options)
            elif not isinstance(error, EXPECTED):
                sys.excepthook = harmless_output()(traceback.print_exception)  # which redacts URLs
                raise
            for line in chain(lines, getattr(error, "__notes__", ())):
                print(line, file=sys.stderr, flush=True)
            return 2 if isinstance(error, UserError) else 1
        return 0


def _check(options: argparse.Namespace) -> None:
    """Open the model or compose the config that a command's arguments give."""
    if "no_ema" in options:
        load_source(options)
    elif options.command in ("train", "distill"):
        options.cfg = "job"
        options.run(options)
    elif "config_dir" in options:
        videodit.compose(overrides_of(options))


def parse(arguments: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="videodit", description="Train video diffusion transformers in bf16 or NVFP4."
    )
    parser.add_argument("--version", action="version", version=f"videodit {__version__}")
    parser.add_argument(
        "--check",
        action="store_true",
        dest="only_check",
        help="check a command's arguments, config and model, and do not run it",
    )
    commands = parser.add_subparsers(required=True, metavar="COMMAND", dest="command")
    for_data = (caption, pack, encode, inspect)
    afterwards = (quantize, export, sample, evaluate, statistics, compare, sensitivity)
    for module in (train, plan, distill, *for_data, *afterwards, bench, doctor):
        summary = (module.__doc__ or "").strip()
        command = commands.add_parser(
            module.__name__.rpartition(".")[2],
            help=summary,
            description=summary,
            epilog=f"examples:\n{module.EXAMPLES}",
            formatter_class=argparse.RawDescriptionHelpFormatter,
        )
        module.add_arguments(command)
        command.set_defaults(run=module.run)
    options, rest = parser.parse_known_args(arguments)
    # argparse gives up on overrides that follow an option.
    if rest and ("overrides" not in options or any(word.startswith("-") for word in rest)):
        parser.error(f"unrecognized arguments: {' '.join(rest)}")
    if rest:
        options.overrides += rest
    return options
