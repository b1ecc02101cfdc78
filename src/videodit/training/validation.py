"""Validation: sampling from fixed noise, scoring the samples, and the loss at fixed sigmas."""

from dataclasses import dataclass, replace

import torch
from torch.nn import functional as F

from videodit.config.specs import Config
from videodit.config.validation import ValidationSpec
from videodit.core.batch import Clip, EncodedClip, Latents
from videodit.evaluation.frechet import Frechet
from videodit.evaluation.judge import Judge
from videodit.evaluation.scores import FixedLoss, Scored, summarise
from videodit.files.atomic import write_bytes
from videodit.files.inventory import SAMPLE_MARK
from videodit.inference.generation import Generator, Target, Video, label_for
from videodit.inference.validation_set import ValidationSet
from videodit.lora.layer import at_strength
from videodit.media.write import encode_png
from videodit.models.denoiser import Denoiser
from videodit.parallel.mesh import Mesh
from videodit.runs.checkpoints import step_name
from videodit.runs.page import preview_labels
from videodit.training.context import RunContext
from videodit.training.loggers import LoggedVideo

_NO_PICTURES = {"fps", "sounding", "loss_mask"}
"""The conditions, besides text, that put none of a clip's pixels into its sample."""


class ValidationBatch:
    """All the clips of a validation. They are one batch, since the ranks share them out."""

    def __init__(
        self,
        clips: ValidationSet,
        settings: ValidationSpec,
        frechet: Frechet | None,
        judge: Judge | None,
        mesh: Mesh,
    ) -> None:
        self.generator: Generator = clips.generator
        self.frechet, self.judge = frechet, judge
        self.clips: list[EncodedClip] = []
        by_stem: dict[str, EncodedClip] = {}
        self.targets: dict[int, Target] = {}
        """The targets of the clips that this rank scores, by their number."""
        self.public: dict[int, str | None] = {}
        """The samples that show none of the user's pictures, with any prompt that came alone."""
        text = {tensor.name for tensor in self.generator.encoders.format.text_tensors}
        for number, (clip, encoded) in enumerate(clips.previews()):
            is_prompt = isinstance(clip, Clip) and clip.pixels is None and not clip.extras
            if is_prompt or encoded.conditions.keys() <= text | _NO_PICTURES:
                self.public[number] = clip.caption if is_prompt else None
            self.clips.append(encoded)
            by_stem[label_for(number, clip)] = encoded
            if number % mesh.shape.data == mesh.data_rank and mesh.sample.rank == 0:
                self.targets[number] = self.generator.target(number, clip, encoded)
        self.captions = preview_labels(by_stem)
        """The label of each preview on the run's page, by the stem of its video."""
        self.loss_clips = clips.with_videos(settings.loss_clips, mesh.data_rank, mesh.shape.data)
        self.loss_sources = clips.sources_of_loss(settings.loss_clips)


@dataclass(frozen=True)
class _Result:
    label: str
    scored: Scored
    shown: Video | None
    """The sample beside its target, if it is one of those that are written."""
    logged: LoggedVideo | None
    """What the loggers get of it."""


def validate(
    student: Denoiser, batch: ValidationBatch, context: RunContext, step: int, previews: bool
) -> dict[str, float]:
    """Return the step's `val/` scores on every rank. With `previews`, sample its videos too."""
    if not previews:
        return {f"val/{key}": value for key, value in _losses(student, batch, context).items()}
    settings, mesh, world = context.config.validation, context.mesh, context.world
    samples, count = {}, len(batch.clips)
    # Sharded ranks must all run every forward pass, so a spare one repeats a clip.
    for first in range(0, count, mesh.shape.data):
        number = min(first + mesh.data_rank, count - 1)
        # It may take longer than a signalled job has left. Its next launch makes up for it.
        strength = (clip := batch.clips[number]).preview.strength
        with at_strength(student, 1.0 if strength is None else strength):
            samples[number] = batch.generator.latents(
                student, clip, settings.seed, number, context.stop_if_asked
            )
    losses = _losses(student, batch, context)

    own: list[_Result] = []

    def score() -> None:
        own.extend(_score(batch, n, samples[n], context.config) for n in batch.targets)
        if batch.judge:
            batch.judge.finish()

    world.on_all(score)
    results = [result for share in world.gather(own) for result in share]
    results.sort(key=lambda result: result.scored.number)
    world.on_rank_zero(lambda: _write_videos(results, context, step))
    scores = world.on_rank_zero(lambda: summarise((r.scored for r in results), batch.frechet))
    return {f"val/{key}": value for key, value in (scores | losses).items()}


def was_validated(context: RunContext, step: int) -> bool:
    """Return whether an earlier launch has validated the step that this one starts from."""
    if context.logger.numbers_at(step).keys() & {"val/ms_ssim", "val/loss"}:
        return True
    return bool((context.folder.store / "videos" / step_name(step)).names())


def _losses(student: Denoiser, batch: ValidationBatch, context: RunContext) -> dict[str, float]:
    """Return the mean losses over all ranks' clips, however unevenly those are shared out."""
    loss, seed, world = (
        FixedLoss(student, context.config),
        context.config.validation.seed,
        context.world,
    )
    own, rows = list(batch.loss_clips.items()), {}
    for turn in range(max(world.all_gather(len(own)))):
        context.stop_if_asked()
        number, clip = own[turn] if turn < len(own) else (-1, batch.clips[0])
        rows[number] = loss.of(clip, seed, number)
    table = {n: row for share in world.all_gather(rows) for n, row in share.items() if n >= 0}
    return loss.means(table, batch.loss_sources)


def _score(batch: ValidationBatch, number: int, latents: Latents, config: Config) -> _Result:
    target, settings, shown, logged = batch.targets[number], config.validation, None, None
    video = batch.generator.decode(latents, target.encoded)
    if number < settings.videos or (settings.every_prompt and target.video is None):
        wanted = [target.video.pixels] if target.video else []
        panels = [*wanted, video.pixels]
        if target.source is not None:
            panels = [target.source.expand_as(video.pixels), video.pixels, *wanted]
        shown = replace(video, pixels=torch.cat(panels, dim=2))
        if config.log.footage:
            name, caption = f"val/video/{target.label}", target.encoded.caption
            logged = LoggedVideo(name, caption, shown.pixels, video.fps, video.sound)
        elif number in batch.public:
            # The prompts of data.train are training captions, and those of data.val are previews.
            prompt = batch.public[number] if config.data.val else None
            name = f"val/video/{number:02d}"
            logged = LoggedVideo(name, prompt, video.pixels, video.fps, video.sound)
    scored = Scored.of(number, video, target, batch.frechet, batch.judge)
    return _Result(target.label, scored, shown, logged)


def _write_videos(results: list[_Result], context: RunContext, step: int) -> None:
    folder, stills = context.folder.videos(step), []
    for result in results:
        if video := result.shown:
            video.save(folder / f"{result.label}.mp4")
            stills.append(video.pixels[len(video.pixels) // 2])
        if result.logged:
            context.logger.log_video(step, result.logged)
    if context.config.task.shows_source:
        width = max(still.shape[1] for still in stills)
        grid = torch.cat([F.pad(still, (0, 0, 0, width - still.shape[1])) for still in stills])
        write_bytes(folder / "grid.png", encode_png(grid, SAMPLE_MARK))
