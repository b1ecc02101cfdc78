"""The base classes of all settings, and their dotted keys."""

import re
from collections.abc import Mapping, Sequence
from typing import Annotated, Any

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    ValidationInfo,
    field_validator,
)


def _step_or_fraction(moment: int | float) -> int | float:
    if isinstance(moment, float) and moment >= 1:
        raise ValueError("must be a whole number of steps, or a fraction below 1")
    return moment


def _compiles(pattern: str) -> str:
    try:
        return re.compile(pattern).pattern
    except re.error as error:
        raise ValueError(f"is not a regular expression: {error}") from None


def _any_of(names: object) -> object:
    """Turn a list into a pattern for any of its entries, each a whole part of a dotted name."""
    if not isinstance(names, list | tuple):
        return names
    if not names or "" in names:
        raise ValueError("is an empty list, or has an empty name: give at least one name, or null")
    return "|".join(rf"\b(?:{name})\b" for name in names)


Moment = Annotated[int | float, Field(ge=0), AfterValidator(_step_or_fraction)]
"""A whole number of steps, or a fraction of the run."""
Pattern = Annotated[str, BeforeValidator(_any_of), AfterValidator(_compiles)]
"""A regular expression over the names of layers or parameters, or a list of such names."""


def listed_in(pattern: str) -> list[str]:
    """Return a pattern for each entry of the list that a `Pattern` was given as, or else itself."""
    is_a_list = pattern.startswith(r"\b(?:") and pattern.endswith(r")\b")
    return re.split(r"(?<=\)\\b)\|(?=\\b\(\?:)", pattern) if is_a_list else [pattern]


def steps_until(moment: Moment, max_steps: int) -> int:
    """Return a `Moment` as a number of steps."""
    return moment if isinstance(moment, int) else int(moment * max_steps + 1e-9)


class Spec(BaseModel):
    """Typed, frozen settings that refuse unknown keys.

    Defaults belong in `configs/hydra`. A field repeats its default here only if the class is also
    built in Python, or for `changed` to go by. A test keeps the two equal.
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

    def changed(self, *keys: str) -> list[str]:
        """Return those of the keys that are neither null nor at their defaults."""
        fields = type(self).model_fields
        return [key for key in keys if getattr(self, key) not in (None, fields[key].default)]

    def only_under(self, key: str, choices: Sequence[str], *options: str) -> None:
        """Raise ValueError if an option is set although `key` has none of the choices using it."""
        if getattr(self, key) not in choices and (unused := self.changed(*options)):
            raise ValueError(f"{unused[0]} has no effect without {key}={' or '.join(choices)}")


class Component(Spec):
    """A swappable part of a run. Its YAML names the class in `_target_` and fills its fields."""

    target: str = Field(default="", alias="_target_")

    def identity(self) -> dict[str, Any]:
        """Return the settings that affect its results."""
        return self.model_dump(mode="json")


def flatten(nested: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for key, value in nested.items():
        if isinstance(value, Mapping):
            flat |= flatten(value, f"{prefix}{key}.")
        else:
            flat[f"{prefix}{key}"] = value
    return flat


def merged(under: Mapping[str, Any], over: Mapping[str, Any]) -> dict[str, Any]:
    """Return `over` merged recursively onto `under`. Neither argument changes."""
    result = dict(under)
    for key, value in over.items():
        both = isinstance(value, Mapping) and isinstance(under.get(key), Mapping)
        result[key] = merged(under[key], value) if both else value
    return result


def nest(key: str, value: Any) -> dict[str, Any]:
    """Return `{"a": {"b": value}}` for the key `a.b`."""
    first, dot, rest = key.partition(".")
    return {first: nest(rest, value) if dot else value}
