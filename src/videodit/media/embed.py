"""Embedding a clip in an HTML page, as a data URL."""

import base64
import io
import tempfile
from pathlib import Path

from PIL import Image
from torch import Tensor

from videodit.core.batch import Sound
from videodit.media.write import encode_png, write_mp4

LOOPING = "controls autoplay loop muted playsinline"


def embedded(pixels: Tensor, fps: float, sound: Sound | None, flags: str, crf: int = 14) -> str:
    """Return an `img` tag for a still, or else a `video` tag with the attributes in `flags`.

    pixels: [T, H, W, 3], uint8 RGB.
    """
    if len(pixels) == 1:
        return f'<img src="{_data_url("image/png", encode_png(pixels[0]))}" alt="">'
    Image.fromarray(pixels[0].numpy()).save(still := io.BytesIO(), "JPEG", quality=92)
    with tempfile.TemporaryDirectory() as folder:
        write_mp4(path := Path(folder, "clip.mp4"), pixels, fps, crf, sound)
        mp4 = path.read_bytes()
    poster = _data_url("image/jpeg", still.getvalue())
    if sound:
        flags += " controls"
    return video_tag(mp4, f'poster="{poster}" {flags}')


def video_tag(mp4: bytes, flags: str) -> str:
    return f'<video src="{_data_url("video/mp4", mp4)}" {flags}></video>'


def _data_url(kind: str, data: bytes) -> str:
    return f"data:{kind};base64,{base64.b64encode(data).decode()}"
