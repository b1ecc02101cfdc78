"""What videos, animations and stills have in common once they are open."""

import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from videodit.core.errors import Unusable
from videodit.core.limits import MAX_PIXELS

BACKGROUND = 255
"""Transparent pixels are shown on white."""
_TIMESTAMP_ERROR = 2e-3  # seconds; Matroska rounds timestamps to a millisecond


@dataclass(frozen=True)
class MediaInfo:
    """Width and height are as displayed."""

    width: int
    height: int
    frames: int
    seconds: float | None
    """None for frames without a clock, which are taken one by one at any frame rate."""
    sound: bool | None = None
    """Whether anything is heard in it. An older index does not say."""

    @property
    def may_sound(self) -> bool:
        unknown = self.sound is None and self.frames > 1 and self.seconds is not None
        return bool(self.sound) or unknown

    def frames_at(self, fps: float) -> int:
        if self.frames == 1 or self.seconds is None:
            return self.frames
        return max(1, math.ceil((self.seconds - _TIMESTAMP_ERROR) * fps))


@dataclass(frozen=True)
class View:
    """Which part of a sample is shown. Fractions, so that its other videos are cut alike."""

    across: float = 0.5
    down: float = 0.5
    start: float = 0.0
    """Of the frames to spare."""
    flip: bool = False


class Box(NamedTuple):
    """The size to scale a picture to so that it covers a frame, and where the frame lies in it."""

    height: int
    width: int
    rows: slice
    columns: slice


class Frame(NamedTuple):
    """Shown from `start` to `end` seconds. `render` gives [H, W, 3] uint8 at the wanted size."""

    start: float
    end: float
    render: Callable[[], np.ndarray]


def cover(source_height: float, source_width: float, height: int, width: int, view: View) -> Box:
    scale = max(height / source_height, width / source_width)
    tall, wide = max(height, round(source_height * scale)), max(width, round(source_width * scale))
    check_pixels(wide, tall)
    top, left = int((tall - height) * view.down + 0.5), int((wide - width) * view.across + 0.5)
    return Box(tall, wide, slice(top, top + height), slice(left, left + width))


def check_pixels(width: int, height: int) -> None:
    if width * height > MAX_PIXELS:
        raise Unusable(f"its {width}x{height} pixels are over the limit of {MAX_PIXELS:,}")


def flatten_alpha(rgba: np.ndarray) -> np.ndarray:
    alpha = rgba[..., 3:].astype(np.uint16)
    return ((rgba[..., :3] * alpha + BACKGROUND * (255 - alpha) + 127) // 255).astype(np.uint8)


def resample(frames: Iterable[Frame], first_tick: int, fps: float) -> Iterator[np.ndarray]:
    """A picture for each tick of a clock at `fps`, so that one second stays one second."""
    tick, held, picture = first_tick, None, None
    for frame in frames:
        # The nearer of two frames that are close together, but a picture that is held for long
        # stays until its successor is due.
        if held is not None:
            until = frame.start - min(frame.start - held.start, 1 / fps) / 2
            while tick / fps < until:
                picture = held.render() if picture is None else picture
                yield picture
                tick += 1
        held, picture = frame, None
    while held is not None and tick / fps < max(held.end - _TIMESTAMP_ERROR, 1e-9):
        picture = held.render() if picture is None else picture
        yield picture
        tick += 1
