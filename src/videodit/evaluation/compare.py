"""`videodit compare`: a dense model and its quantized versions, on the same prompts and noise."""

import gc
import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from statistics import median
from typing import Any

from pydantic import PositiveInt

from videodit.config.specs import Config
from videodit.core.console import warn
from videodit.core.device import Accelerator, Compute
from videodit.core.errors import UserError, redact_urls
from videodit.core.spec import Spec
from videodit.evaluation.candidates import Candidate, Candidates
from videodit.evaluation.eval_set import SHOWN_CLIPS, EvalSet, Samples
from videodit.evaluation.significance import distillation_verdict, likeness_verdict, verdict
from videodit.export.formats import ExportOptions, export
from videodit.export.packed import packable_layers
from videodit.files.store import Store
from videodit.inference.activation_scales import ActivationMeter
from videodit.inference.generation import Target
from videodit.inference.model import ServedModel
from videodit.inference.prompts import prompt_texts
from videodit.inference.validation_set import has_clips
from videodit.runs.folder import parse_rows
from videodit.runs.saved import SavedModel

DINOV2 = "facebook/dinov2-small"
_MEASURED_PASSES = 4


class CompareOptions(Spec):
    """The flags of `videodit compare`, and the keyword arguments of `videodit.compare`."""

    seeds: PositiveInt = 5
    prompts: Path | tuple[str, ...] = ()
    """What to sample in place of `data.val`."""
    baseline: str | None = None
    """The name or key of the row that the others are tested against. None is plain rounding."""
    fp8: bool = True
    """Whether to add the dense model in FP8."""
    dinov2: str | Path | None = None
    """DINOv2's folder or Hub id. With None it is `DINOV2`, if that can be had."""
    offload: bool = False
    accelerator: Accelerator = "auto"
    force: bool = False
    """Whether an earlier report may be replaced."""


@dataclass
class Comparison:
    """The scores, videos and curves that a report shows."""

    summary: dict[str, Any]
    """What `report.json` holds."""
    targets: list[Target]
    videos: dict[str, Samples]
    curves: dict[str, list[dict[str, Any]]]
    """The rows of the metrics of each candidate that is a run."""


def compare(candidates: Candidates, folder: Path, options: CompareOptions) -> Comparison:
    """Sample and score each candidate in turn. The packed exports of runs are left in `folder`."""
    by_key, subject = candidates.by_key, candidates.by_key[candidates.subject]
    config, dense = subject.saved.config, by_key["dense"]
    baseline = candidates.baseline(options.baseline)
    triggers = (each.saved.config.data.trigger for each in by_key.values())
    prompts = prompt_texts(options.prompts, next(filter(None, triggers), None))
    if not (prompts or has_clips(config)):
        raise UserError("there is nothing to sample: add --prompts FILE or data.val=CLIPS")
    compute = Compute.resolve(options.accelerator, config.precision.compute_dtype)
    guided = dense.sampler if dense.sampler.is_guided else subject.sampler
    eval_set = EvalSet(config, compute, options.seeds, guided, prompts)
    warnings = candidates.differences()
    if not (eval_set.has_videos or candidates.distilled):
        warnings += _learned_from_clips(candidates) + _load_dinov2(eval_set, options.dinov2)
    elif options.dinov2:
        raise UserError("--dinov2 scores quantized models on prompts with no video: remove it")
    runs = {key: each.saved for key, each in by_key.items() if each.kind in ("dense", "qat")}
    curves = {key: parse_rows(saved.metrics()) for key, saved in runs.items()}

    summary, videos = dict[str, Any](), {}
    for key, candidate in by_key.items():
        summary[key], videos[key] = _run(candidate, eval_set, folder / key, compute, options)
        rows = curves.get("dense" if key == "ptq" else key, [])
        summary[key]["training_step_time"] = _step_time(candidate.saved, rows)

    if candidates.distilled:
        summary |= distillation_verdict(summary)
    else:
        judged = {k: each.name for k, each in by_key.items() if each.kind in ("calibrated", "qat")}
        judged.pop(baseline, None)
        against = None if baseline == "ptq" else (baseline, by_key[baseline].name)
        by_seed = {key: summary[key]["by_seed"]["ms_ssim"] for key in by_key}
        summary |= verdict(by_seed, judged, against)
        if not eval_set.has_videos:
            by_sample = {key: summary[key]["by_sample"] for key in by_key}
            summary |= likeness_verdict(by_sample, judged, against)
    summary |= {
        "arms": list(by_key),
        "baseline": baseline,
        "against": "clips" if eval_set.has_videos else "dense",
        "data": _data(config, prompts, eval_set),
        "seeds": list(eval_set.seeds),
        "clips": len(eval_set.scored),
        "warnings": warnings,
        "distilled": candidates.distilled,
    }
    return Comparison(summary, eval_set.targets[:SHOWN_CLIPS], videos, curves)


def _run(
    candidate: Candidate, eval_set: EvalSet, out: Path, compute: Compute, options: CompareOptions
) -> tuple[dict[str, Any], Samples]:
    """Return a candidate's entry in `report.json`, and its videos."""
    saved, adapters, layers = candidate.saved, candidate.adapters, {}
    recipe, step = saved.config.precision, saved.record and saved.record.step
    if candidate.from_run:
        saved, adapters = saved.with_adapters(adapters), ()
        meter = ActivationMeter(saved, compute)
        layers = meter.layer_errors(_MEASURED_PASSES)
        if recipe.storage and "nvfp4" in recipe.storage.formats:
            exporting = ExportOptions(format="nvfp4", accelerator=options.accelerator)
            export(saved, Store.at(out), exporting, meter)
            saved = SavedModel.open(str(out))
        del meter  # and with it the model and the encoders
        gc.collect()
    model = ServedModel(saved, compute, adapters, options.offload)
    scores, videos = eval_set.run(model, candidate.sampler, candidate.name)
    model.unload()
    return scores | {
        "name": candidate.name,
        "model": short_name(candidate.saved.location) + (f", step {step}" if step else ""),
        "bytes": _size(saved),
        # FP4 attention is always emulated.
        "emulated": recipe.changes_attention or "emulat" in recipe.describe(compute.device),
        "layers": layers,
    }, videos


def _load_dinov2(eval_set: EvalSet, location: str | Path | None) -> list[str]:
    """Give the set DINOv2. If the default one cannot be had, return a warning that says so."""
    try:
        eval_set.use_dinov2(str(location or DINOV2))
    except UserError as error:
        if location:
            raise
        warn(str(error))  # which may name a path, and so stays out of the report
        return [f"There is no DINOv2 distance without {DINOV2}, so the verdict is by PSNR alone."]
    return []


def _learned_from_clips(candidates: Candidates) -> list[str]:
    """Return a warning for each QAT run that did not set out to match the dense model."""
    found = []
    for candidate in candidates.by_key.values():
        method = candidate.saved.record and candidate.saved.record.config.get(
            "method"
        )  # an export has none
        if candidate.kind == "qat" and method and method.get("teacher_weight") != 1:
            found.append(
                f"{candidate.name} learned from clips, and likeness to the dense sample counts "
                "what it learned as error: compare it on data.val=CLIPS too."
            )
    return found


def _data(config: Config, prompts: Sequence[str], eval_set: EvalSet) -> str:
    """Return the name of what was sampled."""
    data = config.data
    train, val = (", ".join(map(short_name, each or ())) for each in (data.train, data.val))
    if config.data_settings.has_training_data and not train:
        train = "synthetic data" if data.synthetic else "the demo's clip"
    if prompts:
        return "the given list" + (
            f", with pictures from {train or val}" if eval_set.has_pictures else ""
        )
    return (
        val
        or f"{train}, {'held out of training' if eval_set.is_held_out else 'which is not held out'}"
    )


def short_name(location: str) -> str:
    """Return only the end of a path or URL, since a report is made to be shared.

    That is its last part or, inside a run, all from the run's name on.
    """
    path = redact_urls(location).replace("\\", "/").rstrip("/")
    in_a_run = re.search(r"[^/]+/(export(-\w+)?|(checkpoints|adapters)/step-\d+)$", path)
    return in_a_run[0] if in_a_run else PurePosixPath(path).name


def _size(saved: SavedModel) -> int:
    """Return the bytes of the served weights, counting those that cannot be packed as bf16."""
    total = 0.0
    for expert in saved.config.model.experts():
        packed = packable_layers(saved.config, expert)
        for name, parameter in saved.config.model.build(expert).named_parameters():
            gemm = packed.get(name.removesuffix(".weight"))
            total += parameter.numel() * (2 if gemm is None else gemm.bytes_per_weight)
    return math.ceil(total)


def _step_time(saved: SavedModel, rows: list[dict[str, Any]]) -> float | None:
    """Return the median time of the steps in its own precision, without the run's first step."""
    after = max(1, saved.record.dense_steps if saved.record else 0)
    times = [
        row["perf/step_time"] for row in rows if row["step"] > after and "perf/step_time" in row
    ]
    return median(times) if times else None
