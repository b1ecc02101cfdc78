"""The size of a clip, and the sizes that a model accepts."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from videodit.core.errors import Unusable, UserError

if TYPE_CHECKING:
    from torch import Tensor


@dataclass(frozen=True, order=True)
class ClipShape:
    frames: int
    height: int
    width: int
    fps: float

    @property
    def seconds(self) -> float:
        return self.frames / self.fps

    def __str__(self) -> str:
        return f"{self.frames}x{self.height}x{self.width} at {self.fps:g} fps"


@dataclass(frozen=True)
class SoundFormat:
    """Of a model that makes sound. Its latents are [tokens, channels]."""

    rate: int
    """Samples a second that its codec takes."""
    tokens_per_second: float
    channels: int
    text_width: int

    def latent_shape(self, shape: ClipShape) -> tuple[int, int]:
        return max(1, round(shape.seconds * self.tokens_per_second)), self.channels


@dataclass(frozen=True)
class LatentFormat:
    """The tensors that a model's encoders make."""

    channels: int
    frames_per_latent: int
    pixels_per_latent: int
    text_tokens: int
    text_width: int
    mean: tuple[float, ...] | None = None
    std: tuple[float, ...] | None = None
    """Of each channel before it is normalised, where the codec has such a stage."""
    sound: SoundFormat | None = None

    def latent_shape(self, shape: ClipShape) -> tuple[int, int, int, int]:
        frames, side = (shape.frames - 1) // self.frames_per_latent + 1, self.pixels_per_latent
        return self.channels, frames, shape.height // side, shape.width // side

    def clip_shape(self, latents: Sequence[int], text: Sequence[int], fps: float) -> ClipShape:
        """The size that another trainer's latents stand for, if they suit this model."""
        if len(latents) != 4 or latents[0] != self.channels or not all(latents):
            raise Unusable(
                f"its latents have shape {list(latents)}, and this model takes "
                f"[{self.channels}, T, h, w]: check model.pretrained"
            )
        if len(text) != 2 or text[0] > self.text_tokens or text[1] != self.text_width:
            raise Unusable(
                f"its text embedding has shape {list(text)}, and this model takes up to "
                f"[{self.text_tokens}, {self.text_width}]: check model.pretrained"
            )
        frames, side = (latents[1] - 1) * self.frames_per_latent + 1, self.pixels_per_latent
        return ClipShape(frames, latents[2] * side, latents[3] * side, fps)

    def normalise(self, latents: Tensor) -> Tensor:
        """latents: [..., C, T, h, w]."""
        mean, std = self._statistics(latents)
        return (latents - mean) / std

    def denormalise(self, latents: Tensor) -> Tensor:
        mean, std = self._statistics(latents)
        return latents * std + mean

    def _statistics(self, like: Tensor) -> list[Tensor]:
        return [like.new_tensor(values).view(-1, 1, 1, 1) for values in (self.mean, self.std)]


@dataclass(frozen=True)
class Geometry:
    """How a model turns pixels into tokens. The first frame always has tokens of its own."""

    model: str
    latents: LatentFormat
    frames_per_token: int
    pixels_per_token: int
    max_tokens_per_axis: int | None = None
    min_tokens_per_side: int = 1

    def grid(self, shape: ClipShape) -> tuple[int, int, int]:
        """Tokens along time, height and width."""
        return (
            (shape.frames - 1) // self.frames_per_token + 1,
            shape.height // self.pixels_per_token,
            shape.width // self.pixels_per_token,
        )

    def tokens(self, shape: ClipShape) -> int:
        return math.prod(self.grid(shape))

    def check(self, shape: ClipShape, whose: str = "data.") -> None:
        """Refuse a size that the codec would crop silently, naming the nearest that fit."""
        side = self.pixels_per_token
        axes = [
            ("frames", shape.frames, self.frames_per_token, 1, f"{self.frames_per_token}n+1"),
            ("height", shape.height, side, side, f"a multiple of {side}"),
            ("width", shape.width, side, side, f"a multiple of {side}"),
        ]
        for key, size, stride, smallest, rule in axes:
            below = size - (size - smallest) % stride
            largest = smallest + ((self.max_tokens_per_axis or math.inf) - 1) * stride
            if key != "frames" and size < (least := side * self.min_tokens_per_side):
                raise UserError(
                    f"{whose}{key}={size} does not fit {self.model}, which needs {rule} and no "
                    f"less than {least}: use {least}"
                )
            if below != size:
                nearest = " or ".join(str(n) for n in (below, below + stride) if n > 0)
                raise UserError(
                    f"{whose}{key}={size} does not fit {self.model}, which needs {rule}: "
                    f"use {nearest}"
                )
            if size > largest:
                raise UserError(
                    f"{whose}{key}={size} is beyond this model's position table: "
                    f"use at most {largest}"
                )
