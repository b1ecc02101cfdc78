"""`prompt_match`: whether a video shows what its prompt asks, by a vision-language model."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor
from torch.nn import functional as F

from videodit.config.specs import Config
from videodit.core.console import warn, with_progress
from videodit.core.device import Compute
from videodit.core.errors import UserError, first_line
from videodit.models import vision_language
from videodit.models.vision_language import Fetched, VisionLanguageModel, frames_to_show

METRIC = "prompt_match"
_MOST_WAITING = 256
_Waiting = tuple[dict[str, float], Tensor, str]
_REGIONS, _ALIVE = 16, 8.0
"""A video is alive if one of 16 x 16 regions changes by 8 levels of 255."""


class Judge:
    """Scores videos in batches, so that its model is on the device only between other work."""

    def __init__(self, fetched: Fetched, compute: Compute, is_optional: bool = False) -> None:
        """With `is_optional`, a model that cannot load or does not fit gives only a warning."""
        self._fetched, self._compute, self._is_optional = fetched, compute, is_optional
        self._waiting: list[_Waiting] = []

    @classmethod
    def of(cls, config: Config, compute: Compute) -> "Judge | None":
        """Fetch `validation.judge`. If the default one cannot be had, warn and return None."""
        if (location := config.judge) is None:
            return None
        is_optional = config.validation.judge == "auto"
        with _or_warning(is_optional):
            return cls(vision_language.fetch("validation.judge", location), compute, is_optional)
        return None

    def add(self, scores: dict[str, float], pixels: Tensor, prompt: str) -> None:
        """Have `finish` put a video's score in `scores`. One with no prompt gets none."""
        if prompt.strip():
            self._waiting.append((scores, frames_to_show(pixels), prompt))
        if len(self._waiting) >= _MOST_WAITING:
            self.finish()

    def finish(self) -> None:
        """Load the model, score the videos that `add` has queued, and free the model again."""
        waiting, self._waiting = self._waiting, []
        if not waiting:
            return
        with _or_warning(self._is_optional):
            for (scores, _, _), score in zip(waiting, self._scores(waiting), strict=True):
                scores[METRIC] = score
        gc.collect()
        torch.cuda.empty_cache()

    def _scores(self, waiting: list[_Waiting]) -> list[float]:
        model, found = VisionLanguageModel(self._fetched, self._compute), []
        for _, frames, prompt in with_progress(waiting, len(waiting), "Judging"):
            what = "video" if len(frames) > 1 else "picture"
            question = f'Does this {what} show "{prompt}"? Answer yes or no.'
            found.append(model.chance_of_yes(frames, question) * liveliness(frames))
        return found


@contextmanager
def _or_warning(is_optional: bool) -> Iterator[None]:
    """Keep the default judge from ending a run, if it cannot be downloaded or does not fit."""
    try:
        yield
    except (UserError, torch.OutOfMemoryError) as error:
        if not is_optional:
            raise
        warn(f"there is no {METRIC} score: {first_line(error)}. validation.judge=null does without")


def liveliness(frames: Tensor) -> float:
    """Return 1 for a still or a video in which anything moves, down to 0 for a frozen one.

    A vision-language model would score a frozen clip like the video that it was taken from.
    """
    if len(frames) == 1:
        return 1.0
    regions = F.adaptive_avg_pool2d(frames.permute(0, 3, 1, 2).float(), _REGIONS)
    return min(1.0, float((regions.amax(dim=0) - regions.amin(dim=0)).max()) / _ALIVE)
