"""What the model is asked to generate, and from what."""

from videodit.tasks.t2v import TextToVideo
from videodit.tasks.task import Task

__all__ = ["Task", "TextToVideo"]
