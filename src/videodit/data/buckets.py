"""Buckets: the size and length at which each sample is trained. A batch is of one bucket only."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache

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
def sizes_at(size: Size, grid: Grid) -> tuple[Size, ...]:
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
    def of(cls, shape: ClipShape) -> "Buckets":
        return cls(((shape.height, shape.width),), (shape.frames,), shape.fps)

    @classmethod
    def auto(cls, shape: ClipShape, grid: Grid) -> "Buckets":
        """Return every bucket of the area of `shape`, and of up to its length."""
        lengths = tuple(range(shape.frames, 0, -grid.frames))
        return cls(sizes_at((shape.height, shape.width), grid), lengths, shape.fps, True)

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
