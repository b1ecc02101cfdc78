"""`videodit compare`: dense, post-training quantized and QAT, on the same prompts and noise."""

import math
import time
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from statistics import fmean, median, stdev
from typing import Any

from videodit.config.specs import Config
from videodit.core.console import with_progress
from videodit.core.device import Accelerator, Compute
from videodit.core.errors import UserError
from videodit.evaluation.generation import Target, Video
from videodit.evaluation.loss import covering, fixed_losses, mean_losses
from videodit.evaluation.pictures import compare as compare_pictures
from videodit.evaluation.scores import means
from videodit.evaluation.spread import Difference
from videodit.inputs.held_out import HeldOut
from videodit.quant import FP8, NVFP4QAT, Dense
from videodit.runs.metrics import parse_rows
from videodit.runs.store import Store
from videodit.serving.calibration import survey
from videodit.serving.exporting import Options, export
from videodit.serving.model import Model
from videodit.serving.packing import packable
from videodit.serving.saved import Saved

ARMS = {"dense": "Dense", "ptq": "PTQ", "qat": "QAT"}
METRICS = {"ms_ssim": "MS-SSIM", "ssim": "SSIM", "psnr": "PSNR", "loss": "Loss"}
_NO_VERDICT = (
    "There is no verdict, since no prompt has a video. The scores are of likeness to the dense "
    "model's sample, which favours PTQ, because it has the same weights."
)
_SHOWN_CLIPS, _SURVEYED = 4, 4
Samples = dict[tuple[int, int], Video]
"""By clip and seed."""


@dataclass
class Comparison:
    summary: dict[str, Any]
    """What `report.json` holds."""
    targets: list[Target]
    videos: dict[str, Samples]
    curves: dict[str, list[dict[str, Any]]]
    """The rows of the two runs' metrics."""


def compare(
    dense_run: str,
    qat_run: str,
    folder: Path,
    overrides: Sequence[str],
    seeds: int,
    accelerator: Accelerator,
) -> Comparison:
    """The packed exports are left in `folder`. Every arm samples as the QAT run validates."""
    if any(override.startswith(("precision", "task")) for override in overrides):
        raise UserError("compare takes the precision and the task from the runs: remove them")
    dense, qat = (Saved.open(run, overrides) for run in (dense_run, qat_run))
    _check(dense, qat)
    compute = Compute.resolve(accelerator, qat.config.precision.compute_dtype)
    trial, warnings = _Trial(qat.config, compute, seeds), _differences(dense, qat)
    curves = {"dense": parse_rows(dense.metrics()), "qat": parse_rows(qat.metrics())}
    summary, videos = dict[str, Any](), {}
    for arm, source in {"dense": dense, "ptq": _quantized_like(qat, dense), "qat": qat}.items():
        served = source if arm == "dense" else _served(source, folder / arm, accelerator)
        summary[arm], videos[arm] = trial.run(Model(served, compute), ARMS[arm])
        summary[arm] |= {
            "model": source.describe(),
            "bytes": _size(served),
            "training_step_time": _step_time(source, curves.get(arm, curves["dense"])),
            "layers": {} if arm == "dense" else survey(source, compute, _SURVEYED).errors,
        }
    summary |= verdict({arm: summary[arm]["by_seed"]["ms_ssim"] for arm in ARMS})
    if not trial.has_videos:
        summary |= {"won_back": None, "verdict": _NO_VERDICT}
    data, clips = qat.config.data, len(trial.scored)
    named = "synthetic data" if data.synthetic else ", ".join(data.train or ["the demo's clip"])
    summary["data"] = ", ".join(data.val) if data.val else f"{named}, which the runs trained on"
    summary |= {"seeds": list(trial.seeds), "clips": clips, "warnings": warnings}
    return Comparison(summary, trial.targets[:_SHOWN_CLIPS], videos, curves)


class _Trial:
    """The clips and seeds of every arm. With no video, the first arm's samples stand in."""

    def __init__(self, config: Config, compute: Compute, seeds: int) -> None:
        self._config = config
        held_out, settings = HeldOut.open(config, compute), config.validation
        self._generator, self.seeds = (
            held_out.generator,
            range(settings.seed, settings.seed + seeds),
        )
        clips = enumerate(held_out.clips(settings.clips))
        self.targets = [self._generator.target(number, *both) for number, both in clips]
        self._wanted = {(n, s): t.video for n, t in enumerate(self.targets) for s in self.seeds}
        with_videos = {n for n, target in enumerate(self.targets) if target.video}
        self.has_videos, self.scored = (
            bool(with_videos),
            with_videos or set(range(len(self.targets))),
        )
        held_out.encoder.encoders.release("text")

    def run(self, model: Model, name: str) -> tuple[dict[str, Any], Samples]:
        served, seconds, videos = model.describe(), [], {}
        rows: dict[int, list[dict[str, float]]] = {seed: [] for seed in self.seeds}
        for number, seed in with_progress(self._wanted, len(self._wanted), f"Sampling {name}"):
            clip, started = self.targets[number].encoded, time.perf_counter()
            latents = self._generator.latents(model.denoiser, clip, seed, number)
            model.compute.synchronize()
            seconds.append((time.perf_counter() - started) / self._generator.sampler.steps)
            video = self._generator.decode(latents, clip)
            self._wanted[number, seed] = wanted = self._wanted[number, seed] or video
            if number in self.scored:
                loss = self._loss(model, number, seed) if self.has_videos else {}
                rows[seed].append(compare_pictures(video.pixels, wanted.pixels) | loss)
            if number < _SHOWN_CLIPS:
                videos[number, seed] = video
        scores = _scores([means(own) for own in rows.values()])
        return scores | {"served": served, "sampling_step_time": median(seconds)}, videos

    def _loss(self, model: Model, number: int, seed: int) -> dict[str, float]:
        config, clip, trained = (
            self._config,
            self.targets[number].encoded,
            model.config.model.trained_experts(),
        )
        timesteps = covering(config.validation.timesteps, model.denoiser, trained)
        row = list(fixed_losses(model.denoiser, config.task, clip, timesteps, seed, number))
        return {"loss": mean_losses(model.denoiser, timesteps, [row], trained)["loss"]}


def _check(dense: Saved, qat: Saved) -> None:
    for saved in (dense, qat):
        if saved.record is None or saved.is_packed:
            raise UserError(
                f"{saved.location} is no run, checkpoint or dense export: check the path"
            )
    if not isinstance(dense.config.precision, Dense):
        raise UserError(f"{dense.location} was trained quantized: give the dense run first")
    if isinstance(qat.config.precision, Dense):
        raise UserError(f"{qat.location} was trained dense: give a quantized run second")
    kinds = [
        (s.config.model.geometry(), s.config.model.inputs(), s.config.task.label)
        for s in (dense, qat)
    ]
    if kinds[0] != kinds[1]:
        raise UserError("the two runs differ in their model or their task: train both alike")


def _quantized_like(qat: Saved, dense: Saved) -> Saved:
    """PTQ, with QAT's own quantizer and calibration data."""
    own = {key: getattr(dense.config, key) for key in ("model", "adapter", "seed")}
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


def _scores(by_seed: list[dict[str, float]]) -> dict[str, Any]:
    series = {metric: [row[metric] for row in by_seed] for metric in by_seed[0]}
    spread = {metric: stdev(values) if values[1:] else None for metric, values in series.items()}
    return {m: fmean(values) for m, values in series.items()} | {"std": spread, "by_seed": series}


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


def verdict(scores: dict[str, list[float]]) -> dict[str, Any]:
    """From each arm's MS-SSIM at each seed."""
    loss = Difference.paired(scores["dense"], scores["ptq"])
    gain = Difference.paired(scores["qat"], scores["ptq"])

    def amount(difference: Difference) -> str:
        margin = "" if difference.margin is None else f" ± {difference.margin:.2g}"
        return f"{abs(difference.mean):.2g}{margin}"

    is_lost, won_back = loss.mean > 0 and not loss.within_noise, None
    text = f"QAT scores {amount(gain)} {'above' if gain.mean >= 0 else 'below'} PTQ in MS-SSIM"
    if gain.margin is None:
        text += ". One seed cannot tell whether that is within the noise: use several."
    elif gain.within_noise:
        text += ", which is within the noise."
    elif gain.mean < 0 or not is_lost:
        text += "."
    elif (won_back := gain.mean / loss.mean) > 1:
        text += f", and wins back more than the {amount(loss)} that PTQ loses."
    else:
        text += f", and wins back {won_back:.0%} of the {amount(loss)} that PTQ loses."
    if loss.margin is not None and not is_lost:
        where = "within the noise" if loss.within_noise else "in PTQ's favour"
        text += f" The gap between dense and PTQ, {amount(loss)}, is {where}"
        text += ", so there is no share to win back."
    return {
        "won_back": won_back,
        "ptq_loss": asdict(loss),
        "qat_gain": asdict(gain),
        "verdict": text,
    }
