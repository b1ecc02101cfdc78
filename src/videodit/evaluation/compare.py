"""`videodit compare`: a dense model and its quantized versions, on the same prompts and noise."""

import gc
import math
import re
import time
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import cycle
from pathlib import Path, PurePosixPath
from statistics import fmean, median, stdev
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from videodit.config.specs import Config
from videodit.config.validation import ValidationSpec
from videodit.core.batch import Clip
from videodit.core.console import warn, with_progress
from videodit.core.device import Accelerator, Compute
from videodit.core.errors import UserError, redact_urls
from videodit.data.encoder import SampleEncoder
from videodit.evaluation.candidates import Candidate, Candidates
from videodit.evaluation.frechet import Features, validation_frechet
from videodit.evaluation.scores import covering, fixed_losses, mean_losses, means
from videodit.evaluation.significance import distillation_verdict, likeness_verdict, verdict
from videodit.export import formats
from videodit.export.packed import packable_layers
from videodit.files.store import Store
from videodit.inference.activation_scales import layer_errors
from videodit.inference.generation import Target, Video
from videodit.inference.model import Model
from videodit.inference.own_samples import has_clips, open_clips
from videodit.inference.validation_set import ValidationSet
from videodit.media import similarity
from videodit.media.similarity import movement, nearest
from videodit.quant import FP8, NVFP4QAT, Recipe
from videodit.runs.folder import parse_rows
from videodit.runs.saved import SavedModel
from videodit.sampling import Sampler
from videodit.tasks import ImageToVideo

SHOWN_CLIPS = 4
_DINOV2_FRAMES = 8

Samples = dict[tuple[int, int], Video]
"""A candidate's videos, by clip number and seed."""


class EvalSet:
    """The clips and seeds on which each candidate of a comparison is sampled and scored.

    A prompt that has no video is scored against the first candidate's sample. `guided` is the
    sampler of any candidate that uses guidance. Any `prompts` replace the validation clips.
    """

    def __init__(
        self,
        config: Config,
        compute: Compute,
        seeds: int,
        guided: Sampler,
        prompts: Sequence[str],
    ) -> None:
        self._config, self._compute = config, compute
        settings, task = config.validation, config.task
        needs_pictures = task.needs.source or isinstance(task, ImageToVideo)
        self.has_pictures = needs_pictures or bool(task.reads.roles and has_clips(config))
        config = config.model_copy(update={"validation": guided})
        if not prompts:
            clips = ValidationSet.open(config, compute)
        elif self.has_pictures:
            clips = open_clips(config, compute)
        else:
            clips = ValidationSet(config, [], SampleEncoder(config.data_settings, compute, []))
        self._generator, self.is_held_out = clips.generator, clips.loss_is_held_out
        self.targets = self._prompted(clips, prompts) if prompts else _first(clips, settings.clips)
        clips.encoder.encoders.release("text")
        clips.encoder.encoders.release("image")

        self._frechet = validation_frechet(settings, compute.device)
        self._dinov2: Features | None = None
        self._wanted_features: dict[tuple[int, int], Tensor] = {}
        self.seeds = range(settings.seed, settings.seed + seeds)
        self._wanted = {(n, s): t.video for n, t in enumerate(self.targets) for s in self.seeds}
        self._real = {n: t.video.pixels for n, t in enumerate(self.targets) if t.video}
        self.scored = set(self._real or range(len(self.targets)))

    @property
    def has_videos(self) -> bool:
        return bool(self._real)

    def use_dinov2(self, location: str) -> None:
        """Also score each sample by its DINOv2 distance from the first candidate's."""
        features = Features("dinov2", location, self._compute.device)
        if features.metric != "fd_dinov2":
            raise UserError(f"dinov2={location} is a file: give DINOv2's folder or Hub id")
        self._dinov2 = features

    def run(
        self, model: Model, sampler: ValidationSpec, name: str
    ) -> tuple[dict[str, Any], Samples]:
        """Sample one candidate, and return its scores and the videos to show."""
        served, seconds, videos = model.describe(), [], {}
        if unquantized := sampler.under(model.config.precision).unquantized_steps:
            served += f"; dense activations on {len(unquantized)} of {sampler.steps} steps"
        generator, features, reached = replace(self._generator, sampler=sampler), [], set()
        rows: dict[int, list[dict[str, float]]] = {seed: [] for seed in self.seeds}
        for number, seed in with_progress(self._wanted, len(self._wanted), f"Sampling {name}"):
            clip, started = self.targets[number].encoded, time.perf_counter()
            latents = generator.latents(model.denoiser, clip, seed, number)
            model.compute.synchronize()
            seconds.append(time.perf_counter() - started)
            video = generator.decode(latents, clip)
            self._wanted[number, seed] = wanted = self._wanted[number, seed] or video
            if number in self.scored:
                rows[seed].append(row := similarity.compare(video.pixels, wanted.pixels))
            if not self._real:
                row |= movement(video.pixels) | self._distance(video, number, seed)
            elif number in self._real and self._config.method.shortens_sampling:
                match, row["nearest_ms_ssim"] = nearest(video.pixels, self._real)
                reached.add(match)
            elif number in self._real:
                row["loss"] = self._loss(model, number, seed)
            if self._frechet:
                features.append(self._frechet.features(video.pixels))
            if number < SHOWN_CLIPS:
                videos[number, seed] = video
        every = [row for own in rows.values() for row in own]
        found = _over_seeds([means(own) for own in rows.values()]) | {
            "by_sample": {metric: [row.get(metric) for row in every] for metric in means(every)},
            "served": served,
            "steps": sampler.steps,
            "sampling_time": median(seconds),
            "sampling_step_time": median(seconds) / sampler.steps,
        }
        if reached:
            found["clips_reached"] = len(reached)
        if self._frechet:
            found |= self._frechet.score(features)
        return found, videos

    def _prompted(self, clips: ValidationSet, prompts: Sequence[str]) -> list[Target]:
        """Return a target with no video for each prompt. Any pictures are those of `clips`."""
        encoder, targets = clips.encoder, []
        pictures = cycle(_first(clips, len(prompts)) if self.has_pictures else [None])
        for number, (prompt, target) in enumerate(zip(prompts, pictures, strict=False)):
            name = f"Prompt {number + 1}"
            if target is None:
                clip = Clip(name, prompt, self._config.data.shape, None)
                target = clips.generator.target(number, clip, encoder.encode(clip))
            else:
                conditions = target.encoded.conditions | encoder.embed(prompt)
                encoded = replace(target.encoded, name=name, caption=prompt, conditions=conditions)
                target = replace(target, encoded=encoded, video=None, ceiling=None)
            targets.append(target)
        return targets

    def _distance(self, video: Video, number: int, seed: int) -> dict[str, float]:
        """Return the mean cosine distance of some frames' class tokens from the dense sample's."""
        if self._dinov2 is None:
            return {}
        frames = len(video.pixels)
        chosen = torch.linspace(0, frames - 1, min(frames, _DINOV2_FRAMES)).round().long()
        own = F.normalize(self._dinov2(video.pixels[chosen]).double())
        wanted = self._wanted_features.setdefault((number, seed), own)
        # This is 1 - cosine, in a form that is exactly 0 for equal frames.
        return {"dinov2": (own - wanted).square().sum(dim=1).mean().item() / 2}

    def _loss(self, model: Model, number: int, seed: int) -> float:
        config, clip = self._config, self.targets[number].encoded
        trained = config.model.trained_experts()
        timesteps = covering(config.validation.timesteps, model.denoiser, trained)
        row = list(fixed_losses(model.denoiser, config.task, clip, timesteps, seed, number))
        return mean_losses(model.denoiser, timesteps, [row], trained)["loss"]


def _first(clips: ValidationSet, count: int) -> list[Target]:
    return [clips.generator.target(n, *both) for n, both in enumerate(clips.clips(count))]


def _over_seeds(by_seed: list[dict[str, float]]) -> dict[str, Any]:
    series = {metric: [row[metric] for row in by_seed] for metric in by_seed[0]}
    spread = {metric: stdev(values) if values[1:] else None for metric, values in series.items()}
    return {m: fmean(values) for m, values in series.items()} | {"std": spread, "by_seed": series}


DINOV2 = "facebook/dinov2-small"
_MEASURED_PASSES = 4


@dataclass(frozen=True)
class CompareOptions:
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
    """The rows of the metrics of each candidate that is a run."""


def compare(candidates: Candidates, folder: Path, options: CompareOptions) -> Comparison:
    """Sample and score each candidate in turn. The packed exports of runs are left in `folder`."""
    by_key, subject = candidates.by_key, candidates.by_key[candidates.subject]
    config, dense = subject.saved.config, by_key["dense"]
    if not (options.prompts or has_clips(config)):
        raise UserError("there is nothing to sample: add --prompts FILE or data.val=CLIPS")
    compute = Compute.resolve(options.accelerator, config.precision.compute_dtype)
    guided = dense.sampler if dense.sampler.is_guided else subject.sampler
    eval_set = EvalSet(config, compute, options.seeds, guided, options.prompts)
    warnings = candidates.differences()
    if not (eval_set.has_videos or candidates.distilled):
        warnings += _learned_from_clips(candidates) + _load_dinov2(eval_set, options.dinov2)
    elif options.dinov2:
        raise UserError("--dinov2 scores quantized models on prompts with no video: remove it")
    runs = {
        key: candidate.saved
        for key, candidate in by_key.items()
        if candidate.kind in ("dense", "qat")
    }
    curves = {key: parse_rows(saved.metrics()) for key, saved in runs.items()}

    summary, videos = dict[str, Any](), {}
    for key, candidate in by_key.items():
        summary[key], videos[key] = _run(candidate, eval_set, folder / key, compute, options)
        rows = curves.get("dense" if key == "ptq" else key, [])
        summary[key]["training_step_time"] = _step_time(candidate.saved, rows)
        gc.collect()  # its model is held in reference cycles
        torch.cuda.empty_cache()

    judged = {
        key: candidate.name
        for key, candidate in by_key.items()
        if candidate.kind in ("calibrated", "qat")
    }
    if candidates.distilled:
        summary |= distillation_verdict(summary)
    else:
        summary |= verdict({key: summary[key]["by_seed"]["ms_ssim"] for key in by_key}, judged)
        if not eval_set.has_videos:
            summary |= likeness_verdict({key: summary[key]["by_sample"] for key in by_key}, judged)
    summary |= {
        "arms": list(by_key),
        "against": "clips" if eval_set.has_videos else "dense",
        "data": _data(config, options.prompts, eval_set),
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
    served, recipe = candidate.saved, candidate.saved.config.precision
    layers = layer_errors(candidate.saved, compute, _MEASURED_PASSES) if candidate.from_run else {}
    if candidate.from_run and isinstance(recipe, NVFP4QAT | FP8):
        exporting = formats.ExportOptions(accelerator=options.accelerator)
        formats.export(candidate.saved, Store.at(out), "nvfp4", exporting)
        served = SavedModel.open(str(out))
    model = Model(served, compute, candidate.adapters, options.offload)
    scores, videos = eval_set.run(model, candidate.sampler, candidate.name)
    step = candidate.saved.record and candidate.saved.record.step
    return scores | {
        "name": candidate.name,
        "model": short_name(candidate.saved.location) + (f", step {step}" if step else ""),
        "bytes": _size(served),
        "emulated": _is_emulated(recipe, compute.device),
        "layers": layers,
    }, videos


def _load_dinov2(eval_set: EvalSet, location: str | None) -> list[str]:
    """Give the set DINOv2. If the default one cannot be had, return a warning that says so."""
    try:
        eval_set.use_dinov2(location or DINOV2)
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


def _is_emulated(recipe: Recipe, device: torch.device) -> bool:
    """Return whether a precision's arithmetic is emulated here. FP4 attention always is."""
    return recipe.changes_attention or "emulat" in recipe.describe(device)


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
