"""Show whether QAT helped: dense, post-training quantized and QAT side by side, with numbers."""

from argparse import ArgumentParser, Namespace
from pathlib import Path

from videodit.cli.arguments import add_accelerator, add_overrides, positive, refuse_existing
from videodit.core.errors import UserError

EXAMPLES = """\
  videodit train -m precision=bf16,nvfp4_qat run.dir=runs/ab
  videodit compare runs/ab/precision-bf16 runs/ab/precision-nvfp4_qat --out report/
  videodit compare DENSE QAT --out report/ --seeds 8 data.val=held-out/ validation.clips=16
  videodit compare TEACHER DISTILLED_RUN --out report/
"""
_OURS = {"report.html", "report.json", "ptq", "qat"}


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("dense", metavar="DENSE_RUN")
    parser.add_argument("qat", metavar="QAT_RUN")
    add_overrides(parser)
    parser.add_argument("--out", type=Path, required=True, metavar="DIR", help="a new folder")
    parser.add_argument("--seeds", type=positive, default=5, help="of the sampler; default: 5")
    parser.add_argument("--force", action="store_true", help="replace a report that is there")
    add_accelerator(parser)


def run(options: Namespace) -> None:
    if any(override.startswith(("precision", "task")) for override in options.overrides):
        raise UserError("compare takes the precision and the task from the runs: remove them")
    out = options.out.absolute()
    if (out / "report.json").is_file() and {path.name for path in out.iterdir()} <= _OURS:
        if not options.force:
            raise UserError(f"{out} holds a report: choose another --out, or add --force")
    else:
        refuse_existing(out)

    from videodit.serving.report import print_report, write_report
    from videodit.serving.saved import Saved

    dense, qat = (Saved.open(run, options.overrides) for run in (options.dense, options.qat))
    print_report(write_report(dense, qat, out, options.seeds, options.accelerator), out)
