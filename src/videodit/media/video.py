"""Decoding video files with FFmpeg, in the order and at the times at which a player shows them."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from itertools import chain, pairwise
from typing import BinaryIO

import av
import numpy as np
from av.container import InputContainer

from videodit.core.errors import Unusable
from videodit.core.limits import MAX_PIXELS
from videodit.media.display import THREADS, Display, Timed
from videodit.media.frames import Frame, MediaInfo, View, check_pixels

# FFmpeg goes by content, and some of its formats are playlists that open other files and URLs.
_CONTAINERS = "mov,matroska,avi,mpegts,mpeg,flv,asf,ogg,mp3,wav,flac,aac"
_WITHOUT_PTS = ("avi", "asf")
"""The containers that store only the times of decoding. FFmpeg makes the others up, and wrongly."""
_ALPHA_DECODERS = {"vp8": "libvpx", "vp9": "libvpx-vp9"}
"""The decoders that read the transparency which WebM stores beside the picture."""
_WORTH_SEEKING = 1.0  # seconds


def probe_video(file: BinaryIO) -> MediaInfo:
    """Measure a video, and convert its first frame, so that it fails here if it cannot be shown."""
    with _open(file) as (container, stream):
        decoded = _decode(container, stream)
        if (first := next(decoded, None)) is None:
            raise Unusable("it has no frames")
        display = Display(stream, first[2])
        _, _, shown = next(display.filtered([first]))
        height, width = display.size(shown)
        display.fit(shown, max(1, round(min(height, 16))), max(1, round(min(width, 16))), View())
        is_special = display.is_special or _is_untimed(container, stream) or _has_alpha(stream)
        has_sound = bool(container.streams.audio)
    frames, seconds = (length := _length_by_packets(file, first[0])) or _length_by_decoding(file)
    special = is_special or length is None
    return MediaInfo(round(width), round(height), frames, seconds, has_sound, special)


def frame_times(file: BinaryIO) -> list[float]:
    """Return when each frame appears after the first, or nothing if seeking cannot go by that."""
    with _open(file) as (container, stream):
        is_untimed = _is_untimed(container, stream)
        stored = (packet.dts for packet in container.demux(stream) if packet.dts is not None)
        if any(later < earlier for earlier, later in pairwise(stored)):
            return []  # as where two recordings are joined
    starts: list[float] = []
    if is_untimed or not _length_by_packets(file, first_moment(file), starts):
        spans = _spans_by_decoding(file)
        starts = [start - spans[0][0] for start, _ in spans]
    return sorted(starts)


def first_moment(file: BinaryIO) -> float:
    """Return when the first frame appears, in seconds by the file's own clock."""
    with _open(file) as (container, stream):
        return next((start for start, _, _ in _decode(container, stream)), 0.0)


def video_frames(
    file: BinaryIO, height: int, width: int, view: View, from_second: float
) -> Iterator[Frame]:
    """Yield the frames, timed from the first. Those well before `from_second` are not decoded."""
    with _open(file) as (container, stream):
        stream.thread_type, stream.thread_count = "AUTO", THREADS
        decoded = _decode(container, stream)
        if (first := next(decoded, None)) is None:
            return
        origin, display, decoded = first[0], Display(stream, first[2]), chain([first], decoded)
        if from_second > _WORTH_SEEKING and first[2].pts is not None:
            decoded = _seek(container, stream, origin, origin + from_second)
        for start, end, frame in display.filtered(decoded):
            yield Frame(
                start - origin, end - origin, partial(display.fit, frame, height, width, view)
            )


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
        kinds = av.stream.Disposition
        pictures = kinds.attached_pic | kinds.timed_thumbnails
        streams = [s for s in container.streams.video if not s.disposition & pictures]
        if not streams:
            raise Unusable("it has no video stream")
        stream = next((s for s in streams if s.frames != 1), streams[0])  # and not its cover
        if stream.codec_context is None:
            raise Unusable("its video codec is not one that FFmpeg knows")
        if stream.disposition & kinds.dependent:
            raise Unusable("it is made of tiles, in a container that is not HEIC or AVIF")
        check_pixels(stream.width, stream.height)
        yield container, stream


def _decode(container: InputContainer, stream: av.VideoStream) -> Iterator[Timed]:
    """Yield the frames from where the container stands, with times that never run backwards."""
    decoder = stream.codec_context
    if _has_alpha(stream):
        decoder = av.CodecContext.create(_ALPHA_DECODERS[decoder.name], "r")  # type: ignore[assignment]
    is_untimed = _is_untimed(container, stream)
    has_key_frame, shift, start, end = False, 0.0, -np.inf, 0.0
    for packet in container.demux(stream):
        has_key_frame |= packet.is_keyframe
        try:
            frames = decoder.decode(packet if packet.size or packet.dts is not None else None)
        except av.InvalidDataError:
            if has_key_frame:
                raise
            continue  # it was cut out of a longer stream
        for frame in frames:
            # A decoder gives out frames in the order of showing, one for each packet.
            ticks = frame.dts if is_untimed else frame.pts
            moment, duration = _span(ticks, frame.duration, stream)
            if moment is not None and moment + shift < start:  # as where two recordings are joined
                shift = end - moment
            start = end if moment is None else moment + shift
            end = start + duration
            yield start, end, frame


def _length_by_packets(
    file: BinaryIO, origin: float, starts: list[float] | None = None
) -> tuple[int, float] | None:
    """Return the number of frames and the seconds, or None if some packets may not decode.

    Headers are often wrong, and decoding all of every video would take too long. Any list
    of `starts` gets each frame's, in seconds after `origin`.
    """
    with _open(file) as (container, stream):
        is_untimed, last, count, latest = _is_untimed(container, stream), None, 0, -np.inf
        for packet in container.demux(stream):
            if packet.is_corrupt:
                raise Unusable(f"it is truncated or damaged after {count} frames")
            if not packet.size:
                continue
            start, duration = _span(
                packet.dts if is_untimed else packet.pts, packet.duration, stream
            )
            runs_back = last is not None and (packet.dts or 0) < (last.dts or 0)
            if (last is None and not packet.is_keyframe) or runs_back:
                return None
            if last is None and is_untimed:  # its frames' times are late by the decoder's delay
                origin = start or 0.0
            last = packet
            if not packet.is_discard:
                if start is None or start < origin:
                    return None
                count, latest = count + 1, max(latest, start + duration)
                if starts is not None:
                    starts.append(start - origin)
        is_blank = last is None or not any(bytes(last)[:64])  # an unfinished download's end
    return None if is_blank else (count, latest - origin)


def _length_by_decoding(file: BinaryIO) -> tuple[int, float]:
    spans = _spans_by_decoding(file)
    return len(spans), spans[-1][1] - spans[0][0]


def _spans_by_decoding(file: BinaryIO) -> list[tuple[float, float]]:
    """Return each frame's start and end, up to the end of the file or to the first error."""
    spans: list[tuple[float, float]] = []
    with _open(file) as (container, stream), suppress(av.InvalidDataError):
        spans.extend((start, end) for start, end, _ in _decode(container, stream))
    return spans


def _seek(
    container: InputContainer, stream: av.VideoStream, origin: float, second: float
) -> Iterator[Timed]:
    """Decode from a key frame at or before `second`. Some containers land late, so back off."""
    back = 0.0
    while True:
        container.seek(int((second - back) / float(stream.time_base or 1)), stream=stream)
        decoded = _decode(container, stream)
        first = next(decoded, None)
        if (first and first[0] <= second) or second - back < origin:
            return chain([first] if first else [], decoded)
        back = 4 * back + 1


def _span(
    ticks: int | None, duration: int | None, stream: av.VideoStream
) -> tuple[float | None, float]:
    """Return when a frame appears, if that is stored, and for how long, in seconds."""
    tick, period = float(stream.time_base or 0), 1 / float(stream.guessed_rate or 25)
    return None if ticks is None else ticks * tick, (duration or 0) * tick or period


def _is_untimed(container: InputContainer, stream: av.VideoStream) -> bool:
    """Return whether the frames are stored out of order, and without the times of showing."""
    return container.format.name in _WITHOUT_PTS and bool(stream.codec_context.has_b_frames)


def _has_alpha(stream: av.VideoStream) -> bool:
    tags = {key.lower(): value for key, value in stream.metadata.items()}
    return tags.get("alpha_mode") == "1" and stream.codec_context.name in _ALPHA_DECODERS
