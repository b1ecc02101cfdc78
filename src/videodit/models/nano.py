"""A codec and encoders that are formulas, so that the `nano` variants need no download."""

import functools
import math
import re

import torch
from torch import Tensor
from torch.nn import functional as F

from videodit.core.batch import Conditions, to_model_range
from videodit.core.device import to_device
from videodit.core.seeding import generator
from videodit.core.shapes import LatentFormat

CHANNELS = 40
FRAMES_PER_LATENT = 4
PIXELS_PER_LATENT = 8
TEXT_TOKENS = 16
TEXT_WIDTH = 64
IMAGE_TOKENS, IMAGE_WIDTH = 16, 48
FORMAT = LatentFormat(CHANNELS, FRAMES_PER_LATENT, PIXELS_PER_LATENT, TEXT_TOKENS, TEXT_WIDTH)
REVISION = "nano-1"
"""The encoders' id, which encoded tars record. Change it whenever a formula changes."""


class CosineCodec:
    """A `Codec` that keeps, for each patch, the frequency bands where video has most energy.

    Like a real VAE it is causal: the first frame is encoded alone, as a still. The spatial bands
    are cut from a DCT of the whole frame, so what is lost shows as blur and not as block edges.
    """

    def __init__(self, latents: LatentFormat = FORMAT) -> None:
        self._frames, self._side = patch = latents.frames_per_latent, latents.pixels_per_latent
        # Its own cache: one that outlived `videodit plan` would hold fake tensors.
        self._bases = functools.lru_cache(maxsize=8)(functools.partial(_bases, *patch))
        self._still, self._moving = (
            _strongest_bands(latents.channels, *patch, m) for m in (0, 0.5)
        )

    def encode(self, video: Tensor) -> Tensor:
        first = video[:, :, :1].expand(-1, -1, self._frames - 1, -1, -1)
        video, frames, side = torch.cat([first, video], dim=2), self._frames, self._side
        # The transform is orthogonal but for a gain, by which band 0 follows the mean grey.
        colours, times, rows, columns = self._bases(*video.shape[3:], video.device)
        x = torch.einsum("dc,bcthw->bdthw", colours, rows @ video @ columns.T)
        x = x.unflatten(4, (side, -1)).unflatten(3, (side, -1))
        x = torch.einsum("kj,bctjuhvw->bckuvthw", times, x.unflatten(2, (-1, frames)))
        bands = x.flatten(1, 4) / (math.sqrt(frames) * side)  # [B, bands, t, h, w]
        parts = [(self._still, bands[:, :, :1]), (self._moving, bands[:, :, 1:])]
        here = functools.partial(to_device, device=video.device)
        scaled = [part[:, here(kept)] / here(std).to(part) for (kept, std), part in parts]
        return torch.cat(scaled, dim=2)

    def decode(self, latents: Tensor, tiled: bool = False) -> Tensor:
        count = 3 * self._frames * self._side**2
        bands = latents.new_zeros(len(latents), count, *latents.shape[2:])
        for (kept, std), span in [(self._still, slice(0, 1)), (self._moving, slice(1, None))]:
            bands[:, kept, span] = latents[:, :, span] * std.to(latents)
        frames, side = self._frames, self._side
        colours, times, rows, columns = self._bases(
            *(side * n for n in latents.shape[3:]), latents.device
        )
        x = (bands * (math.sqrt(frames) * side)).unflatten(1, (3, frames, side, side))
        x = torch.einsum("kj,bckuvthw->bctjuhvw", times, x)
        x = x.flatten(6, 7).flatten(4, 5).flatten(2, 3)
        video = rows.T @ torch.einsum("dc,bdthw->bcthw", colours, x) @ columns
        return video[:, :, self._frames - 1 :].clamp(-1, 1)


class HashedText:
    """A `TextEncoder` that gives each word a fixed random vector, in a `text` of [1, 16, 64].

    Unused rows are zeros. Words beyond the last row wrap around and add up.
    """

    def __init__(self, device: torch.device) -> None:
        self._device = device

    def encode(self, caption: str) -> Conditions:
        text = torch.zeros(1, TEXT_TOKENS, TEXT_WIDTH)
        for position, word in enumerate(re.findall(r"\w+", caption.lower())):
            text[0, position % TEXT_TOKENS] += torch.randn(TEXT_WIDTH, generator=generator(word))
        return {"text": to_device(text, self._device)}


class Thumbnail:
    """An `ImageEncoder` in place of CLIP: the picture at 16x16 pixels, a token for each 4x4."""

    def __init__(self, device: torch.device) -> None:
        self._device = device

    def encode(self, picture: Tensor) -> Tensor:
        small = F.adaptive_avg_pool2d(to_model_range(picture[None])[:, :, 0], 16)
        return to_device(F.unfold(small, 4, stride=4).transpose(1, 2), self._device)


def _strongest_bands(count: int, frames: int, side: int, motion: float) -> tuple[Tensor, Tensor]:
    """Return the kept bands' numbers [C] and their expected standard deviations [C, 1, 1, 1].

    The model of video is the usual one, and the same for every clip: amplitude falls with spatial
    and temporal frequency, and colour varies less than brightness.
    """
    sizes = (3, frames, side, side)
    colour, time, row, column = torch.meshgrid(
        *(torch.arange(size, dtype=torch.float64) for size in sizes), indexing="ij"
    )
    frequency = (row**2 + column**2).sqrt()
    temporal = motion / time.clamp(min=1) ** 0.8 * (frequency + 0.05).clamp(max=1) ** 0.35
    chroma = 0.4 * 0.6 ** (colour - 1) * 0.5 ** time.clamp(max=1) / (1 + frequency) ** 0.3
    std = 0.7 / (1 + 4 * frequency) ** 1.2
    std = (std * temporal.where(time > 0, 1) * chroma.where(colour > 0, 1)).flatten().float()
    kept = std.argsort(descending=True, stable=True)[:count]
    return kept, std[kept].view(-1, 1, 1, 1)


def _bases(frames: int, side: int, height: int, width: int, device: torch.device) -> list[Tensor]:
    matrices = _dct(3), _dct(frames), _subbands(height, side), _subbands(width, side)
    return [matrix.to(device, torch.float32) for matrix in matrices]


def _subbands(size: int, count: int) -> Tensor:
    """Split a line's spectrum into bands, and turn each back into a line that much shorter."""
    bands, back = _dct(size).chunk(count), _dct(size // count).T
    # Decimation mirrors the odd bands.
    return torch.cat([back @ (band.flip(0) if n % 2 else band) for n, band in enumerate(bands)])


def _dct(size: int) -> Tensor:
    """Return the orthonormal DCT-II matrix, which has a row for each frequency."""
    n = torch.arange(size, dtype=torch.float64)
    matrix = torch.cos(math.pi / size * n[:, None] * (n + 0.5)) * math.sqrt(2 / size)
    matrix[0] /= math.sqrt(2)
    return matrix
