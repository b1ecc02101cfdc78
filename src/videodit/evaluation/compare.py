"""`videodit compare`: a dense model and its quantized versions, on the same prompts and noise."""

import gc
import math
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from itertools import product
from pathlib import Path, PurePosixPath
from statistics import median
from typing import Any

from pydantic import PositiveInt

from videodit.assembly import meta_model
from videodit.cluster.world import World
from videodit.config.specs import Config
from videodit.core.console import warn
from videodit.core.device import Accelerator, Compute
from videodit.core.errors import UserError, redact_urls
from videodit.core.spec import Spec
from videodit.evaluation.candidates import Candidate, Candidates, pairs
from videodit.evaluation.eval_set import SHOWN_CLIPS, EvalSet, Samples
from videodit.evaluation.findings import SPARED, findings
from videodit.evaluation.judge import Judge
from videodit.evaluation.significance import distillation_verdict, likeness_verdict, verdict
from videodit.export.formats import ExportOptions, export
from videodit.export.packed import packable_layers
from videodit.files.store import Store
from videodit.inference.activation_scales import ActivationMeter
from videodit.inference.generation import Target
from videodit.inference.model import ServedModel
from videodit.inference.prompts import prompt_texts
from videodit.inference.validation_set import has_clips
from videodit.quant.calibration.finished import FinishedParts, Part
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
    targets: dict[int, Target]
    """The clips that are shown, by number, with the worst one first."""
    videos: dict[str, Samples]
    curves: dict[str, list[dict[str, Any]]]
    """The rows of the metrics of each candidate that is a run."""


@dataclass(frozen=True)
class Sampled:
    """The candidates' samples before they are decoded and scored. Only rank zero has the parts."""

    candidates: Candidates
    baseline: str
    eval_set: EvalSet
    parts: dict[str, dict[tuple[int, int], Part]]
    """What `EvalSet.sample` returned, by candidate, and then by clip number and seed."""
    facts: dict[str, dict[str, Any]]
    """What each candidate's entry in `report.json` holds besides its scores."""
    data: str
    warnings: list[str]


def sample_candidates(
    candidates: Candidates,
    folder: Path,
    options: CompareOptions,
    world: World,
    finished: FinishedParts,
) -> Sampled:
    """Share out the samples that are not `finished` among the ranks, all of which call this.

    Each holds one model at a time. The packed exports of runs are left in `folder`.
    """
    by_key, subject = candidates.by_key, candidates.by_key[candidates.subject]
    config, dense = subject.saved.config, by_key["dense"]
    baseline = candidates.baseline(options.baseline)
    triggers = (each.saved.config.data.trigger for each in by_key.values())
    prompts = prompt_texts(options.prompts, next(filter(None, triggers), None))
    if not (prompts or has_clips(config)):
        raise UserError("there is nothing to sample: add --prompts FILE or data.val=CLIPS")
    compute = Compute.resolve(options.accelerator, config.precision.compute_dtype, world.local_rank)
    guided = dense.sampler if dense.sampler.is_guided else subject.sampler
    eval_set = world.rank_zero_first(
        lambda: EvalSet(config, compute, options.seeds, guided, prompts)
    )
    warnings = candidates.differences()
    if not (eval_set.has_videos or candidates.distilled):
        warnings += _learned_from_clips(candidates)
    if not eval_set.has_videos and (options.seeds > 1 or not candidates.distilled):
        load = partial(_load_dinov2, eval_set, options.dinov2, candidates.distilled)
        warnings += world.on_rank_zero(load)
    elif options.dinov2:
        raise UserError(
            "--dinov2 needs prompts with no video, and for a student 2 seeds: remove it"
        )
    warnings += world.on_rank_zero(lambda: _load_judge(eval_set, candidates, compute))

    models, facts = dict[str, ServedModel](), dict[str, dict[str, Any]]()
    for key, candidate in by_key.items():
        if first := candidate.repeats:
            models[key], facts[key] = models[first], facts[first] | {"layers": {}}
        else:
            models[key], facts[key] = _served(candidate, folder / key, compute, options)
        is_paired = pairs(models[key].config.model, models[key].config.precision, candidate.sampler)
        facts[key] |= {"name": candidate.name, "paired": is_paired}

    loaded: list[ServedModel] = []

    def sample(key: str, number: int, seed: int) -> Part:
        if loaded and (last := loaded.pop()) is not models[key]:
            last.unload()
        loaded.append(models[key])
        return eval_set.sample(models[key], by_key[key].sampler, number, seed)

    names = {key: {at: f"{key}-{name}" for at, name in eval_set.names.items()} for key in by_key}
    makers = {name: partial(sample, k, *at) for k in names for at, name in names[k].items()}
    made = finished.complete(makers, world, "Sampling for the report")
    for model in loaded:
        model.unload()
    parts = {key: {at: made[name] for at, name in names[key].items()} for key in by_key if made}
    data = _data(config, prompts, eval_set)
    return Sampled(candidates, baseline, eval_set, parts, facts, data, warnings)


def compare(sampled: Sampled) -> Comparison:
    """Score each candidate's samples, and judge the differences."""
    candidates, eval_set, baseline = sampled.candidates, sampled.eval_set, sampled.baseline
    by_key = candidates.by_key
    runs = {k: c.saved for k, c in by_key.items() if c.kind in ("dense", "qat") and not c.repeats}
    curves = {key: parse_rows(saved.metrics()) for key, saved in runs.items()}

    summary, videos = dict[str, Any](), {}
    for key, candidate in by_key.items():
        scores, videos[key] = eval_set.score(sampled.parts[key], candidate.sampler, candidate.name)
        summary[key] = scores | sampled.facts[key]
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
    numbers, shipped = sorted(eval_set.scored), candidates.shipped
    arms = list(by_key)
    arms.insert(arms.index(candidates.subject), arms.pop(arms.index(shipped)))
    summary |= {
        "arms": arms,
        "sampled": numbers * len(eval_set.seeds),
        "labels": [t.encoded.caption or short_name(t.encoded.name) for t in eval_set.targets],
        "baseline": baseline,
        "against": "clips" if eval_set.has_videos else "dense",
        "data": sampled.data,
        "seeds": list(eval_set.seeds),
        "clips": len(eval_set.scored),
        "warnings": sampled.warnings,
        "distilled": candidates.distilled,
    }
    summary |= findings(summary, shipped)
    shown = dict(enumerate(eval_set.targets[:SHOWN_CLIPS]))
    if (worst := summary["worst_clip"]) is not None:
        if worst not in shown:  # so its videos were not kept
            for key, seed in product(by_key, eval_set.seeds):
                part = sampled.parts[key][worst, seed]
                videos[key][worst, seed] = eval_set.decode(part, by_key[key].sampler, worst)
        shown = {worst: eval_set.targets[worst]} | shown
    return Comparison(summary, shown, {key: videos[key] for key in arms}, curves)


def _served(
    candidate: Candidate, out: Path, compute: Compute, options: CompareOptions
) -> tuple[ServedModel, dict[str, Any]]:
    """Return a candidate's model, not yet loaded, and what `report.json` says of it."""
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
    return ServedModel(saved, compute, adapters, options.offload), {
        "model": short_name(candidate.saved.location) + (f", step {step}" if step else ""),
        "bytes": _size(saved),
        # FP4 attention is always emulated.
        "emulated": recipe.changes_attention or "emulat" in recipe.describe(compute.device),
        "layers": layers,
        **_worst_layers(candidate.saved, layers),
    }


def _worst_layers(saved: SavedModel, errors: dict[str, float]) -> dict[str, Any]:
    """Return the ranking that calibration made or, of a run, the layers by their rounding errors.

    Each has the `bytes` that it would add in bf16.
    """
    if ranking := saved.record and saved.record.calibration.get("ranking"):
        return ranking
    totals, added = Counter[str](), Counter[str]()
    for expert in saved.config.model.experts() if errors else ():
        model, prepared = meta_model(saved.config.model, saved.config.precision, expert)
        for name, gemm in prepared.gemms.items():
            weights = model.get_parameter(f"{name}.weight").numel()
            added[f"{expert}.{name}"] = round(weights * (2 - gemm.bytes_per_weight))
    for key, error in errors.items():
        if key.endswith("_error") and (name := key.partition("/")[0]) in added:
            totals[name] += error  # type: ignore[assignment]
    return {"worst_layers": [{"name": n, "bytes": added[n]} for n, _ in totals.most_common(SPARED)]}


def _load_judge(eval_set: EvalSet, candidates: Candidates, compute: Compute) -> list[str]:
    """Give the set the first judge that a model names. Return a warning if it cannot be had."""
    configs = [candidates.by_key[key].saved.config for key in (candidates.subject, "dense")]
    config = next((each for each in configs if each.validation.judge != "auto"), configs[0])
    eval_set.judge = Judge.of(config, compute)
    is_lacking = config.judge and not eval_set.judge
    return [f"There is no prompt match without {config.judge}."] if is_lacking else []


def _load_dinov2(eval_set: EvalSet, location: str | Path | None, across_seeds: bool) -> list[str]:
    """Give the set DINOv2. If the default one cannot be had, return a warning that says so."""
    try:
        eval_set.use_dinov2(str(location or DINOV2), across_seeds)
    except UserError as error:
        if location:
            raise
        warn(str(error))  # which may name a path, and so stays out of the report
        return [f"There is no DINOv2 distance without {DINOV2}."]
    return []


def _learned_from_clips(candidates: Candidates) -> list[str]:
    """Return a warning for each QAT run that did not set out to match the dense model."""
    found = []
    for candidate in candidates.by_key.values():
        record = candidate.saved.record
        method = record and record.config.get("method")  # an export has none
        if (
            candidate.kind == "qat"
            and not candidate.repeats
            and method
            and method.get("teacher_weight") != 1
        ):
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
        total += 2 * sum(factor.numel() for factor in saved.branch(expert).values())
    return math.ceil(total)


def _step_time(saved: SavedModel, rows: list[dict[str, Any]]) -> float | None:
    """Return the median time of the steps in its own precision, without the run's first step."""
    after = max(1, saved.record.dense_steps if saved.record else 0)
    times = [
        row["perf/step_time"] for row in rows if row["step"] > after and "perf/step_time" in row
    ]
    return median(times) if times else None
