"""Decoding stills, animated GIF, PNG and WebP, and zipped folders of frames, with Pillow."""

import io
import warnings
import zipfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import IO, BinaryIO

import numpy as np
from PIL import ExifTags, Image, ImageOps, ImageSequence, UnidentifiedImageError

from videodit.core.errors import Unusable, UserError
from videodit.core.limits import MAX_PIXELS, MAX_TENSOR_BYTES
from videodit.media.frames import Frame, MediaInfo, View, check_pixels, cover, flatten_alpha

# Named, because some of Pillow's other formats run outside programs.
_FORMATS = ["PNG", "JPEG", "GIF", "WEBP", "BMP", "TIFF", "AVIF"]
_ANIMATED = ("PNG", "GIF", "WEBP", "AVIF")  # the further pictures of a JPEG or TIFF are not frames
_MOST_CROPPED = 16  # frames' worth of a scaled picture
_STRIP_PIXELS = 2**20
_DAMAGE = (OSError, ValueError, SyntaxError, EOFError, zipfile.BadZipFile)

# Pillow warns from 89 million pixels on; `check_pixels` is the limit here.
warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning, module="PIL")


def is_image(head: bytes) -> bool:
    starts = (b"\x89PNG", b"\xff\xd8\xff", b"GIF8", b"BM", b"II*\0", b"MM\0*")
    return head.startswith(starts) or head[8:12] == b"WEBP" or head[4:11] == b"ftypavi"


def is_frame_folder(head: bytes) -> bool:
    return head.startswith(b"PK\3\4")


def probe_image(file: IO[bytes]) -> MediaInfo:
    with _open(file) as image:
        image.load()  # a PNG's orientation may follow its pixels
        is_turned = image.getexif().get(ExifTags.Base.Orientation) in (5, 6, 7, 8)
        width, height = image.size[::-1] if is_turned else image.size
        delays = [delay for _, delay in _sequence(image)]
    return MediaInfo(width, height, len(delays), sum(delays) if len(delays) > 1 else None, False)


def image_frames(file: IO[bytes], height: int, width: int, view: View) -> Iterator[Frame]:
    with _open(file) as image:
        start = 0.0
        render: Callable[[], np.ndarray]
        for picture, delay in _sequence(image):
            if getattr(image, "is_animated", False):
                render = partial(_fit, picture.copy(), height, width, view)
            else:  # at once, which spares a large picture its copy
                render = _fit(picture, height, width, view).copy
            yield Frame(start, start + delay, render)
            start += delay


def probe_frame_folder(file: BinaryIO) -> MediaInfo:
    with _damage_as_unusable(), zipfile.ZipFile(file) as archive:
        frames = archive.infolist()
        first = probe_image(_unzip(archive, frames[0]))
    return MediaInfo(first.width, first.height, len(frames), None)


def folder_frames(
    file: BinaryIO, height: int, width: int, view: View, first: int
) -> Iterator[np.ndarray]:
    with _damage_as_unusable(), zipfile.ZipFile(file) as archive:
        for member in archive.infolist()[first:]:
            with _open(_unzip(archive, member)) as image:
                yield _fit(image, height, width, view)


def resize(picture: np.ndarray, height: int, width: int, view: View) -> np.ndarray:
    """Scale and crop a picture, [H, W, 3] uint8, to `height` x `width`."""
    return _resize(Image.fromarray(picture), height, width, view)


def _resize(image: Image.Image, height: int, width: int, view: View) -> np.ndarray:
    box = cover(image.height, image.width, height, width, view)
    if box.height * box.width <= _MOST_CROPPED * height * width:
        scaled = image.resize((box.width, box.height), Image.Resampling.BICUBIC)
        return np.asarray(scaled)[box.rows, box.columns]
    # Scaled whole, a long strip would take far more memory than it did before.
    across, down = image.width / box.width, image.height / box.height
    right, bottom = (
        min(image.width, box.columns.stop * across),
        min(image.height, box.rows.stop * down),
    )
    kept = (box.columns.start * across, box.rows.start * down, right, bottom)
    return np.asarray(image.resize((width, height), Image.Resampling.BICUBIC, kept))


def _sequence(image: Image.Image) -> Iterator[tuple[Image.Image, float]]:
    """Yield each frame of an image with its duration in seconds."""
    for picture in ImageSequence.Iterator(image) if image.format in _ANIMATED else [image]:
        picture.load()  # WebP's delay is known only now
        delay = picture.info.get("duration") or 0
        yield picture, (delay if delay > 10 else 100) / 1000  # as browsers treat the shortest


def _fit(image: Image.Image, height: int, width: int, view: View) -> np.ndarray:
    """Return a picture upright, in RGB and at the wanted size. It may change `image`."""
    ImageOps.exif_transpose(image, in_place=True)
    if image.mode == "F":
        raise Unusable("its pixels are floating-point, with no known range")
    if image.mode == "RGB" and not image.has_transparency_data:
        return _resize(image, height, width, view)
    rgb, rows = Image.new("RGB", image.size), max(1, _STRIP_PIXELS // image.width)
    for top in range(0, image.height, rows):
        strip = image.crop((0, top, image.width, min(top + rows, image.height)))
        rgb.paste(_in_rgb(strip), (0, top))
    return _resize(rgb, height, width, view)


def _in_rgb(image: Image.Image) -> Image.Image:
    if image.mode.startswith("I"):  # Pillow would clip 16-bit grey instead of scaling it
        image = Image.fromarray((np.asarray(image).clip(0, 65535) / 257).round().astype(np.uint8))
    if image.has_transparency_data:
        return Image.fromarray(flatten_alpha(np.asarray(image.convert("RGBA"))))
    return image.convert("RGB")


def _unzip(archive: zipfile.ZipFile, member: zipfile.ZipInfo) -> IO[bytes]:
    if member.file_size > MAX_TENSOR_BYTES:
        raise Unusable(f"its frame {member.filename} is over the size limit")
    return io.BytesIO(archive.read(member))


@contextmanager
def _open(file: IO[bytes]) -> Iterator[Image.Image]:
    with _damage_as_unusable(), Image.open(file, formats=_FORMATS) as image:
        check_pixels(*image.size)
        yield image


@contextmanager
def _damage_as_unusable() -> Iterator[None]:
    try:
        yield
    except Image.DecompressionBombError:
        raise Unusable(f"its pixels are over the limit of {MAX_PIXELS:,}") from None
    except UnidentifiedImageError:
        raise Unusable("it cannot be decoded as an image") from None
    except _DAMAGE as error:
        if isinstance(error, UserError) or getattr(error, "errno", None):  # the storage failed
            raise
        raise Unusable(f"it cannot be decoded as an image ({error})") from None
