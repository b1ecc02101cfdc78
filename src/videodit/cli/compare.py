"""Show what calibration and QAT win back: dense, rounded, quantized and FP8 side by side."""

import re
from argparse import ArgumentParser, Namespace
from pathlib import Path

from videodit.cli.arguments import add_accelerator, positive
from videodit.core.errors import UserError

EXAMPLES = """\
  videodit train -m precision=bf16,nvfp4_qat run.dir=runs/ab
  videodit compare runs/ab/precision-bf16 runs/ab/precision-nvfp4_qat --out report/
  videodit compare DENSE QAT --out report/ --seeds 8 data.val=held-out/ validation.clips=16
  videodit compare t2v-1.3b CALIBRATED QAT --prompts prompts.txt --out report/
  videodit compare TEACHER DISTILLED_RUN --out report/
"""
_MOST_SEEDS = 1000
_OURS = re.compile(r"report\.(html|json)|ptq|qat(_\d+)?")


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
    parser.add_argument("--seeds", type=positive, default=5, help="of the sampler; default: 5")
    parser.add_argument(
        "--dinov2", metavar="MODEL", help="a folder or Hub id; default: facebook/dinov2-small"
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
    named_classes = [word for word in overrides if word.partition("=")[0].endswith("._target_")]
    overrides = [word for word in overrides if word not in named_classes]
    if any(override.startswith(("precision", "task")) for override in overrides):
        raise UserError("compare takes the precision and the task from the models: remove them")
    if options.seeds > _MOST_SEEDS:
        raise UserError(f"--seeds={options.seeds}: use at most {_MOST_SEEDS}")
    if options.prompts and any(word.startswith("validation.clips=") for word in overrides):
        raise UserError("--prompts samples every line: remove validation.clips")

    from videodit.files import inventory, outputs

    out = options.out.absolute()
    if all(map(_OURS.fullmatch, outputs.names_in(out))) and inventory.is_report(out):
        if not options.force:
            raise UserError(f"{out} holds a report: choose another --out, or add --force")
        if inside := [m for m in models if Path(m).resolve().is_relative_to(out.resolve())]:
            raise UserError(f"replacing {out} would delete {inside[0]}: choose another --out")
    else:
        outputs.check_new(out)

    from videodit.config.targets import target_class
    from videodit.evaluation.candidates import Candidates
    from videodit.evaluation.compare import CompareOptions
    from videodit.evaluation.report import print_report, write_report
    from videodit.inference.own_samples import needs_pictures
    from videodit.inference.prompts import prompt_texts
    from videodit.runs.saved import SavedModel

    for word in named_classes:  # a saved model may name a user's class once that is imported
        target_class({"_target_": word.partition("=")[2]}, object)
    for_dense = [word for word in overrides if not word.startswith("validation.dense_")]
    dense = SavedModel.open(options.dense, for_dense)
    candidates = Candidates.of(
        dense, [SavedModel.open(m, overrides) for m in models], not options.no_fp8
    )
    config = candidates.by_key[candidates.subject].saved.config
    gives_pictures = needs_pictures(config) and not config.data_settings.has_training_data
    if options.prompts and not gives_pictures and any(w.startswith("data.val=") for w in overrides):
        raise UserError("--prompts takes the place of data.val: remove one of them")
    triggers = (candidate.saved.config.data.trigger for candidate in candidates.by_key.values())
    prompts = prompt_texts(options.prompts, next(filter(None, triggers), None))
    flags = CompareOptions(
        options.seeds, options.accelerator, prompts, options.offload, options.dinov2
    )
    print_report(write_report(candidates, out, flags, options.force), out)


def _is_override(word: str) -> bool:
    """Return whether a word is `KEY=VALUE`, and not a model, whose path may hold an = too."""
    key, equals, _ = word.partition("=")
    return bool(equals) and "/" not in key and not Path(word).exists()
