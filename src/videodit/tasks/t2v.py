"""Text to video: the caption is the only condition."""

from dataclasses import replace
from typing import ClassVar

import torch
from pydantic import Field

from videodit.core.batch import Batch, Clip, Conditions, Latents
from videodit.core.device import to_device
from videodit.models.encoders import Encoders
from videodit.models.family import Inputs
from videodit.tasks.task import Problem, Task, encode_target


class TextToVideo(Task):
    """`task=t2v`: generate a video from its caption alone."""

    label: ClassVar[str] = "t2v"

    first_frame: float = Field(ge=0, lt=1)

    @classmethod
    def suits(cls, inputs: Inputs) -> bool:
        return inputs.is_plain

    @property
    def shows_the_target(self) -> str | None:
        return "first_frame" if self.first_frame else super().shows_the_target

    def check(self, inputs: Inputs) -> None:
        if self.first_frame and inputs.frames != "prefix":
            raise ValueError("task.first_frame is for a model that takes a clean frame: remove it")

    def condition(self, clip: Clip, encoders: Encoders) -> tuple[Latents, Conditions]:
        return {"video": encode_target(clip, encoders)}, {}

    def varied(self, problem: Problem, batch: Batch) -> Problem:
        """Leave some samples' first frame clean, so that the model does not forget `i2v`."""
        clean = batch.latents["video"]
        drawn = [slot.uniform("first frame") < self.first_frame for slot in batch.slots]
        if not any(drawn) or clean.shape[2] == 1:
            return problem
        given = torch.zeros(len(clean), clean.shape[2], dtype=torch.bool, device=clean.device)
        given[:, 0] = to_device(torch.tensor(drawn), clean.device)
        where = given[:, None, :, None, None]
        return replace(
            problem,
            latents=problem.latents | {"video": clean.where(where, problem.latents["video"])},
            conditions=problem.conditions | {"given": given},
            loss_masks=problem.loss_masks | {"video": ~where * problem.loss_masks.get("video", 1)},
        )
