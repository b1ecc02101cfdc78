"""Buckets: the size and length at which each sample is trained. A batch is of one bucket only."""

import math
from dataclasses import dataclass

from videodit.core.errors import Unusable
from videodit.core.shapes import ClipShape
from videodit.media.frames import MediaInfo


@dataclass(frozen=True)
class Buckets:
    """The sizes and lengths of a run. Each combination of the two is a bucket."""

    sizes: tuple[tuple[int, int], ...]
    """Heights and widths, the main one first."""
    lengths: tuple[int, ...]
    """Numbers of frames, the main one first. A still always has a length of 1."""
    fps: float

    @classmethod
    def of(cls, shape: ClipShape) -> "Buckets":
        return cls(((shape.height, shape.width),), (shape.frames,), shape.fps)

    @property
    def main(self) -> ClipShape:
        return ClipShape(self.lengths[0], *self.sizes[0], self.fps)

    def assign(self, info: MediaInfo) -> ClipShape:
        """Return a file's bucket, or raise `Unusable` if it is too short for any.

        It has the nearest aspect ratio, then the nearest area, and the longest length that fits.
        """

        def distance(size: tuple[int, int]) -> tuple[float, float]:
            rows, columns = math.log(size[0] / info.height), math.log(size[1] / info.width)
            return round(abs(rows - columns), 6), abs(rows + columns)

        available = info.frames_at(self.fps)
        fitting = [1] if info.frames == 1 else [n for n in self.lengths if n <= available]
        if not fitting:
            raise Unusable(
                f"its {info.frames} frames give {available} at data.fps={self.fps:g}, and the "
                f"shortest bucket needs {min(self.lengths)} (see data.frames, data.buckets.frames)"
            )
        return ClipShape(max(fitting), *min(self.sizes, key=distance), self.fps)

    def __str__(self) -> str:
        sizes = " or ".join(f"{height}x{width}" for height, width in sorted(self.sizes))
        return (
            f"{' or '.join(map(str, sorted(self.lengths)))} frames of {sizes} at {self.fps:g} fps"
        )
