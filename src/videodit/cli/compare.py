"""Show what calibration and QAT win back: dense, rounded, quantized and FP8 side by side."""

from argparse import ArgumentParser, Namespace
from pathlib import Path

import videodit
from videodit.cli.arguments import add_accelerator, flags, positive
from videodit.core.errors import UserError

EXAMPLES = """\
  videodit train -m precision=bf16,nvfp4_qat run.dir=runs/ab
  videodit compare runs/ab/precision-bf16 runs/ab/precision-nvfp4_qat --out report/
  videodit compare DENSE QAT --out report/ --seeds 8 data.val=held-out/ validation.clips=16
  videodit compare t2v-1.3b CALIBRATED QAT --prompts prompts.txt --out report/
  videodit compare DENSE QAT MINE --names Built-in,Mine --baseline Built-in --out report/
  videodit compare TEACHER DISTILLED_RUN --out report/
"""


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument(
        "dense", metavar="DENSE", help="a dense run or export, or a pretrained model"
    )
    parser.add_argument("model", metavar="MODEL", help="a quantized run, or a packed export")
    parser.add_argument(
        "overrides", nargs="*", metavar="MODEL|KEY=VALUE", help="more models, and config changes"
    )
    parser.add_argument("--out", type=Path, required=True, metavar="DIR", help="a new folder")
    parser.add_argument(
        "--prompts", type=Path, metavar="FILE", help="one on each line, in place of the clips"
    )
    parser.add_argument("--seeds", type=positive, help="of the sampler; default: 5")
    parser.add_argument(
        "--dinov2", metavar="MODEL", help="a folder or Hub id; default: facebook/dinov2-small"
    )
    parser.add_argument("--names", metavar="A,B", help="of the rows of the models after DENSE")
    parser.add_argument(
        "--baseline", metavar="NAME", help="the row to test the others against; default: rounding"
    )
    parser.add_argument("--no-fp8", action="store_true", help="do not add the dense model in FP8")
    parser.add_argument(
        "--offload", action="store_true", help="hold one block at a time on the device"
    )
    parser.add_argument("--force", action="store_true", help="replace a report that is there")
    add_accelerator(parser)


def run(options: Namespace) -> None:
    overrides = [word for word in options.overrides if _is_override(word)]
    models = [options.model, *(word for word in options.overrides if word not in overrides)]
    names = [name.strip() for name in options.names.split(",")] if options.names else []
    if names and len(names) != len(models):
        raise UserError(f"--names needs one name for each of the {len(models)} models after DENSE")
    rows = [{name: model} for name, model in zip(names, models, strict=False)] or models
    given = flags(options, "out", "prompts", "seeds", "baseline", "dinov2", "offload")
    given |= flags(options, "force", "accelerator")
    videodit.compare(options.dense, *rows, overrides=overrides, fp8=not options.no_fp8, **given)


def _is_override(word: str) -> bool:
    """Return whether a word is `KEY=VALUE`, and not a model, whose path may hold an = too."""
    key, equals, _ = word.partition("=")
    return bool(equals) and "/" not in key and not Path(word).exists()
