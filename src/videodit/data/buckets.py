"""Buckets and cuts: the size and length at which each sample trains, and where a video is cut."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache
from typing import Any, NamedTuple

from videodit.core.errors import Unusable
from videodit.core.shapes import ClipShape, Geometry
from videodit.media.frames import MediaInfo

Size = tuple[int, int]
"""A height and a width."""
_LONGEST_SIDE = 2
"""An automatic bucket is at most this many times as long as a square, which is 4 to 1."""


@dataclass(frozen=True)
class Grid:
    """The steps in which a model's sizes and lengths go."""

    frames: int = 1
    pixels: int = 1
    smallest: int = 1
    """The shortest side, in pixels."""

    @classmethod
    def of(cls, geometry: Geometry) -> "Grid":
        side = geometry.pixels_per_token
        return cls(geometry.frames_per_token, side, side * geometry.min_tokens_per_side)

    def length(self, frames: int) -> int:
        """Return the longest length of no more than these frames."""
        return frames - (frames - 1) % self.frames

    def size(self, height: int, width: int) -> Size:
        """Return the largest size within this one, or else the smallest that there is."""
        height, width = (max(self.smallest, n - n % self.pixels) for n in (height, width))
        return height, width


@cache
def _sizes_at(size: Size, grid: Grid) -> tuple[Size, ...]:
    """Return sizes of every shape, each as near to the area of `size` as it can be from below."""
    area, found = size[0] * size[1], {size}
    side = math.isqrt(area)
    shortest, _ = grid.size(side // _LONGEST_SIDE, side)
    for short in range(shortest, side + 1, grid.pixels):
        found.add(grid.size(short, area // short))
    return (size, *sorted((found | {each[::-1] for each in found}) - {size}))


def nearest_size(sizes: Sequence[Size], height: int, width: int) -> Size:
    """Return the size with the nearest aspect ratio to a picture's, and then the nearest area."""

    def distance(size: Size) -> tuple[float, float]:
        rows, columns = math.log(size[0] / height), math.log(size[1] / width)
        return round(abs(rows - columns), 6), abs(rows + columns)

    return min(sizes, key=distance)


@dataclass(frozen=True)
class Buckets:
    """The sizes and lengths of a run. Each combination of the two is a bucket."""

    sizes: tuple[Size, ...]
    """Heights and widths, the main one first."""
    lengths: tuple[int, ...]
    """Numbers of frames, the main one first. A still always has a length of 1."""
    fps: float
    is_auto: bool = False

    @classmethod
    def auto(cls, shape: ClipShape, grid: Grid) -> "Buckets":
        """Return every bucket of the area of `shape`, and of up to its length."""
        lengths = tuple(range(shape.frames, 0, -grid.frames))
        return cls(_sizes_at((shape.height, shape.width), grid), lengths, shape.fps, True)

    @property
    def main(self) -> ClipShape:
        return ClipShape(self.lengths[0], *self.sizes[0], self.fps)

    def assign(self, info: MediaInfo) -> ClipShape:
        """Return a file's bucket, or raise `Unusable` if it is too short for any.

        It has the nearest size, and the longest length that fits.
        """
        available = info.frames_at(self.fps)
        if not (length := 1 if info.frames == 1 else self.longest(available)):
            raise Unusable(
                f"its {info.frames} frames give {available} at data.fps={self.fps:g}, and the "
                f"shortest bucket needs {min(self.lengths)} (data.buckets.auto=true takes any "
                "length; or see data.frames, data.buckets.frames)"
            )
        return ClipShape(length, *nearest_size(self.sizes, info.height, info.width), self.fps)

    def longest(self, frames: int) -> int:
        """Return the longest length that fits in so many frames, or 0."""
        return max((length for length in self.lengths if length <= frames), default=0)

    def __str__(self) -> str:
        if self.is_auto:
            (height, width), frames = self.sizes[0], self.lengths[0]
            return f"up to {frames} frames of the area of {height}x{width} at {self.fps:g} fps"
        sizes = " or ".join(f"{height}x{width}" for height, width in sorted(self.sizes))
        return (
            f"{' or '.join(map(str, sorted(self.lengths)))} frames of {sizes} at {self.fps:g} fps"
        )


class Cut(NamedTuple):
    """One sample of a file."""

    shape: ClipShape
    first: int | None = None
    """The frame at which the sample starts, at the clip's fps. With None, `data.window` chooses."""
    step: float | None = None
    """The sample's stride through the file's frames. With None, frames are picked by time."""

    def numbers(self) -> list[int] | None:
        """Return the numbers of the sample's frames in the file, or None if they go by time."""
        if self.step is None:
            return None
        ticks = range(first := self.first or 0, first + self.shape.frames)
        return [math.ceil(tick * self.step - 1e-9) for tick in ticks]


def windows(
    buckets: Buckets, shape: ClipShape, info: MediaInfo, overlap_from: int | None
) -> list[Cut]:
    """Return a video's consecutive windows. What is left is one more if it is half as long.

    A shorter rest of at least `overlap_from` frames gets a window that ends with the video.
    """
    whole, left = divmod(info.frames_at(shape.fps), shape.frames)
    cuts = [Cut(shape, number * shape.frames) for number in range(whole)]
    if (length := buckets.longest(left)) > 1 and 2 * length >= shape.frames:
        cuts.append(Cut(replace(shape, frames=length), whole * shape.frames))
    elif overlap_from and left >= overlap_from:
        cuts.append(Cut(shape, (whole - 1) * shape.frames + left))
    return cuts


def musubi_size(own: Mapping[str, Any], info: MediaInfo, grid: Grid) -> Size:
    """Return the size that a section's `resolution`, which is a width and a height, gives."""
    size = grid.size(*own["resolution"][::-1])
    if not own.get("enable_bucket"):
        return size
    if own.get("bucket_no_upscale") and info.height * info.width <= size[0] * size[1]:
        return grid.size(info.height, info.width)
    return nearest_size(_sizes_at(size, grid), info.height, info.width)


def musubi_cuts(
    own: Mapping[str, Any], main: ClipShape, info: MediaInfo, grid: Grid, by_time: bool
) -> list[Cut]:
    """Return the samples of a section's `target_frames` and `frame_extraction`.

    They take every frame, or those that `source_fps` leaves. `by_time` is for a model with sound,
    whose picture must keep its speed.
    """
    step = None if by_time else max(1.0, own.get("source_fps", 0) / main.fps)
    frames = math.floor((info.frames - 1) / step + 1e-9) + 1 if step else info.frames_at(main.fps)
    how, cuts = own.get("frame_extraction", "head"), list[Cut]()
    lengths = sorted({grid.length(n) for n in own.get("target_frames", [main.frames])})
    if how == "full":
        lengths = [grid.length(min(frames, own.get("max_frames", 129)))]
    for length in (n for n in lengths if n <= frames):
        spare, count = frames - length, own.get("frame_sample", 1)
        starts = {
            "chunk": range(0, spare + 1, length),
            "slide": range(0, spare + 1, own.get("frame_stride", 1)),
            "uniform": [number * spare // max(1, count - 1) for number in range(count)],
        }
        cuts += [Cut(replace(main, frames=length), first, step) for first in starts.get(how, [0])]
    if not cuts:
        raise Unusable(f"it has {frames} frames, and its target_frames need {lengths[0]}")
    return cuts
