"""Bringing HDR, wide-gamut and profiled pictures to the sRGB that models were trained on."""

import io
from collections.abc import Sequence
from functools import cache, lru_cache

import av
import numpy as np
from PIL import Image, ImageCms, ImageFilter

Filter = tuple[str, str]
"""A filter's name, and its options."""


def filter_graph(like: av.VideoFrame, filters: Sequence[Filter]) -> av.filter.Graph:
    """Return a chain of filters for frames of the size, format and colours of this one."""
    graph = av.filter.Graph()
    source = graph.add(
        "buffer",
        f"video_size={like.width}x{like.height}:pix_fmt={like.format.name}:time_base=1/1000:"
        f"pixel_aspect=1/1:colorspace={like.colorspace}:range={like.color_range}",
    )
    chain = [graph.add(name, options) for name, options in filters]
    graph.link_nodes(source, *chain, graph.add("buffersink")).configure()
    return graph


# Transfer functions and primaries are numbered as in H.273.
_PQ, _HLG = 16, 18
_BT2020, _DISPLAY_P3 = 9, 12
_TO_BT709 = {
    _BT2020: [[1.6605, -0.5876, -0.0729], [-0.1246, 1.1329, -0.0083], [-0.0182, -0.1006, 1.1188]],
    _DISPLAY_P3: [[1.2249, -0.2249, 0.0], [-0.0421, 1.0421, 0.0], [-0.0196, -0.0786, 1.0982]],
}
_GAMMA = 2.4
_WHITE_NITS, _PEAK_NITS = 203, 1000
"""HDR's diffuse white, by BT.2408, and the brightest highlight that keeps any detail."""
_KNEE = 0.5
"""Light below this share of diffuse white is left as it is, and the rest is compressed."""
_LATTICE = 49


def needs_mapping(primaries: int, transfer: int) -> bool:
    return transfer in (_PQ, _HLG) or primaries in _TO_BT709


def mapped_to_srgb(image: Image.Image, primaries: int, transfer: int) -> Image.Image:
    """Return an RGB picture in sRGB's gamut, and tone-mapped if it is HDR."""
    return (
        image.filter(_table(primaries, transfer)) if needs_mapping(primaries, transfer) else image
    )


@lru_cache(16)
def profile_transform(profile: bytes | None, mode: str) -> ImageCms.ImageCmsTransform | None:
    """Return the way from an ICC profile to sRGB. A viewer ignores one that it cannot use."""
    if not profile:
        return None
    try:
        own = ImageCms.ImageCmsProfile(io.BytesIO(profile))
        transform = ImageCms.buildTransform(own, ImageCms.createProfile("sRGB"), mode, "RGB")
    except (OSError, ImageCms.PyCMSError):
        return None
    # One of the many copies of sRGB would only add rounding, whatever it calls itself.
    probe = Image.fromarray(np.indices([6] * 3).T.reshape(1, -1, 3).astype(np.uint8) * 51)
    moved = np.asarray(transform.apply(probe.convert(mode)), int) - probe.convert(mode).convert(
        "RGB"
    )
    return transform if np.abs(moved).max() > 1 else None


@cache
def _table(primaries: int, transfer: int) -> ImageFilter.Color3DLUT:
    """Work the mapping out once, on a lattice of colours in which red changes fastest."""
    signal = np.indices([_LATTICE] * 3).T.reshape(_LATTICE, -1, 3) / (_LATTICE - 1)
    # For HDR, this is the light that BT.2100 has a display of 1,000 nits give.
    if transfer == _PQ:
        power = signal ** (1 / 78.84375)
        nits = 1e4 * ((power - 0.8359375).clip(0) / (18.8515625 - 18.6875 * power)) ** (8192 / 1305)
    elif transfer == _HLG:
        bright = (np.exp((signal - 0.55991073) / 0.17883277) + 0.28466892) / 12
        scene = np.where(signal <= 0.5, signal**2 / 3, bright)
        nits = _PEAK_NITS * scene * (scene @ [0.2627, 0.678, 0.0593])[..., None] ** 0.2
    is_hdr = transfer in (_PQ, _HLG)
    light = nits / _WHITE_NITS if is_hdr else signal**_GAMMA
    light = (light @ np.transpose(_TO_BT709.get(primaries, np.eye(3)))).clip(0).astype(np.float32)
    if is_hdr:
        frame = av.VideoFrame.from_ndarray(light, format="gbrpf32le")
        curve = f"mobius:param={_KNEE}:peak={_PEAK_NITS / _WHITE_NITS}:desat=0"
        (graph := filter_graph(frame, [("tonemap", curve)])).vpush(frame)
        light = graph.vpull().to_ndarray()
    return ImageFilter.Color3DLUT(_LATTICE, light.clip(0, 1).reshape(-1) ** (1 / _GAMMA))
