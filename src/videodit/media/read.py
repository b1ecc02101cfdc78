"""Decoding any video, animation or still into a clip of a chosen size and frame rate.

The bytes come from `data/reader.py`, as a window on a tar member. By their content they go
to `video.py` (FFmpeg) or `images.py` (Pillow), and `frames.resample` picks the frames. The pixels
go back to the reader, which returns them in a `Clip`.
"""

from bisect import bisect_right
from collections.abc import Generator, Iterable, Iterator, Sequence
from contextlib import closing, contextmanager
from functools import partial
from itertools import dropwhile, islice
from typing import BinaryIO, cast

import numpy as np
import torch
from torch import Tensor

from videodit.core.batch import Sound
from videodit.core.errors import RunError, Unusable, UserError, first_line, is_out_of_memory
from videodit.core.shapes import ClipShape
from videodit.media import images
from videodit.media.frames import Frame, MediaInfo, View, resample
from videodit.media.video import frame_times, probe_video, read_sound, video_frames

VIDEO_EXTENSIONS = (
    *("mp4", "m4v", "mov", "3gp", "mkv", "webm", "avi", "flv", "wmv", "ogv"),
    *("mpg", "mpeg", "ts", "mts", "m2ts"),
)
IMAGE_EXTENSIONS = (
    *("png", "jpg", "jpeg", "webp", "gif", "bmp", "tif", "tiff", "avif"),
    *("heic", "heif", "hif"),
)
MEDIA_EXTENSIONS = VIDEO_EXTENSIONS + IMAGE_EXTENSIONS
FRAME_FOLDER_EXTENSION = "zip"
_MARK_STRIDE = 8
_SAME_MOMENT = 1e-4  # seconds


@contextmanager
def _failures_as_unusable() -> Iterator[None]:
    """Turn whatever a decoder makes of an odd file into a skip. The machine's own faults pass."""
    try:
        yield
    except Exception as error:
        is_storage = isinstance(error, OSError) and error.errno
        if (
            isinstance(error, Unusable | UserError | RunError)
            or is_storage
            or is_out_of_memory(error)
        ):
            raise
        raise Unusable(f"it cannot be decoded ({first_line(error)})") from None


@_failures_as_unusable()
def probe(file: BinaryIO) -> MediaInfo:
    """Return a file's size and length, and whether it has sound, or raise `Unusable`."""
    head = _head(file)
    if images.is_frame_folder(head):
        return images.probe_frame_folder(file)
    if images.is_image(head):
        return images.probe_image(file)
    return probe_video(file)


def first_frame(info: MediaInfo, shape: ClipShape, view: View) -> int:
    """Return the frame at which the view's time window starts, counted at the clip's fps."""
    spare = max(0, info.frames_at(shape.fps) - shape.frames)
    return min(spare, int(view.start * (spare + 1)))


@_failures_as_unusable()
def read_clip(file: BinaryIO, shape: ClipShape, view: View = View(), first: int = 0) -> Tensor:  # noqa: B008
    """Decode [T, H, W, 3] uint8 RGB, from frame `first` on. Only that window is decoded."""
    with _frames(file, shape, view, first / shape.fps) as frames:
        return stack(resample(frames, first, shape.fps), shape, view)


@_failures_as_unusable()
def frame_marks(file: BinaryIO) -> list[float]:
    """Return when every `_MARK_STRIDE`th frame of a video appears, for seeking by frame number."""
    return frame_times(file)[::_MARK_STRIDE] if _is_video(file) else []


@_failures_as_unusable()
def read_frames(
    file: BinaryIO,
    shape: ClipShape,
    view: View,
    numbers: Sequence[int],
    marks: Sequence[float] = (),
) -> Tensor:
    """Decode the file's frames of these numbers, which never fall, whatever their times.

    Without the file's `frame_marks`, all the frames before them are decoded too.
    """

    def pictures(frames: Iterable[tuple[int, Frame]]) -> Iterator[np.ndarray]:
        for number, frame in frames:
            if times := numbers.count(number):
                yield from [frame.render()] * times

    mark = min(numbers[0] // _MARK_STRIDE, len(marks) - 1)
    with closing(_numbered(file, shape, view, marks, mark)) as frames:
        return stack(pictures(frames), shape, view)


@_failures_as_unusable()
def frame_numbers(
    file: BinaryIO, shape: ClipShape, first: int, marks: Sequence[float] = ()
) -> list[int]:
    """Return the numbers of the file's frames that `read_clip` takes."""
    mark = bisect_right(marks, first / shape.fps) - 1
    with closing(_numbered(file, shape, View(), marks, mark)) as frames:
        numbered = (frame._replace(render=partial(np.array, n)) for n, frame in frames)
        numbers = list(map(int, islice(resample(numbered, first, shape.fps), shape.frames)))
    if len(numbers) < shape.frames:
        raise Unusable(f"only {len(numbers)} of {shape.frames} frames could be decoded")
    return numbers


def _numbered(
    file: BinaryIO, shape: ClipShape, view: View, marks: Sequence[float], mark: int
) -> Generator[tuple[int, Frame]]:
    """Yield the frames with their numbers, from the one of `marks[mark]` on, or else the first."""
    second = marks[mark] if mark > 0 else 0.0
    with _frames(file, shape, view, second) as frames:
        later = dropwhile(lambda frame: frame.start < second - _SAME_MOMENT, frames)
        yield from enumerate(later, max(0, mark) * _MARK_STRIDE)


def _frames(
    file: BinaryIO, shape: ClipShape, view: View, from_second: float
) -> "closing[Generator[Frame]]":
    head, size = _head(file), (shape.height, shape.width)
    if images.is_frame_folder(head):
        frames = images.folder_frames(file, *size, view, shape.fps)
    elif images.is_image(head):
        frames = images.image_frames(file, *size, view)
    else:
        frames = video_frames(file, *size, view, from_second)
    return closing(cast("Generator[Frame]", frames))


def read_clip_sound(
    file: BinaryIO, shape: ClipShape, view: View, first: int, rate: int, apart: bool = False
) -> Sound | None:
    """Return the sound during the frames that `read_clip` gives, or None for silence.

    `apart` says that the file is the sample's audio file, and not its video.
    """
    if not (apart or _is_video(file)):
        return None
    samples = read_sound(file, first / shape.fps, shape.seconds, rate, apart)
    return Sound(samples.flip(0) if view.flip else samples, rate) if samples.any() else None


def stack(pictures: Iterator[np.ndarray], shape: ClipShape, view: View) -> Tensor:
    """Stack pictures into a clip, flipped if the view says so. Raise `Unusable` for too few."""
    clip, count = np.empty((shape.frames, shape.height, shape.width, 3), np.uint8), 0
    for count, picture in enumerate(islice(pictures, shape.frames), start=1):
        clip[count - 1] = picture[:, ::-1] if view.flip else picture
    if count < shape.frames:
        raise Unusable(f"only {count} of {shape.frames} frames could be decoded")
    return torch.from_numpy(clip)


def _is_video(file: BinaryIO) -> bool:
    head = _head(file)
    return not (images.is_frame_folder(head) or images.is_image(head))


def _head(file: BinaryIO) -> bytes:
    file.seek(0)
    head = file.read(32)
    file.seek(0)
    if not head:
        raise Unusable("it is empty")
    if head.startswith(b"version https://git-lfs"):
        raise Unusable("it is a Git LFS pointer: run `git lfs pull`")
    return head
