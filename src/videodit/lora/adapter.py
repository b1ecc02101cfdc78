"""The choices of the config's `adapter` group."""

from typing import Literal

from pydantic import Field, PositiveFloat, PositiveInt, field_validator, model_validator

from videodit.core.spec import Component, Pattern, Spec
from videodit.files.paths import absolute


class AdapterFile(Spec):
    """A LoRA file to load, given as a path or as a dict of these fields."""

    path: str
    scale: float = 1.0
    expert: str | None = None
    """Which of two experts it is for. If None, the file's keys or its name must say."""
    any_base: bool = False
    """Whether to apply it even to a model that lacks some of its layers, or its base's training."""

    @model_validator(mode="before")
    @classmethod
    def _path_alone(cls, given: object) -> object:
        return {"path": given} if isinstance(given, str) else given

    @field_validator("path")
    @classmethod
    def _absolute(cls, path: str) -> str:
        return absolute(path)


class Adapter(Component):
    """The base class of the `adapter` choices."""

    merge: tuple[AdapterFile, ...] = ()
    """Files that are added to the weights before training."""

    @field_validator("merge", "init_from", mode="before", check_fields=False)
    @classmethod
    def _one_or_several(cls, files: object) -> object:
        if files is None:
            return []
        return files if isinstance(files, list | tuple) else [files]


class NoAdapter(Adapter):
    """Trains the model's own weights: `adapter=none`."""

    target: str = Field(default="videodit.lora.NoAdapter", alias="_target_")


class LoRA(Adapter):
    """Trains a low-rank update, `alpha / rank * BA`, of frozen linears: `adapter=lora`."""

    rank: PositiveInt
    alpha: PositiveFloat | None
    """None is the rank, which makes the scale 1."""
    targets: Pattern | None
    """Matches the names of the blocks' linears to adapt. None is the family's choice."""
    also_train: Pattern | None
    """Matches the names of other parameters, which train whole."""
    init_from: tuple[AdapterFile, ...] = ()
    """Files to go on training, which take the first ranks."""
    base: Literal["auto", "fp8", "nvfp4", "int8"] = "auto"
    """How the frozen matrices are held. `auto` is the compute dtype."""
    rounding: Literal["auto", "after", "beside", "merged"] = "auto"
    """How it meets NVFP4. `auto` is `merged`, until `runs.settings.with_start` has chosen.

    `after` trains dense, and an export calibrates. `beside` trains unmerged, beside a calibrated
    model's fixed codes. `merged` rounds `W + BA` in every pass.
    """

    @property
    def scale(self) -> float:
        """The factor on `BA`: alpha over the rank."""
        return (self.alpha or self.rank) / self.rank
