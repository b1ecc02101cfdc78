"""Turning a `_target_` into the object that it names."""

import inspect
import shlex
import sys
from collections.abc import Callable, Mapping
from pkgutil import resolve_name
from typing import Any, TypeVar

from videodit.config.shipped import shipped_targets
from videodit.core.errors import UserError
from videodit.core.spec import Component

T = TypeVar("T")


def component(base: type[Component]) -> Callable[[object], Component]:
    """Return a validator that has a section checked by the class that its `_target_` names."""

    def validate(section: object) -> Component:
        if isinstance(section, base):
            return section
        return target_class(section, base).model_validate(section)

    return validate


def instantiate(key: str, section: dict[str, Any], base: type[T]) -> T:
    """Call the class that a section's `_target_` names, with its other keys as arguments."""
    arguments = {name: value for name, value in section.items() if name != "_target_"}
    try:
        found = target_class(section, base)
        inspect.signature(found).bind(**arguments)
    except (UserError, TypeError) as error:
        raise UserError(f"{key}: {error}") from None
    return found(**arguments)


def target_class(section: object, base: type[T], kind: str | None = None) -> type[T]:
    """Import the class that a section's `_target_` names. `kind` is what errors call `base`."""
    kind = kind or base.__name__
    if not isinstance(section, dict) or not isinstance(target := section.get("_target_"), str):
        raise UserError(f"needs a _target_ that names a {kind} class")
    try:
        found = resolve_name(target)
    except (ImportError, AttributeError, ValueError) as error:
        raise UserError(
            f"_target_={target} cannot be imported ({error}): install its module, or put that in "
            "the working folder or in --config-dir"
        ) from None
    if not (isinstance(found, type) and issubclass(found, base)) or inspect.isabstract(found):
        raise UserError(f"_target_={target} {_objection(found, kind)}")
    return found


def check_named_class(key: str, section: Mapping[str, Any]) -> None:
    """Raise UserError if the class that a saved section names would have to be imported for it.

    A saved model may be a download, and importing a module runs it. A shipped class is always
    taken, and so is one that the user's own command or program has imported.
    """
    module, _, name = (target := str(section.get("_target_"))).rpartition(".")
    is_imported = module in sys.modules and name in vars(sys.modules[module])
    if not (is_imported or target in shipped_targets(key).values()):
        raise UserError(
            f"this model's {key} is the class {target}, which is not part of videodit. Importing "
            f"it runs its code: if you trust that, add {key}._target_={shlex.quote(target)}"
        )


def _objection(found: object, kind: str) -> str:
    modules = [each.__module__ for each in getattr(found, "__mro__", ())]
    if any(module.startswith("pytorch_lightning.") for module in modules):
        return "is from pytorch_lightning: import it from lightning.pytorch"
    if kind == "Strategy" and any(module.startswith("lightning.") for module in modules):
        return (
            "is one of Lightning's strategies, and videodit has its own: use strategy=ddp, fsdp, "
            "hsdp or deepspeed"
        )
    return f"is not a concrete subclass of {kind}"
