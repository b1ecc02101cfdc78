"""`videodit compare`: a dense model and its quantized versions, on the same prompts and noise."""

import gc
import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from statistics import median
from typing import Any

import torch

from videodit.config.specs import Config
from videodit.core.console import warn
from videodit.core.device import Accelerator, Compute
from videodit.core.errors import UserError
from videodit.core.paths import redact_urls
from videodit.evaluation.arms import Arm, Lineup
from videodit.evaluation.significance import distillation_verdict, likeness_verdict, verdict
from videodit.evaluation.trial import SHOWN_CLIPS, Samples, Trial
from videodit.export import formats
from videodit.export.packed import packable_layers
from videodit.inference.calibration import layer_errors
from videodit.inference.generation import Target
from videodit.inference.model import Model
from videodit.inference.own_samples import has_clips
from videodit.inference.saved import Saved
from videodit.quant import FP8, NVFP4QAT, Recipe
from videodit.runs.metrics import parse_rows
from videodit.runs.store import Store

DINOV2 = "facebook/dinov2-small"
_MEASURED_PASSES = 4


@dataclass(frozen=True)
class Options:
    """The flags of `videodit compare`."""

    seeds: int
    accelerator: Accelerator = "auto"
    prompts: Sequence[str] = ()
    """What to sample in place of `data.val`."""
    offload: bool = False
    dinov2: str | None = None
    """DINOv2's folder or Hub id. With None it is `DINOV2`, if that can be had."""


@dataclass
class Comparison:
    """The scores, videos and curves that a report shows."""

    summary: dict[str, Any]
    """What `report.json` holds."""
    targets: list[Target]
    videos: dict[str, Samples]
    curves: dict[str, list[dict[str, Any]]]
    """The rows of the metrics of each arm that is a run."""


def compare(lineup: Lineup, folder: Path, options: Options) -> Comparison:
    """Sample and score each arm in turn. The packed exports of runs are left in `folder`."""
    arms, subject = lineup.arms, lineup.arms[lineup.subject]
    config, dense = subject.saved.config, arms["dense"]
    if not (options.prompts or has_clips(config)):
        raise UserError("there is nothing to sample: add --prompts FILE or data.val=CLIPS")
    compute = Compute.resolve(options.accelerator, config.precision.compute_dtype)
    guided = dense.sampler if dense.sampler.is_guided else subject.sampler
    trial = Trial(config, compute, options.seeds, guided, options.prompts)
    warnings = lineup.differences()
    if not (trial.has_videos or lineup.distilled):
        warnings += _learned_from_clips(lineup) + _load_dinov2(trial, options.dinov2)
    elif options.dinov2:
        raise UserError("--dinov2 scores quantized models on prompts with no video: remove it")
    runs = {key: arm.saved for key, arm in arms.items() if arm.kind in ("dense", "qat")}
    curves = {key: parse_rows(saved.metrics()) for key, saved in runs.items()}

    summary, videos = dict[str, Any](), {}
    for key, arm in arms.items():
        summary[key], videos[key] = _run(arm, trial, folder / key, compute, options)
        rows = curves.get("dense" if key == "ptq" else key, [])
        summary[key]["training_step_time"] = _step_time(arm.saved, rows)
        gc.collect()  # its model is held in reference cycles
        torch.cuda.empty_cache()

    judged = {key: arm.name for key, arm in arms.items() if arm.kind in ("calibrated", "qat")}
    if lineup.distilled:
        summary |= distillation_verdict(summary)
    else:
        summary |= verdict({key: summary[key]["by_seed"]["ms_ssim"] for key in arms}, judged)
        if not trial.has_videos:
            summary |= likeness_verdict({key: summary[key]["by_sample"] for key in arms}, judged)
    summary |= {
        "arms": list(arms),
        "against": "clips" if trial.has_videos else "dense",
        "data": _data(config, options.prompts, trial),
        "seeds": list(trial.seeds),
        "clips": len(trial.scored),
        "warnings": warnings,
        "distilled": lineup.distilled,
    }
    return Comparison(summary, trial.targets[:SHOWN_CLIPS], videos, curves)


def _run(
    arm: Arm, trial: Trial, out: Path, compute: Compute, options: Options
) -> tuple[dict[str, Any], Samples]:
    """Return an arm's entry in `report.json`, and its videos."""
    served, recipe = arm.saved, arm.saved.config.precision
    layers = layer_errors(arm.saved, compute, _MEASURED_PASSES) if arm.from_run else {}
    if arm.from_run and isinstance(recipe, NVFP4QAT | FP8):
        exporting = formats.Options(accelerator=options.accelerator)
        formats.export(arm.saved, Store.at(out), "nvfp4", exporting)
        served = Saved.open(str(out))
    model = Model(served, compute, arm.adapters, options.offload)
    scores, videos = trial.run(model, arm.sampler, arm.name)
    step = arm.saved.record and arm.saved.record.step
    return scores | {
        "name": arm.name,
        "model": short_name(arm.saved.location) + (f", step {step}" if step else ""),
        "bytes": _size(served),
        "emulated": _is_emulated(recipe, compute.device),
        "layers": layers,
    }, videos


def _load_dinov2(trial: Trial, location: str | None) -> list[str]:
    """Give the trial DINOv2. If the default one cannot be had, return a warning that says so."""
    try:
        trial.use_dinov2(location or DINOV2)
    except UserError as error:
        if location:
            raise
        warn(str(error))  # which may name a path, and so stays out of the report
        return [f"There is no DINOv2 distance without {DINOV2}, so the verdict is by PSNR alone."]
    return []


def _learned_from_clips(lineup: Lineup) -> list[str]:
    """Return a warning for each QAT run that did not set out to match the dense model."""
    found = []
    for arm in lineup.arms.values():
        method = arm.saved.record and arm.saved.record.config.get("method")  # an export has none
        if arm.kind == "qat" and method and method.get("teacher_weight") != 1:
            found.append(
                f"{arm.name} learned from clips, and likeness to the dense sample counts what it "
                "learned as error: compare it on data.val=CLIPS too."
            )
    return found


def _data(config: Config, prompts: Sequence[str], trial: Trial) -> str:
    """Return the name of what was sampled."""
    data = config.data
    train, val = (", ".join(map(short_name, each or ())) for each in (data.train, data.val))
    if config.data_settings.has_training_data and not train:
        train = "synthetic data" if data.synthetic else "the demo's clip"
    if prompts:
        return "the given list" + (
            f", with pictures from {train or val}" if trial.has_pictures else ""
        )
    return (
        val
        or f"{train}, {'held out of training' if trial.is_held_out else 'which is not held out'}"
    )


def short_name(location: str) -> str:
    """Return only the end of a path or URL, since a report is made to be shared.

    That is its last part or, inside a run, all from the run's name on.
    """
    path = redact_urls(location).replace("\\", "/").rstrip("/")
    in_a_run = re.search(r"[^/]+/(export(-\w+)?|(checkpoints|adapters)/step-\d+)$", path)
    return in_a_run[0] if in_a_run else PurePosixPath(path).name


def _is_emulated(recipe: Recipe, device: torch.device) -> bool:
    """Return whether a precision's arithmetic is emulated here. FP4 attention always is."""
    return recipe.changes_attention or "emulat" in recipe.describe(device)


def _size(saved: Saved) -> int:
    """Return the bytes of the served weights, counting those that cannot be packed as bf16."""
    total = 0.0
    for expert in saved.config.model.experts():
        packed = packable_layers(saved.config, expert)
        for name, parameter in saved.config.model.build(expert).named_parameters():
            gemm = packed.get(name.removesuffix(".weight"))
            total += parameter.numel() * (2 if gemm is None else gemm.bytes_per_weight)
    return math.ceil(total)


def _step_time(saved: Saved, rows: list[dict[str, Any]]) -> float | None:
    """Return the median time of the steps in its own precision, without the run's first step."""
    after = max(1, saved.record.dense_steps if saved.record else 0)
    times = [
        row["perf/step_time"] for row in rows if row["step"] > after and "perf/step_time" in row
    ]
    return median(times) if times else None
