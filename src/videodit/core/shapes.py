"""The size of a clip, and the sizes that a model accepts."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal

from videodit.core.errors import Unusable, UserError

if TYPE_CHECKING:
    from torch import Tensor


@dataclass(frozen=True, order=True)
class ClipShape:
    """The size of a clip in frames and pixels, and its frame rate."""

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
    """The tensors of a model's audio branch. Its latents are [tokens, channels]."""

    rate: int
    """The sample rate that its codec takes."""
    tokens_per_second: float
    channels: int
    text_width: int
    """The width of `audio_text`."""

    def latent_shape(self, shape: ClipShape) -> tuple[int, int]:
        """Return the tokens and channels of one clip's audio latents."""
        return max(1, round(shape.seconds * self.tokens_per_second)), self.channels


@dataclass(frozen=True)
class TextTensor:
    """One tensor that a text encoder returns, such as a second embedding or a padding mask."""

    name: str
    """Its key in `Conditions`."""
    shape: tuple[int, ...]
    """Its shape without the batch axis, which is the same for every caption."""
    dtype: Literal["float32", "bool", "int64"] = "float32"
    """The dtype in which the model gets it. Synthetic data has ones unless it is a float."""


@dataclass(frozen=True)
class LatentFormat:
    """The shapes of the tensors that a model's encoders make.

    Latents are [channels, t, h, w], and the first frame has a latent frame of its own. The main
    text embedding, `text`, is [text_tokens, text_width].
    """

    channels: int
    frames_per_latent: int
    pixels_per_latent: int
    text_tokens: int
    text_width: int
    mean: tuple[float, ...] | None = None
    std: tuple[float, ...] | None = None
    """Each channel's mean and deviation before normalising, where the codec has such a stage."""
    sound: SoundFormat | None = None
    extra_text: tuple[TextTensor, ...] = ()
    """What the text encoder returns beside `text` and `audio_text`."""

    @property
    def text_tensors(self) -> tuple[TextTensor, ...]:
        """All the tensors that stand for a caption, beginning with `text`."""
        tensors = [TextTensor("text", (self.text_tokens, self.text_width))]
        if self.sound:
            tensors.append(TextTensor("audio_text", (self.text_tokens, self.sound.text_width)))
        return (*tensors, *self.extra_text)

    def latent_shape(self, shape: ClipShape) -> tuple[int, int, int, int]:
        """Return the [C, t, h, w] of one clip's latents."""
        frames, side = (shape.frames - 1) // self.frames_per_latent + 1, self.pixels_per_latent
        return self.channels, frames, shape.height // side, shape.width // side

    def clip_shape(self, latents: Sequence[int], text: Sequence[int], fps: float) -> ClipShape:
        """Return the clip size of another trainer's latents. Raise Unusable if they do not suit."""
        if self.extra_text:
            raise Unusable(
                f"it has one text embedding, and this model also takes {self.extra_text[0].name}: "
                "train on the videos, or on what `videodit encode` makes of them"
            )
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
        """Turn a VAE's raw latents [..., C, t, h, w] into those that the model takes."""
        mean, std = self._statistics(latents)
        return (latents - mean) / std

    def denormalise(self, latents: Tensor) -> Tensor:
        """Undo `normalise`."""
        mean, std = self._statistics(latents)
        return latents * std + mean

    def _statistics(self, like: Tensor) -> list[Tensor]:
        return [like.new_tensor(values).view(-1, 1, 1, 1) for values in (self.mean, self.std)]


@dataclass(frozen=True)
class Geometry:
    """How a model turns pixels into tokens. The first frame always has tokens of its own."""

    model: str
    """The model's name in messages."""
    latents: LatentFormat
    frames_per_token: int
    pixels_per_token: int
    max_tokens_per_axis: int | None = None
    min_tokens_per_side: int = 1

    def grid(self, shape: ClipShape) -> tuple[int, int, int]:
        """Return the numbers of tokens along time, height and width."""
        return (
            (shape.frames - 1) // self.frames_per_token + 1,
            shape.height // self.pixels_per_token,
            shape.width // self.pixels_per_token,
        )

    def tokens(self, shape: ClipShape) -> int:
        """Return the number of video tokens in one clip."""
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
