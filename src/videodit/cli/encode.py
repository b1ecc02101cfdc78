"""Encode data.train to tars of latents and text embeddings, so that training needs no encoder."""

import shlex
from argparse import ArgumentParser, Namespace
from pathlib import Path

import videodit
from videodit.cli.arguments import add_config_dir, add_overrides, overrides_of
from videodit.cluster.placement import Launcher

EXAMPLES = """\
  videodit encode data.train=clips/ --out encoded/
  torchrun --nproc-per-node 8 -m videodit encode data.train=clips/ --out encoded/
  videodit train data.train=encoded/
"""


def add_arguments(parser: ArgumentParser) -> None:
    add_overrides(parser)
    add_config_dir(parser)
    parser.add_argument("--out", type=Path, default=Path("encoded"), help="default: encoded")
    parser.add_argument(
        "--dtype",
        choices=["bf16", "fp32"],
        help="of the latents; default: as it computes",
    )


def run(options: Namespace) -> None:
    config = videodit.compose(overrides_of(options))

    from videodit.cluster.preemption import requeueing
    from videodit.core.console import console, counted
    from videodit.core.device import Compute
    from videodit.data.encode import encode
    from videodit.data.open import TABLE_KEYS

    rank, world, local_rank = 0, 1, 0
    if launcher := Launcher.detect():
        rank, world, local_rank = launcher.task, launcher.tasks, launcher.local_task
    compute = Compute.resolve(
        config.trainer.accelerator, config.precision.compute_dtype, local_rank
    )
    out = options.out.absolute()
    with requeueing(config.slurm.requeue):
        result = encode(config.data_settings, out, compute, rank, world, options.dtype)
    who = f"Rank {rank} of {world} encoded" if world > 1 else "Encoded"
    cut = f", {result.truncated:,} of them cut at the token limit" if result.truncated else ""
    console.print(
        f"{who} {counted(result.latents, 'clip')} and {counted(result.text, 'caption')}{cut}."
    )
    if not result.finished:
        console.print("The last rank to finish completes the folder.")
        return
    spent = ["data.train"]
    if not config.data.val:  # which would still need them
        spent += [f"data.{key}" for key in TABLE_KEYS]
    kept = [override for override in options.overrides if override.partition("=")[0] not in spent]
    if options.config_dir:
        kept += ["--config-dir", options.config_dir]
    train = f"data.train={','.join(map(str, result.folders))}"
    console.print(f"Train on it with: videodit train {shlex.join([*kept, train])}")
