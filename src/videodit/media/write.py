"""Writing videos that any player and browser opens."""

import io
from fractions import Fraction
from pathlib import Path

import av
import torch
from av.video.reformatter import ColorRange, Colorspace, Interpolation
from PIL import Image
from PIL.PngImagePlugin import PngInfo
from torch import Tensor

from videodit.core.batch import Sound
from videodit.files.atomic import atomic

_BT709 = 1  # as H.273 numbers the matrix, the primaries and the transfer function


def write_mp4(
    path: Path,
    pixels: Tensor,
    fps: float,
    crf: int = 12,
    sound: Sound | None = None,
    comment: str | None = None,
) -> None:
    """Write H.264, tagged BT.709, and AAC. pixels: [T, H, W, 3], uint8 RGB, with even sides."""
    with atomic(path) as scratch, av.open(scratch, "w", format="mp4") as container:
        if comment:
            container.metadata["comment"] = comment
        rate = Fraction(fps).limit_denominator(1001)
        options = {"crf": str(crf)}
        if torch.backends.cpu.get_cpu_capability() == "AVX512":
            options["x264-params"] = "asm=avx2"  # with AVX-512, its bytes vary from call to call
        stream = container.add_stream("libx264", rate=rate, options=options)
        stream.height, stream.width = pixels.shape[1:3]
        stream.pix_fmt = "yuv420p"
        codec = stream.codec_context
        codec.colorspace = codec.color_primaries = codec.color_trc = _BT709
        codec.color_range = ColorRange.MPEG
        codec.thread_count = 1  # x264's bytes depend on the number of threads
        if sound is not None:
            track = container.add_stream("aac", rate=sound.rate, layout="stereo")
            samples = sound.samples.float().clamp(-1, 1).cpu().contiguous().numpy()
            audio = av.AudioFrame.from_ndarray(samples, format="fltp", layout="stereo")
            audio.sample_rate, audio.pts, audio.time_base = sound.rate, 0, Fraction(1, sound.rate)
            container.mux([*track.encode(audio), *track.encode()])
        for picture in pixels.cpu().contiguous().numpy():
            frame = av.VideoFrame.from_ndarray(picture, format="rgb24").reformat(
                format="yuv420p",
                dst_colorspace=Colorspace.ITU709,
                dst_color_range=ColorRange.MPEG,
                interpolation=Interpolation.BICUBIC | Interpolation.ACCURATE_RND,
            )
            container.mux(stream.encode(frame))
        container.mux(stream.encode())


def encode_gif(pixels: Tensor, fps: float) -> bytes:
    """Return a looping GIF. pixels: [T, H, W, 3], uint8 RGB."""
    first, *rest = (Image.fromarray(picture) for picture in pixels.cpu().numpy())
    buffer = io.BytesIO()
    first.save(buffer, "GIF", save_all=True, append_images=rest, duration=1000 / fps, loop=0)
    return buffer.getvalue()


def encode_png(picture: Tensor, comment: str | None = None) -> bytes:
    """Return a PNG. picture: [H, W, 3], uint8 RGB."""
    buffer, info = io.BytesIO(), PngInfo()
    if comment:
        info.add_text("Comment", comment)
    Image.fromarray(picture.cpu().contiguous().numpy()).save(buffer, "PNG", pnginfo=info)
    return buffer.getvalue()
