"""Decoding stills, animations and zipped folders of frames, with Pillow and any pillow-heif."""

import io
import warnings
import zipfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from importlib import import_module
from importlib.util import find_spec
from itertools import count
from typing import IO, BinaryIO

import numpy as np
from PIL import ExifTags, Image, ImageOps, UnidentifiedImageError
from PIL.ImageCms import ImageCmsTransform

from videodit.core.errors import Unusable, UserError
from videodit.core.imports import require
from videodit.core.limits import MAX_PIXELS, MAX_TENSOR_BYTES
from videodit.media.colour import mapped_to_srgb, needs_mapping, profile_transform
from videodit.media.frames import Frame, MediaInfo, View, check_pixels, cover, flatten_alpha

# Named, because some of Pillow's other formats run outside programs.
_FORMATS = ["PNG", "JPEG", "GIF", "WEBP", "BMP", "TIFF", "AVIF"]
_HEIF_BRANDS = (b"heic", b"heix", b"heim", b"heis", b"mif1")  # a sequence is FFmpeg's to read
_ANIMATED = ("PNG", "GIF", "WEBP", "AVIF")  # the further pictures of a JPEG or TIFF are not frames
_MOST_CROPPED = 16  # frames' worth of a scaled picture
_STRIP_PIXELS = 2**20
_DAMAGE = (OSError, ValueError, SyntaxError, EOFError, zipfile.BadZipFile)

# Pillow warns from 89 million pixels on; `check_pixels` is the limit here.
warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning, module="PIL")
if _READS_HEIF := find_spec("pillow_heif") is not None:
    import_module("pillow_heif").register_heif_opener()


def is_image(head: bytes) -> bool:
    starts = (b"\x89PNG", b"\xff\xd8\xff", b"GIF8", b"BM", b"II*\0", b"MM\0*")
    is_heif = head[4:8] == b"ftyp" and head[8:12].startswith((b"avi", *_HEIF_BRANDS))
    return head.startswith(starts) or head[8:12] == b"WEBP" or is_heif


def is_frame_folder(head: bytes) -> bool:
    return head.startswith(b"PK\3\4")


def probe_image(file: IO[bytes]) -> MediaInfo:
    with _open(file) as image:
        image.load()  # a PNG's orientation may follow its pixels
        is_turned = image.getexif().get(ExifTags.Base.Orientation) in (5, 6, 7, 8)
        width, height = image.size[::-1] if is_turned else image.size
        _check_mode(image)
        special = image.format == "HEIF" or _first_frame(image) or _profile_of(image)
        delays = [delay for _, delay in _sequence(image)]
    seconds = sum(delays) if len(delays) > 1 else None
    return MediaInfo(width, height, len(delays), seconds, False, bool(special))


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
    return MediaInfo(first.width, first.height, len(frames), None, special=first.special)


def folder_frames(
    file: BinaryIO, height: int, width: int, view: View, fps: float
) -> Iterator[Frame]:
    """Yield a folder's pictures, which have no times of their own, one for each tick of `fps`."""

    def render(member: zipfile.ZipInfo) -> np.ndarray:
        with _damage_as_unusable(), _open(_unzip(archive, member)) as image:
            return _fit(image, height, width, view)

    with _damage_as_unusable():
        archive = zipfile.ZipFile(file)  # left open: the last frame is rendered after this ends
    for number, member in enumerate(archive.infolist()):
        yield Frame(number / fps, (number + 1) / fps, partial(render, member))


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
    is_animated = image.format in _ANIMATED and getattr(image, "is_animated", False)
    for number in count(_first_frame(image)) if is_animated else [image.tell()]:
        try:
            image.seek(number)
        except EOFError:
            return
        image.load()  # WebP's delay is known only now
        delay = image.info.get("duration") or 0
        yield image, (delay if delay > 10 else 100) / 1000  # as browsers treat the shortest


def _first_frame(image: Image.Image) -> int:
    """Return 1 for an APNG that begins with a picture for viewers which cannot animate."""
    return int(bool(getattr(image, "default_image", False)))


def _fit(image: Image.Image, height: int, width: int, view: View) -> np.ndarray:
    """Return a picture upright, in sRGB and at the wanted size. It may change `image`."""
    ImageOps.exif_transpose(image, in_place=True)
    _check_mode(image)
    profile, tags = _profile_of(image), image.info.get("nclx_profile") or {}
    colours = tags.get("color_primaries", 0), tags.get("transfer_characteristics", 0)
    is_plain = image.mode == "RGB" and not image.has_transparency_data
    if is_plain and not profile and not needs_mapping(*colours):
        return _resize(image, height, width, view)
    rgb, rows = Image.new("RGB", image.size), max(1, _STRIP_PIXELS // image.width)
    for top in range(0, image.height, rows):
        strip = image.crop((0, top, image.width, min(top + rows, image.height)))
        if strip.mode.startswith("I"):  # Pillow would clip 16-bit grey instead of scaling it
            strip = Image.fromarray(
                (np.asarray(strip).clip(0, 65535) / 257).round().astype(np.uint8)
            )
        alpha = None
        if strip.has_transparency_data:
            strip = strip.convert("RGBA")
            alpha = strip.getchannel("A")
        if profile:
            strip = profile.apply(strip.convert(profile.input_mode))
        else:
            strip = mapped_to_srgb(strip.convert("RGB"), *colours)
        if alpha is not None:
            strip = Image.fromarray(
                flatten_alpha(np.dstack([np.asarray(strip), np.asarray(alpha)]))
            )
        rgb.paste(strip, (0, top))
    return _resize(rgb, height, width, view)


def _profile_of(image: Image.Image) -> ImageCmsTransform | None:
    mode = "CMYK" if image.mode == "CMYK" else "L" if image.mode[0] in "1LI" else "RGB"
    return profile_transform(image.info.get("icc_profile"), mode)


def _check_mode(image: Image.Image) -> None:
    if image.mode == "F":
        raise Unusable("its pixels are floating-point, with no known range")


def _unzip(archive: zipfile.ZipFile, member: zipfile.ZipInfo) -> IO[bytes]:
    if member.file_size > MAX_TENSOR_BYTES:
        raise Unusable(f"its frame {member.filename} is over the size limit")
    return io.BytesIO(archive.read(member))


@contextmanager
def _open(file: IO[bytes]) -> Iterator[Image.Image]:
    start = file.tell()
    head, _ = file.read(32), file.seek(start)
    if head[4:8] == b"ftyp" and head[8:12] in _HEIF_BRANDS and b"avif" not in head:
        require("pillow_heif", extra="heif", needed_for="a HEIC or HEIF picture")
    formats = [*_FORMATS, *["HEIF"] * _READS_HEIF]
    with _damage_as_unusable(), Image.open(file, formats=formats) as image:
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
