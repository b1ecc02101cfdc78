"""Decoding a video to what a player shows, at a chosen size and frame rate."""

import io
import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import islice

import av
import numpy as np
import torch
from av.container import InputContainer
from av.video.reformatter import Colorspace, Interpolation
from torch import Tensor

from videodit.core.shapes import ClipShape

VIDEO_EXTENSIONS = ("mp4", "m4v", "mov", "mkv", "webm", "avi", "gif")
# FFmpeg goes by content, and some of its formats are playlists that open other files and URLs.
_CONTAINERS = "mov,matroska,avi,gif,mpegts"
_HDR_TRANSFERS = (16, 18)  # PQ and HLG, as H.273 numbers them
_UNTAGGED = 2
_TIMESTAMP_ERROR = 2e-3  # seconds; Matroska rounds timestamps to a millisecond
_SCALING = Interpolation.BICUBIC | Interpolation.ACCURATE_RND | Interpolation.FULL_CHR_H_INT


class UnusableVideo(Exception):
    """The message is the reason, without the file's name."""


@dataclass(frozen=True)
class VideoInfo:
    """Width and height are as displayed."""

    width: int
    height: int
    frames: int
    seconds: float

    def too_short_for(self, shape: ClipShape) -> str | None:
        available = math.ceil((self.seconds - _TIMESTAMP_ERROR) * shape.fps)
        if available >= shape.frames:
            return None
        return (
            f"its {self.frames} frames give {available} at data.fps={shape.fps:g}, "
            f"fewer than data.frames={shape.frames}"
        )


def probe(data: bytes) -> VideoInfo:
    """Decodes one frame, and counts packets because headers are often wrong."""
    with _open(data) as (container, stream):
        first = next(container.decode(stream), None)
        if first is None:
            raise UnusableVideo("it has no frames")
        if first.color_trc in _HDR_TRANSFERS:
            raise UnusableVideo("it is HDR, which would look washed out: tone-map it to SDR first")
        width, height = _square_pixel_size(first, stream)
        if _quarter_turns(first) % 2:
            width, height = height, width
    with _open(data) as (container, stream):
        packets = (p for p in container.demux(stream) if p.size and not p.is_discard)
        spans = [_span(packet, n, stream) for n, packet in enumerate(packets)]
    seconds = max(end for _, end in spans) - min(start for start, _ in spans)
    return VideoInfo(round(width), round(height), len(spans), seconds)


def read_clip(data: bytes, shape: ClipShape) -> Tensor:
    """The start of the video, resized and centre-cropped: [T, H, W, 3], uint8 RGB."""
    with _open(data) as (container, stream):
        frames = islice(_resample(container, stream, shape.fps), shape.frames)
        pictures = [_fit(frame, stream, shape.height, shape.width) for frame in frames]
    if len(pictures) < shape.frames:
        raise UnusableVideo(f"only {len(pictures)} of {shape.frames} frames could be decoded")
    return torch.from_numpy(np.stack(pictures))


@contextmanager
def _open(data: bytes) -> Iterator[tuple[InputContainer, av.VideoStream]]:
    if not data:
        raise UnusableVideo("it is empty")
    if data.startswith(b"version https://git-lfs"):
        raise UnusableVideo("it is a Git LFS pointer: run `git lfs pull`")
    options = {"format_whitelist": _CONTAINERS}
    try:
        with av.open(
            io.BytesIO(data), "r", container_options=options, metadata_errors="ignore"
        ) as container:
            cover_art = av.stream.Disposition.attached_pic
            streams = [s for s in container.streams.video if not s.disposition & cover_art]
            if not streams:
                raise UnusableVideo("it has no video stream")
            yield container, streams[0]
    except av.FFmpegError as error:
        raise UnusableVideo(f"it cannot be decoded as a video ({error.strerror})") from None


def _span(
    item: "av.Packet[av.VideoStream] | av.VideoFrame", position: int, stream: av.VideoStream
) -> tuple[float, float]:
    """When a frame appears and when it ends, in seconds."""
    period = 1 / float(stream.guessed_rate or 25)
    tick = float(stream.time_base or 0)
    start = position * period if item.pts is None else item.pts * tick
    return start, start + ((item.duration or 0) * tick or period)


def _resample(
    container: InputContainer, stream: av.VideoStream, fps: float
) -> Iterator[av.VideoFrame]:
    """The frame nearest to each tick of a clock at `fps`, so that one second stays one second."""
    held, held_start, held_end = None, 0.0, 0.0
    origin, ticks = 0.0, 0
    for position, frame in enumerate(container.decode(stream)):
        start, end = _span(frame, position, stream)
        if held is None:
            origin = start
        while held is not None and origin + ticks / fps < (held_start + start) / 2:
            yield held
            ticks += 1
        held, held_start, held_end = frame, start, end
    while held is not None and origin + ticks / fps < held_end - _TIMESTAMP_ERROR:
        yield held
        ticks += 1


def _fit(frame: av.VideoFrame, stream: av.VideoStream, height: int, width: int) -> np.ndarray:
    """Scale to cover the box without stretching, crop the middle, and turn upright."""
    turns = _quarter_turns(frame)
    if turns % 2:
        height, width = width, height
    source_width, source_height = _square_pixel_size(frame, stream)
    scale = max(width / source_width, height / source_height)
    untagged = Colorspace.ITU709 if min(frame.width, frame.height) > 576 else Colorspace.ITU601
    picture = frame.to_ndarray(
        width=max(width, round(source_width * scale)),
        height=max(height, round(source_height * scale)),
        format="rgb24",
        interpolation=_SCALING,
        src_colorspace=untagged if frame.colorspace == _UNTAGGED else None,
        src_color_range=frame.color_range,
        threads=1,
    )
    top, left = (picture.shape[0] - height) // 2, (picture.shape[1] - width) // 2
    return np.rot90(picture[top : top + height, left : left + width], turns)


def _square_pixel_size(frame: av.VideoFrame, stream: av.VideoStream) -> tuple[float, float]:
    return frame.width * float(stream.sample_aspect_ratio or 1), frame.height


def _quarter_turns(frame: av.VideoFrame) -> int:
    """Anticlockwise."""
    return round(frame.rotation / 90) % 4
