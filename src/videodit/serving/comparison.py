"""`videodit compare`: dense, post-training quantized and QAT, on the same prompts and noise.

For a distilled student the three are its teacher, that teacher in the student's precision and
number of steps, and the student.
"""

import math
from dataclasses import dataclass, replace
from pathlib import Path
from statistics import median
from typing import Any

from videodit.config.validation import ValidationSpec
from videodit.core.device import Accelerator, Compute
from videodit.core.errors import UserError
from videodit.evaluation.generation import Target
from videodit.quant import FP8, NVFP4QAT, Dense
from videodit.runs.metrics import parse_rows
from videodit.runs.store import Store
from videodit.serving.calibration import layer_errors
from videodit.serving.exporting import Options, export
from videodit.serving.model import Model
from videodit.serving.packing import packable
from videodit.serving.saved import Saved
from videodit.serving.trial import SHOWN_CLIPS, Samples, Trial
from videodit.serving.verdicts import NO_VERDICT, distillation_verdict, verdict

ARMS = {"dense": "Dense", "ptq": "PTQ", "qat": "QAT"}
_MEASURED_PASSES = 4


@dataclass
class Comparison:
    summary: dict[str, Any]
    """What `report.json` holds."""
    targets: list[Target]
    videos: dict[str, Samples]
    curves: dict[str, list[dict[str, Any]]]
    """The rows of the two runs' metrics."""


def compare(
    dense: Saved, qat: Saved, folder: Path, seeds: int, accelerator: Accelerator
) -> Comparison:
    """The packed exports are left in `folder`."""
    distilled = qat.config.method.shortens_sampling and not dense.config.method.shortens_sampling
    _check(dense, qat, distilled)
    compute = Compute.resolve(accelerator, qat.config.precision.compute_dtype)
    samplers, names = dict.fromkeys(ARMS, qat.config.validation), dict(ARMS)
    if distilled:
        samplers["dense"] = full = dense.config.validation
        few = {"steps": samplers["qat"].steps, "sigmas": None, "cache": "none"}
        samplers["ptq"] = full.model_copy(update=few)
        ptq = "Teacher" if isinstance(qat.config.precision, Dense) else "PTQ teacher"
        names = {"dense": "Teacher", "ptq": f"{ptq}, {few['steps']} steps", "qat": "Student"}
    guided = samplers["dense" if samplers["dense"].is_guided else "qat"]
    trial = Trial(qat.config, compute, seeds, guided)
    curves = {"dense": parse_rows(dense.metrics()), "qat": parse_rows(qat.metrics())}

    summary, videos = dict[str, Any](), {}
    arms = {"dense": dense, "ptq": _quantized_like(qat, dense, samplers["ptq"]), "qat": qat}
    for arm, source in arms.items():
        is_dense = arm == "dense" or isinstance(source.config.precision, Dense)
        served = source if is_dense else _served(source, folder / arm, accelerator)
        summary[arm], videos[arm] = trial.run(Model(served, compute), samplers[arm], names[arm])
        summary[arm] |= {
            "name": names[arm],
            "model": source.describe(),
            "bytes": _size(served),
            "training_step_time": _step_time(source, curves.get(arm, curves["dense"])),
            "layers": {} if is_dense else layer_errors(source, compute, _MEASURED_PASSES),
        }
    if distilled:
        summary |= distillation_verdict(summary)
    else:
        summary |= verdict({arm: summary[arm]["by_seed"]["ms_ssim"] for arm in ARMS})
        summary |= {} if trial.has_videos else {"won_back": None, "verdict": NO_VERDICT}
    data, clips = qat.config.data, len(trial.scored)
    named = "synthetic data" if data.synthetic else ", ".join(data.train or ["the demo's clip"])
    summary["data"] = ", ".join(data.val) if data.val else f"{named}, which the runs trained on"
    warnings = [] if distilled else _differences(dense, qat)
    summary |= {"seeds": list(trial.seeds), "clips": clips, "warnings": warnings}
    summary |= {"distilled": distilled}
    return Comparison(summary, trial.targets[:SHOWN_CLIPS], videos, curves)


def _check(dense: Saved, qat: Saved, distilled: bool) -> None:
    """A teacher may be any pretrained model, and its student may be dense."""
    for saved in (dense, qat):
        if saved.is_packed or (saved.record is None and not (distilled and saved is dense)):
            raise UserError(
                f"{saved.location} is no run, checkpoint or dense export: check the path"
            )
    if dense.config.method.shortens_sampling > qat.config.method.shortens_sampling:
        raise UserError(f"{dense.location} is a distilled student: give its teacher first")
    if not distilled and not isinstance(dense.config.precision, Dense):
        raise UserError(f"{dense.location} was trained quantized: give the dense run first")
    if not distilled and isinstance(qat.config.precision, Dense):
        raise UserError(f"{qat.location} was trained dense: give a quantized run second")
    kinds = [
        (s.config.model.geometry(), s.config.model.inputs(), s.config.task.label)
        for s in (dense, qat)
    ]
    if kinds[0] != kinds[1]:
        raise UserError("the two runs differ in their model or their task: train both alike")


def _quantized_like(qat: Saved, dense: Saved, sampler: ValidationSpec) -> Saved:
    """PTQ, with QAT's own quantizer and calibration data."""
    own = {key: getattr(dense.config, key) for key in ("model", "adapter", "seed")}
    own |= {"validation": sampler}
    return replace(dense.under(qat.config.precision), config=qat.config.model_copy(update=own))


def _differences(dense: Saved, qat: Saved) -> list[str]:
    assert dense.record is not None and qat.record is not None
    a, b = (r.training_keys | {"steps taken": r.step} for r in (dense.record, qat.record))
    keys = sorted(
        k for k in a.keys() | b.keys() if a.get(k) != b.get(k) and not k.startswith("precision.")
    )
    found = [f"{k} ({a.get(k, 'the default')} and {b.get(k, 'the default')})" for k in keys]
    if dense.record.data_fingerprint != qat.record.data_fingerprint:
        found.append("their clips or captions")
    return [f"The runs differ in more than precision: {', '.join(found)}."] if found else []


def _served(source: Saved, out: Path, accelerator: Accelerator) -> Saved:
    """Its packed export, for a precision that has one."""
    if not isinstance(source.config.precision, NVFP4QAT | FP8):
        return source
    export(source, Store.at(out), "nvfp4", Options(accelerator=accelerator))
    return Saved.open(str(out))


def _size(saved: Saved) -> int:
    """Of the weights as they are served: packed where they are, and otherwise in bf16."""
    total = 0.0
    for expert in saved.config.model.experts():
        packed = packable(saved, expert) if saved.is_packed else {}
        for name, parameter in saved.config.model.build(expert).named_parameters():
            gemm = packed.get(name.removesuffix(".weight"))
            total += parameter.numel() * (2 if gemm is None else gemm.bytes_per_weight)
    return math.ceil(total)


def _step_time(saved: Saved, rows: list[dict[str, Any]]) -> float | None:
    """Over the steps that ran in its own precision, but for the first, which warms up."""
    after = max(1, saved.record.dense_steps if saved.record else 0)
    times = [
        row["perf/step_time"] for row in rows if row["step"] > after and "perf/step_time" in row
    ]
    return median(times) if times else None
