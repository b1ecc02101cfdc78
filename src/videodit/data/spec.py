"""The config's `data` section."""

from dataclasses import replace
from pathlib import Path
from typing import Annotated, Literal, Self

from pydantic import (
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveInt,
    StringConstraints,
    ValidationInfo,
    field_validator,
    model_validator,
)

from videodit.core.shapes import ClipShape, Geometry
from videodit.core.spec import Spec
from videodit.data.buckets import Buckets, Grid
from videodit.data.captions import Captions
from videodit.data.order import Crop, OrderName, Views, Window
from videodit.files.paths import absolute, exists
from videodit.files.read import is_remote

MOST_HELD_OUT = 500

_Text = Annotated[str, StringConstraints(strip_whitespace=True, min_length=1)]


class BucketsSpec(Spec):
    """`data.buckets`: the sizes and lengths to train at, beside the main one."""

    sizes: tuple[tuple[PositiveInt, PositiveInt], ...]
    frames: tuple[PositiveInt, ...]
    auto: bool


class DataSpec(Spec):
    """The `data` section. `configs/hydra/data` explains each key."""

    train: tuple[str, ...] | None
    val: tuple[str, ...] | None
    hold_out: Annotated[int, Field(ge=0, le=MOST_HELD_OUT)] | Literal["auto"]
    weights: tuple[NonNegativeFloat, ...] | None
    sizes: tuple[tuple[PositiveInt, PositiveInt] | None, ...] | None
    synthetic: NonNegativeInt = 0
    demo_clips: Annotated[int, Field(ge=0, le=6)] | None
    """Always 0 beside other data, so that a copy without `train` never means the demo."""

    video_column: str | None
    caption_column: str | None
    root: Path | None
    allow_empty_captions: bool | None
    trigger: _Text | None
    default_caption: _Text | None
    max_skip_share: float = Field(ge=0, le=1)
    allow_stale: bool
    latents_normalized: bool | None

    batch_size: PositiveInt
    global_batch_size: PositiveInt | None
    batch_tokens: PositiveInt | None = None

    frames: PositiveInt
    height: PositiveInt
    width: PositiveInt
    fps: float = Field(gt=0, le=1000)
    buckets: BucketsSpec
    crop: Crop
    flip: bool
    window: Window
    overlap: bool
    caption_dropout: float = Field(ge=0, le=1)

    order: OrderName
    shuffle_buffer: PositiveInt
    repeat_batch: bool
    num_workers: NonNegativeInt
    keep_encoded: NonNegativeInt | Literal["auto"]
    offload_text_encoder: bool

    @property
    def shape(self) -> ClipShape:
        return ClipShape(self.frames, self.height, self.width, self.fps)

    @property
    def all_buckets(self) -> Buckets:
        sizes = dict.fromkeys([(self.height, self.width), *self.buckets.sizes])
        return Buckets(
            tuple(sizes), tuple(dict.fromkeys([self.frames, *self.buckets.frames])), self.fps
        )

    def buckets_of(self, source: int | None, geometry: Geometry) -> Buckets:
        """Return the buckets of one source of `data.train`, by its number, or else those of any."""
        size = self.sizes[source] if self.sizes and source is not None else None
        if self.buckets.auto:
            shape = ClipShape(self.frames, *(size or (self.height, self.width)), self.fps)
            return Buckets.auto(shape, Grid.of(geometry))
        return replace(self.all_buckets, sizes=(size,)) if size else self.all_buckets

    @property
    def captions(self) -> Captions:
        return Captions(self.trigger, self.default_caption)

    @property
    def views(self) -> Views:
        return Views(self.crop, self.window, self.flip)

    def check_shapes(self, geometry: Geometry) -> None:
        geometry.check(self.shape)
        for frames in self.all_buckets.lengths:
            for size in self.all_buckets.sizes:
                geometry.check(ClipShape(frames, *size, self.fps), "in data.buckets, ")
        for size in filter(None, self.sizes or ()):
            geometry.check(ClipShape(1, *size, self.fps), "in data.sizes, ")

    @field_validator("train", "val", mode="before")
    @classmethod
    def _sources(cls, value: object) -> list[str] | None:
        if value is None:
            return None
        sources = value if isinstance(value, list | tuple) else split_sources(str(value))
        if not sources or not all(sources):
            raise ValueError("is empty: give a video, a folder, a metadata file or shard patterns")
        return [source if is_remote(source) else absolute(source) for source in map(str, sources)]

    @field_validator("demo_clips")
    @classmethod
    def _only_without_other_data(cls, count: int | None, info: ValidationInfo) -> int | None:
        if info.data.get("train") is None and not info.data.get("synthetic"):
            return count
        if count and count > 1:
            raise ValueError("is for the demo's data: remove it")
        return 0

    @field_validator("hold_out", "keep_encoded", mode="before")
    @classmethod
    def _count_or_auto(cls, value: object) -> object:
        if value != "auto" and not (type(value) is int and value >= 0):
            raise ValueError("should be auto, or a whole number from 0 up")
        return value

    @field_validator("root", mode="before")
    @classmethod
    def _absolute(cls, root: object) -> str | None:
        return None if root is None else absolute(str(root))

    @field_validator("crop", "window", mode="before")
    @classmethod
    def _either_spelling(cls, value: object) -> object:
        return "center" if value == "centre" else value

    @model_validator(mode="after")
    def _keys_agree(self) -> Self:
        sources = len(self.train) if self.train else 1
        for noun, each in {"weight": self.weights, "size": self.sizes}.items():
            if each is not None and len(each) != sources:
                raise ValueError(
                    f"data.{noun}s has {len(each)} entries and data.train has {sources}: "
                    f"give one {noun} for each comma-separated source"
                )
        if self.buckets.auto and (self.buckets.sizes or self.buckets.frames):
            raise ValueError("data.buckets.auto finds the sizes and frames: remove those lists")
        if self.synthetic and (keys := self.changed("sizes", "trigger", "default_caption")):
            raise ValueError(f"data=synthetic has no use for data.{keys[0]}: remove it")
        if self.weights is not None and not any(self.weights):
            raise ValueError("data.weights are all 0: make at least one positive")
        for_files = self.train or self.buckets.sizes or self.buckets.frames or self.views != Views()
        if self.synthetic and (for_files or self.buckets.auto):
            raise ValueError(
                "data=synthetic makes latents of one size: remove data.train, data.buckets, "
                "data.crop, data.flip and data.window"
            )
        return self


def split_sources(text: str) -> list[str]:
    """Split at the commas outside braces, unless the whole text names a file or folder."""
    if exists(text):
        return [text]
    sources, depth = [""], 0
    for character in text:
        depth += (character == "{") - (character == "}")
        if character == "," and depth == 0:
            sources.append("")
        else:
            sources[-1] += character
    return [source.strip() for source in sources if source.strip()]
