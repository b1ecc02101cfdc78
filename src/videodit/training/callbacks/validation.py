"""Sampling from fixed noise, scoring against the clips, and saving the videos."""

import re
from dataclasses import dataclass
from pathlib import PurePosixPath
from statistics import fmean
from typing import Any

import torch
from torch import Tensor

from videodit.core.batch import Batch, EncodedClip, Latents, to_pixels
from videodit.core.errors import RunError
from videodit.core.seeding import generator
from videodit.evaluation.ms_ssim import ms_ssim
from videodit.media.write import write_mp4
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


class Validation(RunCallback):
    """Always samples with the quantized forward, since that is what would be served."""

    def __init__(self, data: VideoData) -> None:
        self._data = data
        self._targets: list[_Target] = []
        self._guidance: Guidance | None = None

    def before_training(self, module: VideoModule) -> None:
        settings = module.config.validation
        if not settings.every:
            return
        for number, (clip, encoded) in enumerate(self._data.validation_clips(settings.clips)):
            stem = re.sub(r"[^A-Za-z0-9_-]+", "_", PurePosixPath(clip.name).stem)[:60]
            pixels, ceiling = None, None
            if isinstance(clip, EncodedClip):
                pixels = self._decode(encoded.latents)
            elif clip.pixels is not None:
                pixels, ceiling = clip.pixels, ms_ssim(self._decode(encoded.latents), clip.pixels)
            self._targets.append(_Target(f"{number:02d}-{stem}", encoded, pixels, ceiling))
        if settings.guidance != 1:
            self._guidance = Guidance(settings.guidance, self._data.embed(settings.negative_prompt))
        if module.step == 0:
            self._validate(module)

    def after_step(
        self, module: VideoModule, metrics: dict[str, Any], batches: list[Batch]
    ) -> None:
        if module.due(module.config.validation.every):
            self._validate(module)

    def _validate(self, module: VideoModule) -> None:
        launch, fps = module.launch, module.config.data.fps
        scores = []
        for number, target in enumerate(self._targets):
            pixels = self._decode(self._sample(module, number, target.encoded))
            if target.pixels is not None:
                scores.append(ms_ssim(pixels, target.pixels))
                pixels = torch.cat([target.pixels, pixels], dim=2)
            mp4 = launch.folder.videos(module.step) / f"{target.label}.mp4"
            write_mp4(mp4, pixels, fps)
            video = Video(f"val/video/{target.label}", target.encoded.caption, pixels, fps, mp4)
            launch.journal.log_video(module.step, video)
        ceilings = [target.ceiling for target in self._targets if target.ceiling is not None]
        means = {"val/ms_ssim": scores, "val/ms_ssim_ceiling": ceilings}
        if scores:
            launch.journal.log(module.step, {key: fmean(v) for key, v in means.items() if v})

    def _sample(self, module: VideoModule, number: int, encoded: EncodedClip) -> Latents:
        settings = module.config.validation
        source = generator(settings.seed, "validation", number)
        noise = {
            modality: torch.randn(clean.shape, generator=source).to(clean.device)
            for modality, clean in encoded.latents.items()
        }
        sigmas = sigma_schedule(settings.steps, settings.shift)
        with module.student.quantizing(True):
            latents = sample(module.student, noise, encoded.conditions, sigmas, self._guidance)
        if not all(x.isfinite().all() for x in latents.values()):
            raise RunError(f"the sample at step {module.step} is not finite: try a lower optim.lr")
        return latents

    def _decode(self, latents: Latents) -> Tensor:
        return to_pixels(self._data.encoders.codec.decode(latents["video"])).cpu()
