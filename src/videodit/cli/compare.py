"""Show whether QAT helped: dense, post-training quantized and QAT side by side, with numbers."""

import json
from argparse import ArgumentParser, Namespace
from pathlib import Path

from videodit.cli.arguments import add_accelerator, add_overrides, positive, refuse_existing
from videodit.core.errors import UserError

EXAMPLES = """\
  videodit train -m precision=bf16,nvfp4_qat run.dir=runs/ab
  videodit compare runs/ab/precision-bf16 runs/ab/precision-nvfp4_qat --out report/
  videodit compare DENSE QAT --out report/ --seeds 8 data.val=held-out/ validation.clips=16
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
    out = options.out.absolute()
    if (out / "report.json").is_file() and {path.name for path in out.iterdir()} <= _OURS:
        if not options.force:
            raise UserError(f"{out} holds a report: choose another --out, or add --force")
    else:
        refuse_existing(out)

    from videodit.core.console import console, print_table, warn
    from videodit.core.storage import atomic
    from videodit.serving.comparison import compare
    from videodit.serving.report_page import render, scope, score_rows

    with atomic(out) as folder:
        found = compare(
            options.dense,
            options.qat,
            folder,
            options.overrides,
            options.seeds,
            options.accelerator,
        )
        folder.mkdir(exist_ok=True)
        (folder / "report.json").write_text(json.dumps(found.summary, indent=2), encoding="utf-8")
        (folder / "report.html").write_text(render(found), encoding="utf-8")
    header, *rows = score_rows(found.summary)
    print_table(found.summary["verdict"], header, rows)
    console.print(scope(found.summary))
    for text in found.summary["warnings"]:
        warn(text)
    console.print(f"Open {out / 'report.html'}")
