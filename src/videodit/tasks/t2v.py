"""Text to video: the caption is the only condition."""

from typing import ClassVar

from videodit.core.batch import Clip, Conditions, Latents
from videodit.models.encoders import Encoders
from videodit.models.family import Inputs
from videodit.tasks.task import Task, encode_target


class TextToVideo(Task):
    label: ClassVar[str] = "t2v"

    @classmethod
    def suits(cls, inputs: Inputs) -> bool:
        return inputs.is_plain

    def condition(self, clip: Clip, encoders: Encoders) -> tuple[Latents, Conditions]:
        return {"video": encode_target(clip, encoders)}, {}
