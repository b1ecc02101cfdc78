"""Decoding a video's frames and sound with FFmpeg, as and when a player shows and plays them."""

import io
import os
import re
import struct
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from itertools import chain, pairwise
from typing import BinaryIO

import av
import numpy as np
import torch
from av.container import InputContainer
from av.video.reformatter import Colorspace, Interpolation, VideoReformatter
from PIL import Image
from torch import Tensor

from videodit.core.errors import Unusable
from videodit.core.limits import MAX_PIXELS
from videodit.media.colour import filter_graph, mapped_to_srgb, needs_mapping, profile_transform
from videodit.media.frames import Frame, MediaInfo, View, check_pixels, cover, flatten_alpha

# FFmpeg goes by content, and some of its formats are playlists that open other files and URLs.
_CONTAINERS = "mov,matroska,avi,mpegts,mpeg,flv,asf,ogg,mp3,wav,flac,aac"
_WITHOUT_PTS = ("avi", "asf")
"""The containers that store only the times of decoding. FFmpeg makes the others up, and wrongly."""
_ALPHA_DECODERS = {"vp8": "libvpx", "vp9": "libvpx-vp9"}
"""The decoders that read the transparency which WebM stores beside the picture."""
_WORTH_SEEKING = 1.0  # seconds

_THREADS = min(4, os.cpu_count() or 1)  # few, since several data workers decode at once
_SCALING = Interpolation.BICUBIC | Interpolation.ACCURATE_RND | Interpolation.FULL_CHR_H_INT
_NO_MATRIX = (2, 3)  # unspecified and reserved, as H.273 numbers them
_CROP_IDS = {"left": b"\x54\xcc", "right": b"\x54\xdd", "top": b"\x54\xbb", "bottom": b"\x54\xaa"}

_Timed = tuple[float, float, av.VideoFrame]
"""A frame after the seconds at which it appears and ends."""

_RUN_UP = 1.0  # seconds decoded before the stretch, since a decoder starts from silence
_JITTER = 0.02  # seconds; a smaller gap between timestamps is their rounding


def probe_video(file: BinaryIO) -> MediaInfo:
    """Measure a video, and convert its first frame, so that it fails here if it cannot be shown."""
    with _open(file) as (container, stream):
        decoded = _decode(container, stream)
        if (first := next(decoded, None)) is None:
            raise Unusable("it has no frames")
        display = _Display(stream, first[2])
        _, _, shown = next(display.filtered([first]))
        height, width = display.size(shown)
        display.fit(shown, max(1, round(min(height, 16))), max(1, round(min(width, 16))), View())
        is_special = display.is_special or _is_untimed(container, stream) or _has_alpha(stream)
        has_sound = bool(container.streams.audio)
    if (length := _length_by_packets(file, first[0])) is None:
        spans = _spans_by_decoding(file)
        length, is_special = (len(spans), spans[-1][1] - spans[0][0]), True
    if has_sound:  # cameras and editors often write a silent track
        # If it is unusable, decoding reports that, and only for a model that makes sound.
        with suppress(Unusable), _open_media(file, "sound") as sound:
            has_sound = any(samples.any() for _, samples in _decode_sound(sound, 0.0, None))
    return MediaInfo(round(width), round(height), *length, has_sound, is_special)


def video_frames(
    file: BinaryIO, height: int, width: int, view: View, from_second: float
) -> Iterator[Frame]:
    """Yield the frames, timed from the first. Those well before `from_second` are not decoded."""
    with _open(file) as (container, stream):
        stream.thread_type, stream.thread_count = "AUTO", _THREADS
        decoded = _decode(container, stream)
        if (first := next(decoded, None)) is None:
            return
        origin, display, decoded = first[0], _Display(stream, first[2]), chain([first], decoded)
        if from_second > _WORTH_SEEKING and first[2].pts is not None:
            decoded = _seek(container, stream, origin, origin + from_second)
        for start, end, frame in display.filtered(decoded):
            yield Frame(
                start - origin, end - origin, partial(display.fit, frame, height, width, view)
            )


def frame_times(file: BinaryIO) -> list[float]:
    """Return when each frame appears after the first, or nothing if seeking cannot go by that."""
    with _open(file) as (container, stream):
        is_untimed = _is_untimed(container, stream)
        stored = (packet.dts for packet in container.demux(stream) if packet.dts is not None)
        if any(later < earlier for earlier, later in pairwise(stored)):
            return []  # as where two recordings are joined
    starts: list[float] = []
    if is_untimed or not _length_by_packets(file, _first_moment(file), starts):
        spans = _spans_by_decoding(file)
        starts = [start - spans[0][0] for start, _ in spans]
    return sorted(starts)


def read_sound(file: BinaryIO, start: float, seconds: float, rate: int, apart: bool) -> Tensor:
    """Return [2, n] fp32, from `start` seconds after the first frame, with zeros for no sound.

    A file that is `apart` from its video begins with that frame.
    """
    stretch, position = np.zeros((2, round(seconds * rate)), np.float32), None
    start += 0 if apart else _first_moment(file)
    with _open_media(file, "sound") as container:
        start += (container.start_time or 0) / av.time_base if apart else 0
        for moment, samples in _decode_sound(container, start, rate):
            due = None if moment is None else round((moment - start) * rate)
            if position is None or (due is not None and abs(due - position) > _JITTER * rate):
                position = round(-start * rate) if due is None else due
            if position >= stretch.shape[1]:
                break
            inside = samples[:, max(0, -position) : stretch.shape[1] - position]
            stretch[:, max(0, position) :][:, : inside.shape[1]] = inside
            position += samples.shape[1]
    heard = torch.from_numpy(stretch).nan_to_num()
    return heard / heard.abs().amax().clamp(min=1)  # a downmix can be louder than its channels


class _Display:
    """Shows a stream's frames as a player does: deinterlaced, cropped, upright and in sRGB."""

    def __init__(self, stream: av.VideoStream, first: av.VideoFrame) -> None:
        self._pixel_aspect = float(stream.sample_aspect_ratio or 1)
        self._crop, self._reformatter = _container_crop(stream), VideoReformatter()
        side_data = {kind.name: bytes(first.side_data[kind]) for kind in first.side_data.keys()}  # noqa: SIM118
        self._profile = profile_transform(side_data.get("ICC_PROFILE"), "RGB")
        a, b, c, d = 1, 0, 0, 1  # a pixel at (x, y) is shown at (ax + cy, bx + dy)
        if matrix := side_data.get("DISPLAYMATRIX"):
            a, b, _, c, d = struct.unpack_from("=5i", matrix)
        self._is_turned = abs(b) > abs(a)
        across, down = (c, b) if self._is_turned else (a, d)
        self._steps = (-1 if down < 0 else 1, -1 if across < 0 else 1)
        is_mirrored = a * d - b * c < 0
        recolours = self._profile or needs_mapping(first.color_primaries, first.color_trc)
        self.is_special = bool(is_mirrored or self._crop or recolours or first.interlaced_frame)
        """Whether it takes more than scaling and turning."""

    def filtered(self, frames: Iterable[_Timed]) -> Iterator[_Timed]:
        """Yield the frames cropped, and deinterlaced from the first that is interlaced on."""
        frames = iter(frames)
        for timed in frames:
            if self._crop or timed[2].interlaced_frame:
                yield from self._through_filters(timed, frames)
            else:
                yield timed

    def size(self, frame: av.VideoFrame) -> tuple[float, float]:
        """Return a filtered frame's height and width, upright and in square pixels."""
        width = frame.width * self._pixel_aspect
        return (width, frame.height) if self._is_turned else (frame.height, width)

    def fit(self, frame: av.VideoFrame, height: int, width: int, view: View) -> np.ndarray:
        """Scale a filtered frame without stretching it, set it upright, and crop it to the view."""
        box = cover(*self.size(frame), height, width, view)
        check_pixels(box.width, box.height)
        alpha = any(component.is_alpha for component in frame.format.components)
        untagged = Colorspace.ITU709 if min(frame.width, frame.height) > 576 else Colorspace.ITU601
        try:
            picture = self._reformatter.reformat(
                frame,
                width=box.height if self._is_turned else box.width,
                height=box.width if self._is_turned else box.height,
                format="rgba" if alpha else "rgb24",
                interpolation=_SCALING,
                src_colorspace=untagged if frame.colorspace in _NO_MATRIX else None,
                src_color_range=frame.color_range,
                threads=_THREADS,
            ).to_ndarray()
        except av.FFmpegError as error:
            raise Unusable(
                f"its {frame.format.name} frames, of colour matrix {frame.colorspace}, cannot be "
                f"converted to RGB ({error.strerror})"
            ) from None
        picture = picture.swapaxes(0, 1) if self._is_turned else picture
        picture = picture[:: self._steps[0], :: self._steps[1]][box.rows, box.columns]
        if self._profile or needs_mapping(frame.color_primaries, frame.color_trc):
            rgb = Image.fromarray(picture[..., :3])
            if self._profile:
                rgb = self._profile.apply(rgb)
            else:
                rgb = mapped_to_srgb(rgb, frame.color_primaries, frame.color_trc)
            picture = np.dstack([np.asarray(rgb), picture[..., 3:]])
        return flatten_alpha(picture) if alpha else picture

    def _through_filters(self, first: _Timed, rest: Iterator[_Timed]) -> Iterator[_Timed]:
        filters = [("bwdif", "mode=send_frame:deint=interlaced")]
        if self._crop:
            left, right, top, bottom = (self._crop.get(side, 0) for side in _CROP_IDS)
            filters.append(("crop", f"iw-{left + right}:ih-{top + bottom}:{left}:{top}:exact=1"))
        graph, spans = filter_graph(first[2], filters), deque[tuple[float, float]]()
        for number, timed in enumerate(chain([first], rest, [None])):
            if timed:
                spans.append(timed[:2])
                timed[2].pts = number  # a filter drops what runs backwards
            graph.vpush(timed[2] if timed else None)
            with suppress(av.BlockingIOError, av.EOFError):  # it holds a frame back
                while True:
                    frame = graph.vpull()
                    yield (*spans.popleft(), frame)


def _container_crop(stream: av.VideoStream) -> dict[str, int]:
    """Return how many pixels the container, as in MOV's clean aperture, hides on each side.

    FFmpeg reads that from any container and PyAV does not show it, so it is taken from the header
    that FFmpeg writes for a Matroska copy of the stream.
    """
    header = io.BytesIO()
    try:
        with av.open(header, "w", "matroska", container_options={"fflags": "bitexact"}) as copy:
            copy.add_stream_from_template(stream, opaque=True)
            copy.start_encoding()
    except (av.FFmpegError, ValueError):  # Matroska has no place for this codec
        return {}
    track = header.getvalue().partition(b"\x63\xa2")[0]  # up to the codec's own bytes
    found = {
        s: re.search(re.escape(i) + rb"(\x81.|\x82..)", track, re.S) for s, i in _CROP_IDS.items()
    }
    crop = {side: int.from_bytes(match[1][1:]) for side, match in found.items() if match}
    return crop if any(crop.values()) else {}


def _first_moment(file: BinaryIO) -> float:
    """Return when the first frame appears, in seconds by the file's own clock."""
    with _open(file) as (container, stream):
        return next((start for start, _, _ in _decode(container, stream)), 0.0)


@contextmanager
def _open_media(file: BinaryIO, kind: str) -> Iterator[InputContainer]:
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
    with _open_media(file, "a video or image") as container:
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


def _decode(container: InputContainer, stream: av.VideoStream) -> Iterator[_Timed]:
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


def _spans_by_decoding(file: BinaryIO) -> list[tuple[float, float]]:
    """Return each frame's start and end, up to the end of the file or to the first error."""
    spans: list[tuple[float, float]] = []
    with _open(file) as (container, stream), suppress(av.InvalidDataError):
        spans.extend((start, end) for start, end, _ in _decode(container, stream))
    return spans


def _seek(
    container: InputContainer, stream: av.VideoStream, origin: float, second: float
) -> Iterator[_Timed]:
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


def _decode_sound(
    container: InputContainer, start: float, rate: int | None
) -> Iterator[tuple[float | None, np.ndarray]]:
    """Yield runs of samples in one or two channels, each after its time in seconds."""
    if not container.streams.audio:
        return
    if (stream := container.streams.audio[0]).codec_context is None:
        raise Unusable("its sound codec is not one that FFmpeg knows")
    if start > 2 * _RUN_UP:
        container.seek(int((start - _RUN_UP) * av.time_base))

    def frames() -> Iterator[av.AudioFrame | None]:
        for packet in container.demux(stream):
            try:
                yield from stream.decode(packet)
            except av.FFmpegError:  # a seek can land inside a frame
                if packet.pts is not None and packet.pts * (packet.time_base or 0) >= start:
                    raise
        yield None

    # FFmpeg would spread one channel over two at a lower level.
    resampler = av.AudioResampler("fltp", "mono" if stream.channels == 1 else "stereo", rate)
    try:
        for decoded in frames():
            yield from ((frame.time, frame.to_ndarray()) for frame in resampler.resample(decoded))
    except (av.FFmpegError, ValueError) as error:  # the second, if its format changes midway
        reason = f"its sound cannot be decoded ({error}); model.audio=false would not read it"
        raise Unusable(reason) from None
