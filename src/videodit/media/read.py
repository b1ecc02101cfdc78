"""Decoding any video, animation or still into a clip of a chosen size and frame rate.

The bytes come from `data/shards/reader.py`, as a window on a tar member. By their content they go
to `video.py` (FFmpeg) or `images.py` (Pillow), and `frames.resample` picks the frames. The pixels
go back to the reader, which returns them in a `Clip`.
"""

from collections.abc import Iterator
from contextlib import closing
from dataclasses import replace
from itertools import islice
from typing import Any, BinaryIO, cast

import numpy as np
import torch
from torch import Tensor

from videodit.core.batch import Sound
from videodit.core.errors import Unusable
from videodit.core.shapes import ClipShape
from videodit.media import images
from videodit.media.frames import MediaInfo, View, resample
from videodit.media.sound import has_sound, read_sound
from videodit.media.video import probe_video, video_frames

VIDEO_EXTENSIONS = (
    *("mp4", "m4v", "mov", "3gp", "mkv", "webm", "avi", "flv", "wmv", "ogv"),
    *("mpg", "mpeg", "ts", "mts", "m2ts"),
)
IMAGE_EXTENSIONS = ("png", "jpg", "jpeg", "webp", "gif", "bmp", "tif", "tiff", "avif")
MEDIA_EXTENSIONS = VIDEO_EXTENSIONS + IMAGE_EXTENSIONS
FRAME_FOLDER_EXTENSION = "zip"


def probe(file: BinaryIO) -> MediaInfo:
    """Return a file's size and length, and whether it has sound, or raise `Unusable`."""
    head = _head(file)
    if images.is_frame_folder(head):
        return images.probe_frame_folder(file)
    if images.is_image(head):
        return images.probe_image(file)
    info = probe_video(file)
    return replace(info, sound=info.sound and has_sound(file))


def first_frame(info: MediaInfo, shape: ClipShape, view: View) -> int:
    """Return the frame at which the view's time window starts, counted at the clip's fps."""
    spare = max(0, info.frames_at(shape.fps) - shape.frames)
    return min(spare, int(view.start * (spare + 1)))


def read_clip(file: BinaryIO, shape: ClipShape, view: View = View(), first: int = 0) -> Tensor:  # noqa: B008
    """Decode [T, H, W, 3] uint8 RGB, from frame `first` on. Only that window is decoded."""
    head, size = _head(file), (shape.height, shape.width)
    frames: Iterator[Any]
    if images.is_frame_folder(head):
        pictures = frames = images.folder_frames(file, *size, view, first)
    else:
        if images.is_image(head):
            frames = images.image_frames(file, *size, view)
        else:
            frames = video_frames(file, *size, view, first / shape.fps)
        pictures = resample(frames, first, shape.fps)
    with closing(cast(Any, frames)):
        return stack(pictures, shape, view)


def read_clip_sound(
    file: BinaryIO, shape: ClipShape, view: View, first: int, rate: int, apart: bool = False
) -> Sound | None:
    """Return the sound during the frames that `read_clip` gives, or None for silence.

    `apart` says that the file is the sample's audio file, and not its video.
    """
    if not apart and (images.is_frame_folder(head := _head(file)) or images.is_image(head)):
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


def _head(file: BinaryIO) -> bytes:
    file.seek(0)
    head = file.read(32)
    file.seek(0)
    if not head:
        raise Unusable("it is empty")
    if head.startswith(b"version https://git-lfs"):
        raise Unusable("it is a Git LFS pointer: run `git lfs pull`")
    return head
