"""Showing a video's decoded frames as a player does: deinterlaced, cropped, upright and in sRGB."""

import io
import os
import re
import struct
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import chain

import av
import numpy as np
from av.video.reformatter import Colorspace, Interpolation, VideoReformatter
from PIL import Image

from videodit.core.errors import Unusable
from videodit.media.colour import filter_graph, mapped_to_srgb, needs_mapping, profile_transform
from videodit.media.frames import View, check_pixels, cover, flatten_alpha

THREADS = min(4, os.cpu_count() or 1)  # few, since several data workers decode at once
_SCALING = Interpolation.BICUBIC | Interpolation.ACCURATE_RND | Interpolation.FULL_CHR_H_INT
_NO_MATRIX = (2, 3)  # unspecified and reserved, as H.273 numbers them
_CROP_IDS = {"left": b"\x54\xcc", "right": b"\x54\xdd", "top": b"\x54\xbb", "bottom": b"\x54\xaa"}

Timed = tuple[float, float, av.VideoFrame]
"""A frame after the seconds at which it appears and ends."""


class Display:
    """What a stream and its first frame tell a player to do with each frame."""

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

    def filtered(self, frames: Iterable[Timed]) -> Iterator[Timed]:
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
                threads=THREADS,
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

    def _through_filters(self, first: Timed, rest: Iterator[Timed]) -> Iterator[Timed]:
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
