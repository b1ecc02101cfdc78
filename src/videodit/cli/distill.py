"""Turn a many-step model into a few-step FP4 one: QAT, DMD2, the packed export and a report."""

from argparse import ArgumentParser, Namespace

from videodit.cli.arguments import add_config_dir, add_overrides, overrides_of, positive
from videodit.core import signals

EXAMPLES = """\
  videodit distill data.train=clips/
  videodit distill model.variant=t2v-14b data.train=clips/ run.dir=runs/fast
  videodit distill --recipe wan_1_3b_fp4 data.train=prompts.txt
  videodit distill --recipe wan_1_3b data.train=clips/ finetune.optim.lr=2e-6 dmd2.method.guidance=4
"""


def add_arguments(parser: ArgumentParser) -> None:
    add_overrides(parser)
    parser.add_argument(
        "--recipe",
        help="one in configs/distill, or a YAML file; default: the one that fits the model",
    )
    parser.add_argument(
        "--seeds", type=positive, default=5, help="how many seeds the report samples; default: 5"
    )
    add_config_dir(parser)
    parser.add_argument(
        "--cfg", choices=["job"], help="print each stage's config, and do not train"
    )


def run(options: Namespace) -> None:
    # Listen before torch is imported: Slurm's warning, if uncaught, would end the job for good.
    with signals.catching(signals.REQUEUEING):
        from videodit.distill import Stages, distill

        stages = Stages.plan(options.recipe, overrides_of(options))
        if options.cfg:
            print("---\n".join(config.to_yaml() for config in stages.configs.values()), end="")
        else:
            distill(stages, options.seeds)
