"""The base classes of all settings."""

from typing import Any

from pydantic import BaseModel, ConfigDict, Field, ValidationInfo, field_validator


class Spec(BaseModel):
    """Typed, frozen settings that refuse unknown keys.

    Defaults belong in `configs/hydra`. A field has one here only if it may be absent, or was added
    after a release: it then states the old behaviour, which keeps old runs resumable.
    """

    model_config = ConfigDict(
        frozen=True,
        extra="forbid",
        allow_inf_nan=False,
        coerce_numbers_to_str=True,
        serialize_by_alias=True,
    )

    @field_validator("*", mode="before")
    @classmethod
    def _true_is_not_one(cls, value: object, info: ValidationInfo) -> object:
        if value is True and cls.model_fields[str(info.field_name)].annotation in (int, float):
            raise ValueError("should be a number")
        return value


class Component(Spec):
    """A swappable part of a run. Its YAML names the class in `_target_` and fills its fields."""

    target: str = Field(default="", alias="_target_")

    def identity(self) -> dict[str, Any]:
        """The settings that affect training. A run resumes only while they stay the same."""
        return self.model_dump(mode="json", exclude_defaults=True)
