"""Sampling from fixed noise, scoring against the clips, and saving the videos."""

import re
from dataclasses import dataclass
from pathlib import PurePosixPath
from statistics import fmean
from typing import Any

import torch
from torch import Tensor

from videodit.core.batch import Batch, Clip, EncodedClip, Latents, to_pixels
from videodit.core.errors import RunError
from videodit.core.seeding import generator
from videodit.evaluation.ms_ssim import ms_ssim
from videodit.media.write import write_mp4
from videodit.runs.checkpoints import step_name
from videodit.sampling.euler import Guidance, sample, sigma_schedule
from videodit.tracking.logger import Video
from videodit.training.callbacks.base import RunCallback
from videodit.training.datamodule import VideoData
from videodit.training.module import VideoModule


@dataclass(frozen=True)
class _Target:
    label: str
    encoded: EncodedClip
    pixels: Tensor | None
    """What the sample is scored against: the clip, or its decoded latents, or nothing."""
    ceiling: float | None
    """The score of the clip's own latents: what the codec alone loses."""


@dataclass(frozen=True)
class _Result:
    label: str
    caption: str
    pixels: Tensor
    score: float | None
    ceiling: float | None


class Validation(RunCallback):
    """Always samples with the quantized forward, since that is what would be served."""

    def __init__(self, data: VideoData) -> None:
        self._data = data
        self._clips: list[EncodedClip] = []
        self._targets: dict[int, _Target] = {}
        """Of the clips that this rank scores, by their number."""
        self._guidance: Guidance | None = None

    def before_training(self, module: VideoModule) -> None:
        settings, launch = module.config.validation, module.launch
        if not settings.every:
            return
        launch.world.on_all(lambda: self._prepare(module))
        if module.due(settings.every) and launch.world.on_first(lambda: _is_missing(module)):
            self._validate(module)

    def after_step(
        self, module: VideoModule, metrics: dict[str, Any], batches: list[Batch]
    ) -> None:
        if module.due(module.config.validation.every):
            self._validate(module)

    def _prepare(self, module: VideoModule) -> None:
        settings, mesh = module.config.validation, module.launch.mesh
        for number, (clip, encoded) in enumerate(self._data.validation_clips(settings.clips)):
            self._clips.append(encoded)
            if number % mesh.shape.data == mesh.data_rank and mesh.sample.rank == 0:
                self._targets[number] = self._target(number, clip, encoded)
        if settings.guidance != 1:
            self._guidance = Guidance(settings.guidance, self._data.embed(settings.negative_prompt))

    def _target(self, number: int, clip: Clip | EncodedClip, encoded: EncodedClip) -> _Target:
        stem = re.sub(r"[^A-Za-z0-9_-]+", "_", PurePosixPath(clip.name).stem)[:60]
        pixels, ceiling = None, None
        if isinstance(clip, EncodedClip):
            pixels = self._decode(encoded.latents)
        elif clip.pixels is not None:
            pixels, ceiling = clip.pixels, ms_ssim(self._decode(encoded.latents), clip.pixels)
        return _Target(f"{number:02d}-{stem}", encoded, pixels, ceiling)

    def _validate(self, module: VideoModule) -> None:
        mesh, world, count = module.launch.mesh, module.launch.world, len(self._clips)
        samples = {}
        with module.served_weights(), module.student.quantizing(True):
            # Sharded ranks must all run every forward pass, so a spare one repeats a clip.
            for first in range(0, count, mesh.shape.data):
                number = min(first + mesh.data_rank, count - 1)
                samples[number] = self._sample(module, number)
        own: list[_Result] = []
        world.on_all(lambda: own.extend(self._score(module, n, samples[n]) for n in self._targets))
        results = [result for share in world.collect(own) for result in share]
        world.on_first(lambda: _log(module, sorted(results, key=lambda result: result.label)))

    def _sample(self, module: VideoModule, number: int) -> Latents:
        settings, encoded = module.config.validation, self._clips[number]
        source = generator(settings.seed, "validation", number)
        noise = {
            modality: torch.randn(clean.shape, generator=source).to(clean.device)
            for modality, clean in encoded.latents.items()
        }
        sigmas = sigma_schedule(settings.steps, settings.shift)
        # Sampling may take longer than a signalled job has left. Its next launch makes up for it.
        return sample(
            module.student,
            noise,
            encoded.conditions,
            sigmas,
            self._guidance,
            module.launch.stop_if_asked,
        )

    def _score(self, module: VideoModule, number: int, latents: Latents) -> _Result:
        if not all(x.isfinite().all() for x in latents.values()):
            raise RunError(f"the sample at step {module.step} is not finite: try a lower optim.lr")
        target, pixels, score = self._targets[number], self._decode(latents), None
        if target.pixels is not None:
            score = ms_ssim(pixels, target.pixels)
            pixels = torch.cat([target.pixels, pixels], dim=2)
        return _Result(target.label, target.encoded.caption, pixels, score, target.ceiling)

    def _decode(self, latents: Latents) -> Tensor:
        return to_pixels(self._data.encoders.codec.decode(latents["video"])).cpu()


def _is_missing(module: VideoModule) -> bool:
    """Whether the step that a launch starts from has yet to be validated."""
    scored = "val/ms_ssim" in module.launch.journal.numbers_at(module.step)
    return (
        not scored and not (module.launch.folder.store / "videos" / step_name(module.step)).names()
    )


def _log(module: VideoModule, results: list[_Result]) -> None:
    launch, fps = module.launch, module.config.data.fps
    for result in results:
        mp4 = launch.folder.videos(module.step) / f"{result.label}.mp4"
        write_mp4(mp4, result.pixels, fps)
        video = Video(f"val/video/{result.label}", result.caption, result.pixels, fps, mp4)
        launch.journal.log_video(module.step, video)
    scores = [result.score for result in results if result.score is not None]
    ceilings = [result.ceiling for result in results if result.ceiling is not None]
    if scores:
        means = {"val/ms_ssim": scores, "val/ms_ssim_ceiling": ceilings}
        launch.journal.log(module.step, {key: fmean(v) for key, v in means.items() if v})
