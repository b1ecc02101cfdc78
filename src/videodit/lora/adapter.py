"""The choices of `adapter`."""

from typing import Literal

from pydantic import Field, PositiveFloat, PositiveInt, field_validator, model_validator

from videodit.core.paths import absolute
from videodit.core.spec import Component, Pattern, Spec


class AdapterFile(Spec):
    path: str
    scale: float = 1.0
    expert: str | None = None
    """None goes by the file's name."""

    @model_validator(mode="before")
    @classmethod
    def _path_alone(cls, given: object) -> object:
        return {"path": given} if isinstance(given, str) else given

    @field_validator("path")
    @classmethod
    def _absolute(cls, path: str) -> str:
        return absolute(path)


class Adapter(Component):
    merge: tuple[AdapterFile, ...] = ()

    @field_validator("merge", "init_from", mode="before", check_fields=False)
    @classmethod
    def _one_or_several(cls, files: object) -> object:
        return files if isinstance(files, list | tuple) else [] if files is None else [files]


class NoAdapter(Adapter):
    target: str = Field(default="videodit.lora.NoAdapter", alias="_target_")


class LoRA(Adapter):
    rank: PositiveInt
    alpha: PositiveFloat | None
    targets: Pattern | None
    also_train: Pattern | None
    init_from: tuple[AdapterFile, ...] = ()
    base: Literal["auto", "fp8", "nvfp4"] = "auto"

    @property
    def scale(self) -> float:
        return (self.alpha or self.rank) / self.rank
