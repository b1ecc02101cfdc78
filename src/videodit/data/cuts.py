"""Cutting a video into samples: by `data.window=all`, or as its musubi-tuner TOML says."""

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NamedTuple

from videodit.core.errors import Unusable
from videodit.core.shapes import ClipShape
from videodit.data.buckets import Buckets, Grid, Size, nearest_size, sizes_at
from videodit.media.frames import MediaInfo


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
    return nearest_size(sizes_at(size, grid), info.height, info.width)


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
