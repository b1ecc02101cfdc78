"""Sampling from fixed noise, scoring against the clips, and the loss at fixed timesteps."""

from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from videodit.core.batch import Batch, EncodedClip, Latents
from videodit.core.storage import atomic
from videodit.evaluation.generation import Target, Video
from videodit.evaluation.loss import covering, fixed_losses, mean_losses
from videodit.evaluation.scores import Scored, summarise
from videodit.media.write import encode_png
from videodit.methods.method import STUDENT
from videodit.runs.checkpoints import step_name
from videodit.tracking import logger
from videodit.training.callbacks.base import RunCallback
from videodit.training.datamodule import VideoData
from videodit.training.module import VideoModule


@dataclass(frozen=True)
class _Result:
    label: str
    caption: str
    scored: Scored
    shown: Video | None
    """The sample beside its target, if it is one of those that are written."""


class Validation(RunCallback):
    """Always samples with the quantized forward, since that is what would be served."""

    def __init__(self, data: VideoData) -> None:
        self._held_out, self._frechet = data.held_out, data.frechet
        self._clips: list[EncodedClip] = []
        self._targets: dict[int, Target] = {}
        """Of the clips that this rank scores, by their number."""
        self._loss_clips: dict[int, EncodedClip] = {}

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
        settings, mesh, held_out = module.config.validation, module.launch.mesh, self._held_out
        generator = held_out.generator
        for number, (clip, encoded) in enumerate(held_out.clips(settings.clips)):
            self._clips.append(encoded)
            if number % mesh.shape.data == mesh.data_rank and mesh.sample.rank == 0:
                self._targets[number] = generator.target(number, clip, encoded)
        self._loss_clips = held_out.with_videos(
            settings.loss_clips, mesh.data_rank, mesh.shape.data
        )

    def _validate(self, module: VideoModule) -> None:
        launch, count, seed = module.launch, len(self._clips), module.config.validation.seed
        samples = {}
        with module.trainees[STUDENT].served_weights(), module.student.quantizing(True):
            # Sharded ranks must all run every forward pass, so a spare one repeats a clip.
            for first in range(0, count, launch.mesh.shape.data):
                number = min(first + launch.mesh.data_rank, count - 1)
                # It may take longer than a signalled job has left. Its next launch makes up for it.
                samples[number] = self._held_out.generator.latents(
                    module.student, self._clips[number], seed, number, launch.stop_if_asked
                )
            losses = self._losses(module)
        own: list[_Result] = []
        launch.world.on_all(
            lambda: own.extend(self._score(module, n, samples[n]) for n in self._targets)
        )
        results = [result for share in launch.world.collect(own) for result in share]
        results.sort(key=lambda result: result.scored.number)
        launch.world.on_first(lambda: self._log(module, results, losses))

    def _losses(self, module: VideoModule) -> dict[str, float]:
        """Means over all ranks' clips, however unevenly those are shared out."""
        config, world, student = module.config, module.launch.world, module.student
        timesteps, seed = (
            covering(config.validation.timesteps, student, student.trained),
            config.validation.seed,
        )
        own, rows = list(self._loss_clips.items()), {}
        for turn in range(max(world.share(len(own)))):
            module.launch.stop_if_asked()
            number, clip = own[turn] if turn < len(own) else (-1, self._clips[0])
            rows[number] = list(fixed_losses(student, config.task, clip, timesteps, seed, number))
        table = {n: row for share in world.share(rows) for n, row in share.items() if n >= 0}
        return mean_losses(student, timesteps, list(table.values()), student.trained)

    def _score(self, module: VideoModule, number: int, latents: Latents) -> _Result:
        target, shown = self._targets[number], None
        video = self._held_out.generator.decode(latents, target.encoded)
        if number < module.config.validation.videos:
            wanted = [target.video.pixels] if target.video else []
            panels = [*wanted, video.pixels]
            if target.source is not None:
                panels = [target.source.expand_as(video.pixels), video.pixels, *wanted]
            shown = replace(video, pixels=torch.cat(panels, dim=2))
        scored = Scored.of(number, video, target, self._frechet)
        return _Result(target.label, target.encoded.caption, scored, shown)

    def _log(self, module: VideoModule, results: list[_Result], losses: dict[str, float]) -> None:
        journal, folder, stills = module.launch.journal, module.launch.folder, []
        for result in results:
            if video := result.shown:
                video.save(mp4 := folder.videos(module.step) / f"{result.label}.mp4")
                key, caption = f"val/video/{result.label}", result.caption
                journal.log_video(
                    module.step, logger.Video(key, caption, video.pixels, video.fps, mp4)
                )
                stills.append(video.pixels[len(video.pixels) // 2])
        if module.config.task.shows_source:
            with atomic(folder.videos(module.step) / "grid.png") as scratch:
                scratch.write_bytes(encode_png(_grid(stills)))
        if scores := summarise((result.scored for result in results), self._frechet) | losses:
            journal.log(module.step, {f"val/{key}": value for key, value in scores.items()})


def _is_missing(module: VideoModule) -> bool:
    """Whether the step that a launch starts from has yet to be validated."""
    scored = "val/ms_ssim" in module.launch.journal.numbers_at(module.step)
    return (
        not scored and not (module.launch.folder.store / "videos" / step_name(module.step)).names()
    )


def _grid(rows: list[Tensor]) -> Tensor:
    width = max(row.shape[1] for row in rows)
    return torch.cat([F.pad(row, (0, 0, 0, width - row.shape[1])) for row in rows])
