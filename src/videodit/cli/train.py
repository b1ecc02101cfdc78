"""Train a model, or resume the run that the same overrides started."""

from argparse import ArgumentParser, Namespace
from pathlib import Path

import videodit
from videodit.cli.arguments import add_config_dir, add_overrides, overrides_of
from videodit.core import signals
from videodit.core.errors import RunError, UserError

EXAMPLES = """\
  videodit train model=wan precision=nvfp4_qat
  videodit train model=wan precision=nvfp4_qat data.train=my.mp4
  videodit train precision=nvfp4_qat model.variant=t2v-1.3b data.train=clips/ strategy=fsdp
  videodit train --config-path runs/first run.dir=runs/again seed=1
  videodit train -m precision=bf16,nvfp4_qat optim.lr=1e-3,2e-3
  videodit train -m hydra/sweeper=optuna optimized_metric=train/loss 'optim.lr=interval(1e-4,1e-2)'
"""


def add_arguments(parser: ArgumentParser) -> None:
    add_overrides(parser)
    parser.add_argument(
        "-m",
        "--multirun",
        action="store_true",
        help="run every combination of KEY=A,B values, or what hydra/sweeper proposes",
    )
    add_config_dir(parser)
    parser.add_argument(
        "--config-path", "-cp", metavar="DIR", help="start from DIR/config.yaml, such as a run's"
    )
    parser.add_argument(
        "--config-name", "-cn", metavar="NAME", help="that file's name, if it is not config.yaml"
    )
    parser.add_argument(
        "--cfg", choices=["job"], help="print the resolved config, and do not train"
    )


def run(options: Namespace) -> None:
    has_file = options.config_path or options.config_name
    options.overrides = _from_file(options) if has_file else overrides_of(options)
    # Listen before torch is imported: Slurm's warning, if uncaught, would end the job for good.
    with signals.catching(signals.REQUEUEING):
        if not options.multirun:
            config = videodit.compose(options.overrides)  # before `train` imports torch
            if options.cfg:
                print(config.to_yaml(), end="")
            else:
                videodit.train(config)
            return
        from videodit.sweeps.parse import read_sweep

        sweep = read_sweep(options.overrides)  # before the next import, which brings in torch
        from videodit.sweeps.sweep import run_sweep, sweep_configs

        if options.cfg:
            print("---\n".join(config.to_yaml() for config in sweep_configs(sweep)), end="")
            return
        failed = sum(job.error is not None for job in run_sweep(sweep))
        if failed and sweep.plugin is None:  # a plugin has its own limit for failed trials
            raise RunError(
                f"{failed} of the sweep's jobs failed. The same command tries them again"
            )


def _from_file(options: Namespace) -> list[str]:
    """Return the command's overrides, after those that make the named file its experiment."""
    from videodit.config.overrides import config_dir_override, key_of, quoted_text
    from videodit.config.targets import CONFIG_DIR, groups
    from videodit.config.yaml_files import choice_file, read_yaml

    path = Path(options.config_path or ".", options.config_name or "config")
    if (file := choice_file(path.parent, path.name)) is None:
        raise UserError(
            f"{path.parent} has no YAML file {path.name}: give a run's folder as --config-path, "
            "to start from its config.yaml"
        )
    if choice_file(CONFIG_DIR, f"experiment/{file.stem}"):
        raise UserError(f"{file} has the name of a shipped experiment: rename it")
    for key in set(map(key_of, options.overrides)) & {*groups()}:
        if key == "experiment" or isinstance(read_yaml(file).get(key), dict):
            raise UserError(f"{file} has chosen its {key}: change single keys, or edit a copy")
    folders = config_dir_override(path.parent, *filter(None, [options.config_dir]))
    return [folders, f"experiment={quoted_text(file.stem)}", *options.overrides]
