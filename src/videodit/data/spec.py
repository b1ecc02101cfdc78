"""The config's `data` section."""

from dataclasses import replace
from pathlib import Path
from typing import Annotated, Self

from pydantic import (
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveInt,
    StringConstraints,
    field_validator,
    model_validator,
)

from videodit.core.paths import absolute
from videodit.core.shapes import ClipShape, Geometry
from videodit.core.spec import Spec
from videodit.data.buckets import Buckets, Grid
from videodit.data.captions import Captions
from videodit.data.files import is_remote
from videodit.data.order import OrderName
from videodit.data.patterns import split_sources
from videodit.data.views import Crop, Views, Window

_Text = Annotated[str, StringConstraints(strip_whitespace=True, min_length=1)]


class BucketsSpec(Spec):
    """`data.buckets`: the sizes and lengths to train at, beside the main one."""

    sizes: tuple[tuple[PositiveInt, PositiveInt], ...]
    frames: tuple[PositiveInt, ...]
    auto: bool = False


class DataSpec(Spec):
    """The `data` section. `configs/hydra/data` explains each key."""

    train: tuple[str, ...] | None
    val: tuple[str, ...] | None
    weights: tuple[NonNegativeFloat, ...] | None
    sizes: tuple[tuple[PositiveInt, PositiveInt] | None, ...] | None = None
    synthetic: NonNegativeInt = 0
    demo_clips: int = Field(default=1, ge=1, le=6)

    video_column: str | None
    caption_column: str | None
    root: Path | None
    allow_empty_captions: bool
    trigger: _Text | None = None
    default_caption: _Text | None = None
    max_skip_share: float = Field(ge=0, le=1)
    latents_normalized: bool | None

    batch_size: PositiveInt
    global_batch_size: PositiveInt | None

    frames: PositiveInt
    height: PositiveInt
    width: PositiveInt
    fps: float = Field(gt=0, le=1000)
    buckets: BucketsSpec
    crop: Crop
    flip: bool
    window: Window
    caption_dropout: float = Field(default=0.0, ge=0, le=1)

    order: OrderName
    shuffle_buffer: PositiveInt
    repeat_batch: bool
    num_workers: NonNegativeInt
    keep_encoded: NonNegativeInt
    offload_text_encoder: bool = False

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
        if self.demo_clips > 1 and (self.train or self.synthetic):
            raise ValueError("data.demo_clips is for the demo's data: remove it")
        for_files = self.train or self.buckets.sizes or self.buckets.frames or self.views != Views()
        if self.synthetic and (for_files or self.buckets.auto):
            raise ValueError(
                "data=synthetic makes latents of one size: remove data.train, data.buckets, "
                "data.crop, data.flip and data.window"
            )
        return self
