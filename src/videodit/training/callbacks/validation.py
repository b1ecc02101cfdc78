"""Sampling from fixed noise, scoring against the clips, and the loss at fixed timesteps."""

import re
from dataclasses import dataclass
from pathlib import PurePosixPath
from statistics import fmean
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from videodit.core.batch import Batch, Clip, Conditions, EncodedClip, Latents, Sound, to_pixels
from videodit.core.errors import RunError
from videodit.core.flow import shift_for
from videodit.core.seeding import generator
from videodit.core.storage import atomic
from videodit.evaluation.loss import covering, fixed_losses
from videodit.evaluation.ms_ssim import ms_ssim
from videodit.media.write import encode_png, write_mp4
from videodit.methods.method import STUDENT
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
    source: Tensor | None


@dataclass(frozen=True)
class _Result:
    label: str
    caption: str
    pixels: Tensor
    fps: float
    sound: Sound | None
    """The sample's."""
    score: float | None
    ceiling: float | None


class Validation(RunCallback):
    """Always samples with the quantized forward, since that is what would be served."""

    def __init__(self, data: VideoData) -> None:
        self._data = data
        self._clips: list[EncodedClip] = []
        self._targets: dict[int, _Target] = {}
        """Of the clips that this rank scores, by their number."""
        self._loss_clips: dict[int, EncodedClip] = {}
        self._negative_text: Conditions = {}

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
        settings, mesh, task = module.config.validation, module.launch.mesh, module.config.task
        for number, (clip, encoded) in enumerate(self._data.validation_clips(settings.clips)):
            self._clips.append(encoded)
            if number % mesh.shape.data == mesh.data_rank and mesh.sample.rank == 0:
                self._targets[number] = self._target(number, clip, encoded)
        self._loss_clips = self._data.loss_clips(settings.loss_clips)
        if settings.is_guided and task.guides_by_text:
            self._negative_text = self._data.encoder.embed(settings.negative_prompt)

    def _target(self, number: int, clip: Clip | EncodedClip, encoded: EncodedClip) -> _Target:
        stem = re.sub(r"[^A-Za-z0-9_-]+", "_", PurePosixPath(clip.name).stem)[:60]
        pixels, ceiling, source, task = None, None, None, self._data.config.task
        if isinstance(clip, EncodedClip):
            pixels = self._decode(encoded.latents, encoded)
        elif (pixels := clip.pixels) is not None:
            ceiling = ms_ssim(self._decode(encoded.latents, encoded), pixels)
        if task.shows_source:
            codec = self._data.encoder.encoders.codec
            source = to_pixels(task.source(encoded.latents, encoded.conditions, codec)).cpu()
        return _Target(f"{number:02d}-{stem}", encoded, pixels, ceiling, source)

    def _validate(self, module: VideoModule) -> None:
        mesh, world, count = module.launch.mesh, module.launch.world, len(self._clips)
        samples = {}
        with module.trainees[STUDENT].served_weights(), module.student.quantizing(True):
            # Sharded ranks must all run every forward pass, so a spare one repeats a clip.
            for first in range(0, count, mesh.shape.data):
                number = min(first + mesh.data_rank, count - 1)
                samples[number] = self._sample(module, number)
            losses = self._losses(module)
        own: list[_Result] = []
        world.on_all(lambda: own.extend(self._score(module, n, samples[n]) for n in self._targets))
        results = [result for share in world.collect(own) for result in share]
        world.on_first(lambda: _log(module, sorted(results, key=lambda r: r.label), losses))

    def _sample(self, module: VideoModule, number: int) -> Latents:
        settings, task, encoded = module.config.validation, module.config.task, self._clips[number]
        source = generator(settings.seed, "validation", number)
        noise = {
            modality: torch.randn(clean.shape, generator=source).to(clean.device)
            for modality, clean in encoded.latents.items()
        }
        negative, (_, *later) = (
            self._negative_text | task.negative(encoded.conditions),
            module.student.windows,
        )
        own = {} if settings.guidance_2 is None else dict.fromkeys(later, settings.guidance_2)
        audio = {} if settings.audio_guidance is None else {"audio": settings.audio_guidance}
        shift = shift_for(settings.shift, module.student.geometry.tokens(encoded.shape))
        # Sampling may take longer than a signalled job has left. Its next launch makes up for it.
        return sample(
            module.student,
            task.start(noise, encoded.conditions),
            encoded.conditions,
            sigma_schedule(settings.sigmas or settings.steps, shift, settings.last_sigma),
            Guidance(settings.guidance, negative, own, audio),
            module.launch.stop_if_asked,
        )

    def _losses(self, module: VideoModule) -> dict[str, float]:
        """Means over all ranks' clips, however unevenly those are shared out."""
        config, world, student = module.config, module.launch.world, module.student
        timesteps, seed = covering(config.validation.timesteps, student), config.validation.seed
        own, rows = list(self._loss_clips.items()), {}
        for turn in range(max(world.share(len(own)))):
            module.launch.stop_if_asked()
            number, clip = own[turn] if turn < len(own) else (-1, self._clips[0])
            rows[number] = list(fixed_losses(student, config.task, clip, timesteps, seed, number))
        table = {n: row for share in world.share(rows) for n, row in share.items() if n >= 0}
        if not table:
            return {}
        means = {t: fmean(row[n] for row in table.values()) for n, t in enumerate(timesteps)}
        trained = [v for t, v in means.items() if student.expert_at(t / 1000) in student.trained]
        return {"val/loss": fmean(trained)} | {f"val/loss/{t}": mean for t, mean in means.items()}

    def _score(self, module: VideoModule, number: int, latents: Latents) -> _Result:
        if not all(x.isfinite().all() for x in latents.values()):
            raise RunError(f"the sample at step {module.step} is not finite: try a lower optim.lr")
        target = self._targets[number]
        pixels = self._decode(latents, target.encoded)
        score = None if target.pixels is None else ms_ssim(pixels, target.pixels)
        panels = [target.pixels, pixels]
        if target.source is not None:
            panels = [target.source.expand_as(pixels), pixels, target.pixels]
        shown = torch.cat([panel for panel in panels if panel is not None], dim=2)
        clip = target.encoded
        sound = self._data.encoder.encoders.heard(latents, clip.conditions)
        return _Result(
            target.label, clip.caption, shown, clip.shape.fps, sound, score, target.ceiling
        )

    def _decode(self, latents: Latents, encoded: EncodedClip) -> Tensor:
        video = self._data.config.task.video(latents, encoded.conditions)
        return to_pixels(self._data.encoder.encoders.codec.decode(video)).cpu()


def _is_missing(module: VideoModule) -> bool:
    """Whether the step that a launch starts from has yet to be validated."""
    scored = "val/ms_ssim" in module.launch.journal.numbers_at(module.step)
    return (
        not scored and not (module.launch.folder.store / "videos" / step_name(module.step)).names()
    )


def _log(module: VideoModule, results: list[_Result], losses: dict[str, float]) -> None:
    launch = module.launch
    for result in results:
        mp4 = launch.folder.videos(module.step) / f"{result.label}.mp4"
        write_mp4(mp4, result.pixels, result.fps, sound=result.sound)
        video = Video(f"val/video/{result.label}", result.caption, result.pixels, result.fps, mp4)
        launch.journal.log_video(module.step, video)
    if module.config.task.shows_source:
        with atomic(launch.folder.videos(module.step) / "grid.png") as scratch:
            scratch.write_bytes(encode_png(_grid([r.pixels[len(r.pixels) // 2] for r in results])))
    scores = {
        "val/ms_ssim": [result.score for result in results if result.score is not None],
        "val/ms_ssim_ceiling": [result.ceiling for result in results if result.ceiling is not None],
    }
    if row := {key: fmean(values) for key, values in scores.items() if values} | losses:
        launch.journal.log(module.step, row)


def _grid(rows: list[Tensor]) -> Tensor:
    width = max(row.shape[1] for row in rows)
    return torch.cat([F.pad(row, (0, 0, 0, width - row.shape[1])) for row in rows])
