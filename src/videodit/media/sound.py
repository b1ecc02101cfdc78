"""A video's sound track, in step with its frames."""

from collections.abc import Iterator
from itertools import chain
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
    """[2, n] fp32, from `start` seconds after the first frame. Where there is no sound, zeros.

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
    return torch.from_numpy(stretch).nan_to_num().clamp(-1, 1)


def _decode(
    container: InputContainer, start: float, rate: int
) -> Iterator[tuple[float | None, np.ndarray]]:
    """Runs of one or two channels, each with its time."""
    if not container.streams.audio:
        return
    if (stream := container.streams.audio[0]).codec_context is None:
        raise Unusable("its sound codec is not one that FFmpeg knows")
    if start > 2 * _RUN_UP:
        container.seek(int((start - _RUN_UP) * av.time_base))
    # FFmpeg would spread one channel over two at a lower level.
    resampler = av.AudioResampler("fltp", "mono" if stream.channels == 1 else "stereo", rate)
    try:
        for decoded in chain(container.decode(stream), [None]):
            for frame in resampler.resample(decoded):
                yield frame.time, frame.to_ndarray()
    except (av.FFmpegError, ValueError) as error:  # the second, if its format changes midway
        raise Unusable(f"its sound cannot be decoded ({error})") from None
