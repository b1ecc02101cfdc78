"""Decoding a video's sound track, in step with its frames."""

from collections.abc import Iterator
from typing import BinaryIO

import av
import numpy as np
import torch
from av.container import InputContainer
from torch import Tensor

from videodit.core.errors import Unusable
from videodit.media.video import first_moment, open_media

_RUN_UP = 1.0  # seconds decoded before the stretch, since a decoder starts from silence
_JITTER = 0.02  # seconds; a smaller gap between timestamps is their rounding


def read_sound(file: BinaryIO, start: float, seconds: float, rate: int, apart: bool) -> Tensor:
    """Return [2, n] fp32, from `start` seconds after the first frame, with zeros for no sound.

    A file that is `apart` from its video begins with that frame.
    """
    stretch, position = np.zeros((2, round(seconds * rate)), np.float32), None
    start += 0 if apart else first_moment(file)
    with open_media(file, "sound") as container:
        start += (container.start_time or 0) / av.time_base if apart else 0
        for moment, samples in _decode(container, start, rate):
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


def has_sound(file: BinaryIO) -> bool:
    """Return whether any sample is not zero. Cameras and editors often write a silent track."""
    try:
        with open_media(file, "sound") as container:
            return any(samples.any() for _, samples in _decode(container, 0.0, None))
    except Unusable:
        return True  # decoding reports it, and only for a model that makes sound


def _decode(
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
