"""Turning a `_target_` into the object that it names."""

import inspect
from collections.abc import Callable
from pkgutil import resolve_name
from typing import Any, TypeVar

from videodit.core.errors import UserError
from videodit.core.spec import Component

T = TypeVar("T")


def component(seam: type[Component]) -> Callable[[object], Component]:
    """A validator that has a section checked by the class that its `_target_` names."""

    def validate(section: object) -> Component:
        if isinstance(section, seam):
            return section
        return target_class(section, seam).model_validate(section)

    return validate


def instantiate(key: str, section: dict[str, Any], base: type[T]) -> T:
    """Call an ordinary class with the section's other keys."""
    arguments = {name: value for name, value in section.items() if name != "_target_"}
    try:
        found = target_class(section, base)
        inspect.signature(found).bind(**arguments)
    except (UserError, TypeError) as error:
        raise UserError(f"{key}: {error}") from None
    return found(**arguments)


def target_class(section: object, base: type[T]) -> type[T]:
    if not isinstance(section, dict) or not isinstance(target := section.get("_target_"), str):
        raise UserError(f"needs a _target_ that names a {base.__name__} class")
    try:
        found = resolve_name(target)
    except (ImportError, AttributeError, ValueError) as error:
        raise UserError(
            f"_target_={target} cannot be imported ({error}): install its module, or put that in "
            "the working folder or in --config-dir"
        ) from None
    if not (isinstance(found, type) and issubclass(found, base)) or inspect.isabstract(found):
        raise UserError(f"_target_={target} is not a concrete subclass of {base.__name__}")
    return found
