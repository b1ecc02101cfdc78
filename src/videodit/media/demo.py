"""The demo's clip, drawn from formulas at any size: a balloon over a mountain lake at sunset.

Positions are in picture heights, with x = 0 in the middle and y = 0 at the top. Time is in seconds.
"""

from itertools import permutations

import numpy as np
import torch
from torch import Tensor

from videodit.core.batch import Sound
from videodit.core.console import with_progress
from videodit.core.seeding import uniform
from videodit.core.shapes import ClipShape

CAPTION = "A striped hot-air balloon drifts over a rippling mountain lake at sunset."
REVISION = 1  # part of the cached file's name: raise it when the picture changes

Array = np.ndarray
Colour = tuple[float, float, float]

_SHORE = 0.72
_LATTICE = np.array([uniform("demo", n) for n in range(64 * 64)], np.float32).reshape(64, 64)
# Mean height of the crest, its relief, speed and colour, from far to near.
_RIDGES = [
    (0.48, 0.30, 0.02, (0.55, 0.42, 0.62)),
    (0.58, 0.24, 0.05, (0.28, 0.27, 0.48)),
    (0.67, 0.12, 0.10, (0.10, 0.26, 0.24)),
]
_STRIPES = np.array([(0.90, 0.16, 0.18), (1.0, 0.82, 0.25), (0.98, 0.96, 0.90), (0.10, 0.55, 0.70)])


def draw_demo(shape: ClipShape) -> Tensor:
    """Draw the clip as [T, H, W, 3], uint8 RGB."""
    pixel = 1 / shape.height
    rows, columns = np.indices((shape.height, shape.width), dtype=np.float32) + 0.5
    x, y = (columns - shape.width / 2) * pixel, rows * pixel
    numbers = with_progress(range(shape.frames), shape.frames, "Drawing the demo's clip")
    frames = (_frame(x, y, n / shape.fps, pixel) for n in numbers)
    return torch.from_numpy(np.stack([(f.clip(0, 1) * 255).round().astype("u1") for f in frames]))


def variation(clip: Tensor, number: int) -> Tensor:
    """Return one of six variations: each permutes the colours, and the odd ones are mirrored."""
    recoloured = clip[..., list(permutations(range(3)))[number]]
    return recoloured.flip(2) if number % 2 else recoloured


def play_demo(seconds: float, rate: int = 48_000) -> Sound:
    """Synthesize a chime that climbs a major chord, with four notes a second."""
    time = torch.arange(round(seconds * rate), dtype=torch.float64) / rate
    pitch, age = torch.tensor([440.0, 550, 660, 880])[(time * 4).long() % 4], time % 0.25
    note = sum(torch.sin(2 * torch.pi * n * pitch * age) / n**2 for n in (1, 2, 3))
    loudness = 0.3 * (age * 200).clamp(max=1) * ((0.25 - age) * 50).clamp(max=1) * (-6 * age).exp()
    return Sound((note * loudness).float().expand(2, -1), rate)


def sketch(picture: Tensor) -> Tensor:
    """Return a picture's edges in black on white. Both are [H, W, 3] uint8."""
    down, across = torch.gradient(picture.float(), dim=(0, 1))
    ink = (down.hypot(across).mean(dim=2, keepdim=True) * len(picture) / 12).clamp(max=255)
    return (255 - ink).to(torch.uint8).expand(-1, -1, 3)


def _frame(x: Array, y: Array, time: float, pixel: float) -> Array:
    # Below the shore, look up the scene at the mirrored place, displaced by ripples.
    depth = np.maximum(y - _SHORE, 0)
    ripple = _noise(x * 7 + time, np.sqrt(depth) * 46 - time * 3, octaves=2) - 0.5
    x = x + ripple * depth * 0.3
    y = np.where(depth > 0, _SHORE - depth * 2.2 + ripple * depth * 0.5, y)

    sky = _paint(np.array([0.16, 0.30, 0.62]), (0.92, 0.52, 0.52), y / 0.34)
    sky = _paint(sky, (1.0, 0.80, 0.42), (y - 0.26) / 0.22)
    from_sun = np.hypot(x - 0.24, y - 0.33)
    sky = _paint(sky, (1.0, 0.97, 0.80), np.exp(-(from_sun - 0.055) * 16))
    cloud = _noise(x * 4 + time * 0.25 + 9, y * 15, octaves=4)
    picture = _paint(sky, (1.0, 0.86, 0.80), (cloud - 0.52) * 3.5)
    for layer, (height, relief, speed, colour) in enumerate(_RIDGES):
        along = x + speed * time + 3 * layer
        crest = height + relief * (_noise(along * 4, np.zeros_like(y), octaves=4) - 0.5)
        rock = _noise(along * 22 + y * 9, y * 16, octaves=3)
        shade = 0.55 + 0.9 * rock + 0.5 * np.exp(-np.abs(y - crest) * 40)
        picture = _paint(picture, shade[..., None] * colour, (y - crest) / pixel + 0.5)
    picture = _balloon(picture, x, y, time, pixel)
    return _paint(picture, (0.10, 0.22, 0.38), (depth > 0) * (0.3 + 0.6 * ripple))


def _balloon(picture: Array, x: Array, y: Array, time: float, pixel: float) -> Array:
    radius = 0.135
    u = (x + 0.17 - 0.3 * np.sin(time * 0.55)) / radius
    v = (y - 0.27 + 0.06 * np.sin(time * 1.1)) / radius
    u = u + 0.06 * v * np.sin(time * 3)  # sway
    edge = radius / pixel

    ropes = np.minimum(0.02 - np.abs(np.abs(u) - 0.33 + 0.12 * v), 0.25 - np.abs(v - 1.4))
    picture = _paint(picture, (0.15, 0.10, 0.08), ropes * edge + 0.5)
    basket = np.minimum(0.17 - np.abs(u), 0.12 - np.abs(v - 1.68))
    picture = _paint(picture, (0.45, 0.25, 0.10), basket * edge + 0.5)

    half_width = np.where(v < 0.6, np.sqrt(np.maximum(1 - v * v, 1e-6)), 0.8 - (v - 0.6) * 0.85)
    across = np.clip(u / np.maximum(half_width, 1e-3), -1, 1)
    stripe = (np.arcsin(across) + time * 0.5) * 2.4
    whole = np.floor(stripe).astype(int)
    cloth = _paint(_STRIPES[(whole - 1) % 4], _STRIPES[whole % 4], (stripe - whole) * edge / 2.4)
    lit = cloth * (0.85 + 0.22 * across - 0.2 * across**2 - 0.08 * v)[..., None]
    inside = np.where(v < 0.6, 1 - np.hypot(u, v), np.minimum(half_width - np.abs(u), 1.28 - v))
    return _paint(picture, lit, inside * edge + 0.5)


def _paint(under: Array, over: Array | Colour, cover: Array) -> Array:
    return under + (np.asarray(over) - under) * cover.clip(0, 1)[..., None]


def _noise(x: Array, y: Array, octaves: int) -> Array:
    """Return smooth value noise in [0, 1]. Each octave is twice as fine and half as strong."""
    total = np.zeros_like(x)
    for octave in range(octaves):
        (i, a), (j, b) = (np.divmod(axis * 2**octave + 17 * octave, 1) for axis in (x, y))
        i, j, a, b = i.astype(int), j.astype(int), a * a * (3 - 2 * a), b * b * (3 - 2 * b)
        for di, dj in np.ndindex(2, 2):
            weight = (a if di else 1 - a) * (b if dj else 1 - b)
            total += _LATTICE[(i + di) & 63, (j + dj) & 63] * weight / 2**octave
    return total / (2 - 2.0 ** (1 - octaves))
