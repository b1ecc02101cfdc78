"""The held-out error by which a run from a calibrated model keeps its best state, or its start."""

from collections.abc import Mapping
from dataclasses import replace
from statistics import fmean

import torch
from torch import Tensor

from videodit.config.validation import NO_DENSE_STEPS
from videodit.core.batch import Batch, Clip, EncodedClip, Latents
from videodit.core.errors import UserError
from videodit.core.seeding import Slot, derive_seed
from videodit.evaluation.scores import FixedLoss
from videodit.inference.validation_set import ValidationSet
from videodit.methods.method import STUDENT, TEACHER
from videodit.models.denoiser import Denoiser
from videodit.training.context import RunContext

_STEPS = 8
"""How many of the sampler's steps are scored on each clip."""


class HeldOutError:
    """Measures the student on clips or prompts that never train.

    If its target is a teacher alone, that is the relative squared error of its guided velocity, as
    it is served, against the teacher's. Otherwise it is the loss. Every rank runs every clip, since
    sharded ranks must run the same passes.
    """

    def __init__(
        self, denoisers: Mapping[str, Denoiser], context: RunContext, clips: ValidationSet
    ) -> None:
        config = context.config
        self._student, self._context, self._generator = denoisers[STUDENT], context, clips.generator
        self._clips: list[EncodedClip] = []
        self._steps: list[tuple[EncodedClip, Latents, int, list[Tensor]]] = []
        """For a teacher: a clip, its noisy latents, the sampler's step and the teacher's result."""
        for number, (clip, encoded) in clips.held_out(config.validation.loss_clips):
            is_prompt = isinstance(clip, Clip) and clip.pixels is None
            if config.method.takes_teacher_samples:
                self._add_steps(denoisers[TEACHER], encoded, number, is_prompt)
            elif not is_prompt:
                self._clips.append(encoded)
        if not (self._clips or self._steps):
            raise UserError("none of the held-out clips can be read: give others as data.val")

    @torch.no_grad()
    def measure(self) -> float:
        """Return the error of the student as it is now, which is the same on all ranks."""
        config, errors = self._context.config, []
        for clip, noisy, step, targets in self._steps:
            found = self._generator.guided_step(self._student, clip, noisy, step)
            error = sum(
                (y - target).square().sum() for y, target in zip(found, targets, strict=True)
            )
            errors.append(float(error / sum(target.square().sum() for target in targets)))
        loss = FixedLoss(self._student, config)
        for number, clip in enumerate(self._clips):
            errors.append(loss.means({0: loss.of(clip, config.validation.seed, number)})["loss"])
        return self._context.world.all_gather(fmean(errors))[0]

    @torch.no_grad()
    def _add_steps(
        self, teacher: Denoiser, clip: EncodedClip, number: int, is_prompt: bool
    ) -> None:
        """Noise a clip, or the teacher's sample of a prompt, to steps all along the schedule."""
        context, sampler = self._context, self._generator.sampler
        dense = replace(self._generator, sampler=sampler.model_copy(update=NO_DENSE_STEPS))
        seed = derive_seed(context.config.validation.seed, "held out", number)
        if is_prompt:
            clip = replace(
                clip, latents=dense.latents(teacher, clip, seed, 0, context.stop_if_asked)
            )
        sigmas = sampler.schedule(teacher.geometry.tokens(clip.shape))
        for step in sorted({round(n * (sampler.steps - 1) / (_STEPS - 1)) for n in range(_STEPS)}):
            context.stop_if_asked()
            batch = Batch.collate([Slot(seed, 0, step)], [clip])
            sigma = teacher.compute.tensor([sigmas[step]])
            problem = context.config.task.add_noise(batch, batch.noise(), sigma)
            noisy = {modality: x.cpu() for modality, x in problem.latents.items()}
            self._steps.append((clip, noisy, step, dense.guided_step(teacher, clip, noisy, step)))
