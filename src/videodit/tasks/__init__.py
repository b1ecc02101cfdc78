"""Tasks: what the model generates, and what it is given beside the caption."""

from videodit.models.family import Inputs
from videodit.tasks.i2v import FirstLastFrameToVideo, ImageToVideo
from videodit.tasks.pairs import Pairs
from videodit.tasks.t2v import TextToVideo
from videodit.tasks.task import Task
from videodit.tasks.vace import VACE

__all__ = [
    "VACE",
    "FirstLastFrameToVideo",
    "ImageToVideo",
    "Pairs",
    "Task",
    "TextToVideo",
    "tasks_for",
]


def tasks_for(inputs: Inputs) -> list[str]:
    """Return the names of the shipped tasks that a model can do, for an error to suggest."""
    kinds = (TextToVideo, ImageToVideo, FirstLastFrameToVideo, VACE, Pairs)
    return [kind.label for kind in kinds if kind.suits(inputs)]
