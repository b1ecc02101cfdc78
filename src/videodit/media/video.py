"""Decoding video files with FFmpeg, so that they look as they do in a player."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from itertools import chain
from typing import BinaryIO

import av
import numpy as np
from av.container import InputContainer
from av.video.reformatter import Colorspace, Interpolation, VideoReformatter

from videodit.core.errors import Unusable
from videodit.core.limits import MAX_PIXELS
from videodit.media.frames import Frame, MediaInfo, View, check_pixels, cover, flatten_alpha

# FFmpeg goes by content, and some of its formats are playlists that open other files and URLs.
_CONTAINERS = "mov,matroska,avi,mpegts,mpeg,flv,asf,ogg,mp3,wav,flac,aac"
_HDR_TRANSFERS = (16, 18)  # PQ and HLG, as H.273 numbers them
_UNTAGGED = 2
_SCALING = Interpolation.BICUBIC | Interpolation.ACCURATE_RND | Interpolation.FULL_CHR_H_INT
_WORTH_SEEKING = 1.0  # seconds
_THREADS = min(4, os.cpu_count() or 1)  # few, since several data workers decode at once


def probe_video(file: BinaryIO) -> MediaInfo:
    """Measure a video. It decodes one frame, and counts packets because headers are often wrong."""
    with _open(file) as (container, stream):
        first, count, earliest, latest = None, 0, np.inf, -np.inf
        for packet in container.demux(stream):
            if packet.is_corrupt:
                raise Unusable(f"it is truncated or damaged after {count} frames")
            if packet.size and not packet.is_discard:
                start, end = _span(packet, count, stream)
                count, earliest, latest = count + 1, min(earliest, start), max(latest, end)
            if first is None:
                first = next(iter(stream.decode(packet)), None)
        if first is None:
            raise Unusable("it has no frames")
        if first.color_trc in _HDR_TRANSFERS:
            raise Unusable("it is HDR, which would look washed out: tone-map it to SDR first")
        height, width = _displayed_size(first, _pixel_aspect(stream))
        has_sound = bool(container.streams.audio)
    return MediaInfo(round(width), round(height), count, latest - earliest, has_sound)


def first_moment(file: BinaryIO) -> float:
    """Return when the first frame appears, in seconds by the file's own clock."""
    with _open(file) as (container, stream):
        first = next(container.decode(stream), None)
        return 0.0 if first is None else _span(first, 0, stream)[0]


def video_frames(
    file: BinaryIO, height: int, width: int, view: View, from_second: float
) -> Iterator[Frame]:
    """Yield the frames, timed from the first. Those well before `from_second` are not decoded."""
    with _open(file) as (container, stream):
        stream.thread_type, stream.thread_count = "AUTO", _THREADS
        decoded: Iterator[av.VideoFrame] = container.decode(stream)
        if (first := next(decoded, None)) is None:
            return
        origin, decoded = _span(first, 0, stream)[0], chain([first], decoded)
        if from_second > _WORTH_SEEKING and first.pts is not None:
            decoded = _seek(container, stream, origin, origin + from_second)
        fit = partial(_fit, VideoReformatter(), _pixel_aspect(stream), height, width, view)
        for position, frame in enumerate(decoded):
            start, end = _span(frame, position, stream)
            yield Frame(start - origin, end - origin, partial(fit, frame))


@contextmanager
def open_media(file: BinaryIO, kind: str) -> Iterator[InputContainer]:
    """Open a file with FFmpeg, and turn its errors into `Unusable`. `kind` is for that message."""
    file.seek(0)
    try:
        with av.open(
            file,
            "r",
            container_options={"format_whitelist": _CONTAINERS},
            options={"max_pixels": str(MAX_PIXELS)},
            metadata_errors="ignore",
        ) as container:
            yield container
    except av.FFmpegError as error:
        raise Unusable(f"it cannot be decoded as {kind} ({error.strerror})") from None


@contextmanager
def _open(file: BinaryIO) -> Iterator[tuple[InputContainer, av.VideoStream]]:
    with open_media(file, "a video or image") as container:
        cover_art = av.stream.Disposition.attached_pic
        streams = [s for s in container.streams.video if not s.disposition & cover_art]
        if not streams:
            raise Unusable("it has no video stream")
        if streams[0].codec_context is None:
            raise Unusable("its video codec is not one that FFmpeg knows")
        check_pixels(streams[0].width, streams[0].height)
        yield container, streams[0]


def _seek(
    container: InputContainer, stream: av.VideoStream, origin: float, second: float
) -> Iterator[av.VideoFrame]:
    """Decode from a key frame at or before `second`. Some containers land late, so back off."""
    back = 0.0
    while True:
        container.seek(int((second - back) / float(stream.time_base or 1)), stream=stream)
        decoded = container.decode(stream)
        first = next(decoded, None)
        if (first and _span(first, 0, stream)[0] <= second) or second - back < origin:
            return chain([first] if first else [], decoded)
        back = 4 * back + 1


def _span(
    item: "av.Packet[av.VideoStream] | av.VideoFrame", position: int, stream: av.VideoStream
) -> tuple[float, float]:
    """Return when a frame appears and when it ends, in seconds."""
    period = 1 / float(stream.guessed_rate or 25)
    tick = float(stream.time_base or 0)
    start = position * period if item.pts is None else item.pts * tick
    return start, start + ((item.duration or 0) * tick or period)


def _fit(
    reformatter: VideoReformatter,
    pixel_aspect: float,
    height: int,
    width: int,
    view: View,
    frame: av.VideoFrame,
) -> np.ndarray:
    """Scale without stretching, turn upright, and crop."""
    box, turns = (
        cover(*_displayed_size(frame, pixel_aspect), height, width, view),
        _quarter_turns(frame),
    )
    check_pixels(box.width, box.height)
    alpha = any(component.is_alpha for component in frame.format.components)
    untagged = Colorspace.ITU709 if min(frame.width, frame.height) > 576 else Colorspace.ITU601
    scaled = reformatter.reformat(
        frame,
        width=box.height if turns % 2 else box.width,
        height=box.width if turns % 2 else box.height,
        format="rgba" if alpha else "rgb24",
        interpolation=_SCALING,
        src_colorspace=untagged if frame.colorspace == _UNTAGGED else None,
        src_color_range=frame.color_range,
        threads=_THREADS,
    )
    picture = np.rot90(scaled.to_ndarray(), turns)[box.rows, box.columns]
    return flatten_alpha(picture) if alpha else picture


def _pixel_aspect(stream: av.VideoStream) -> float:
    return float(stream.sample_aspect_ratio or 1)


def _displayed_size(frame: av.VideoFrame, pixel_aspect: float) -> tuple[float, float]:
    """Return a frame's height and width, upright and in square pixels."""
    width = frame.width * pixel_aspect
    return (width, frame.height) if _quarter_turns(frame) % 2 else (frame.height, width)


def _quarter_turns(frame: av.VideoFrame) -> int:
    """Return how many anticlockwise quarter turns set a frame upright."""
    return round(frame.rotation / 90) % 4
