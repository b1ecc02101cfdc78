"""What the decoders of videos and of images share: cropping, alpha and resampling in time."""

import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from videodit.core.errors import Unusable
from videodit.core.limits import MAX_PIXELS

BACKGROUND = 255
"""The grey level behind transparent pixels, which is white."""
_TIMESTAMP_ERROR = 2e-3  # seconds; Matroska rounds timestamps to a millisecond


@dataclass(frozen=True)
class MediaInfo:
    """A file's size and length, as `read.probe` finds them. Width and height are as displayed."""

    width: int
    height: int
    frames: int
    seconds: float | None
    """The duration. Frames without timestamps have None, and are taken one by one at any fps."""
    sound: bool = False
    """Whether anything is heard in it."""
    special: bool = False
    """Whether showing it takes more than decoding, as a mirror, a crop or interlacing does."""

    def cropped_share(self, height: int, width: int) -> float:
        """Return the share of the picture that is lost when it is cropped to cover this size."""
        ratio = self.height * width / (self.width * height)
        return 1 - min(ratio, 1 / ratio)

    def frames_at(self, fps: float) -> int:
        """Return how many frames the file gives when it is resampled to `fps`."""
        if self.frames == 1 or self.seconds is None:
            return self.frames
        return max(1, math.ceil((self.seconds - _TIMESTAMP_ERROR) * fps))


@dataclass(frozen=True)
class View:
    """The crop, time window and flip of one sample.

    They are fractions, so that its control video and mask are cut alike whatever their size.
    """

    across: float = 0.5
    down: float = 0.5
    start: float = 0.0
    """Where the time window starts, as a fraction of the frames to spare."""
    flip: bool = False


class Box(NamedTuple):
    """The size to scale a picture to so that it covers a frame, and where the frame lies in it."""

    height: int
    width: int
    rows: slice
    columns: slice


class Frame(NamedTuple):
    """A frame that is shown from `start` to `end` seconds, and not yet converted.

    `render` returns it as [H, W, 3] uint8 at the wanted size, so a dropped frame is never scaled.
    """

    start: float
    end: float
    render: Callable[[], np.ndarray]


def cover(source_height: float, source_width: float, height: int, width: int, view: View) -> Box:
    """Return how to scale and crop a picture to fill `height` x `width` without stretching it."""
    scale = max(height / source_height, width / source_width)
    tall, wide = max(height, round(source_height * scale)), max(width, round(source_width * scale))
    top, left = int((tall - height) * view.down + 0.5), int((wide - width) * view.across + 0.5)
    return Box(tall, wide, slice(top, top + height), slice(left, left + width))


def check_pixels(width: int, height: int) -> None:
    if width * height > MAX_PIXELS:
        raise Unusable(f"its {width}x{height} pixels are over the limit of {MAX_PIXELS:,}")


def flatten_alpha(rgba: np.ndarray) -> np.ndarray:
    """Composite an RGBA picture on the background, and return it as RGB."""
    alpha = rgba[..., 3:].astype(np.uint16)
    return ((rgba[..., :3] * alpha + BACKGROUND * (255 - alpha) + 127) // 255).astype(np.uint8)


def resample(frames: Iterable[Frame], first_tick: int, fps: float) -> Iterator[np.ndarray]:
    """Yield a picture for each tick of a clock at `fps`, so that one second stays one second."""
    tick, held, picture = first_tick, None, None
    for frame in frames:
        # A tick takes the nearer of two frames that are close together, but a picture that is held
        # for long stays until its successor is due.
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
