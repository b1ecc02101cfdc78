"""The size of a clip, and the sizes that a model accepts."""

from dataclasses import dataclass

from videodit.core.errors import UserError


@dataclass(frozen=True)
class ClipShape:
    frames: int
    height: int
    width: int
    fps: float

    def __str__(self) -> str:
        return f"{self.frames}x{self.height}x{self.width} at {self.fps:g} fps"


@dataclass(frozen=True)
class Geometry:
    """How a model turns pixels into tokens. The first frame always has tokens of its own."""

    model: str
    frames_per_token: int
    pixels_per_token: int
    max_tokens_per_axis: int

    def grid(self, shape: ClipShape) -> tuple[int, int, int]:
        """Tokens along time, height and width."""
        return (
            (shape.frames - 1) // self.frames_per_token + 1,
            shape.height // self.pixels_per_token,
            shape.width // self.pixels_per_token,
        )

    def check(self, shape: ClipShape) -> None:
        """Refuse a size that the codec would crop silently, naming the nearest that fit."""
        side = self.pixels_per_token
        axes = [
            ("frames", shape.frames, self.frames_per_token, 1, f"{self.frames_per_token}n+1"),
            ("height", shape.height, side, side, f"a multiple of {side}"),
            ("width", shape.width, side, side, f"a multiple of {side}"),
        ]
        for key, size, stride, smallest, rule in axes:
            below = size - (size - smallest) % stride
            largest = smallest + (self.max_tokens_per_axis - 1) * stride
            if below != size:
                nearest = " or ".join(str(n) for n in (below, below + stride) if n > 0)
                raise UserError(
                    f"data.{key}={size} does not fit {self.model}, which needs {rule}: "
                    f"use {nearest}"
                )
            if size > largest:
                raise UserError(
                    f"data.{key}={size} is beyond this model's position table: "
                    f"use at most {largest}"
                )
