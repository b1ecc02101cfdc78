"""The shipped YAML files and classes, and turning a `_target_` into the object that it names."""

import inspect
import re
import shlex
import sys
from collections.abc import Callable, Mapping
from functools import cache
from pathlib import Path
from pkgutil import resolve_name
from typing import Any, TypeVar

from videodit.core.errors import UserError
from videodit.core.spec import Component

_IN_WHEEL = Path(__file__).with_name("hydra")
CONFIG_DIR = _IN_WHEEL if _IN_WHEEL.is_dir() else Path(__file__).parents[3] / "configs" / "hydra"


@cache
def groups() -> list[str]:
    """Return the names, such as `precision`, that take a choice."""
    return sorted(path.name for path in CONFIG_DIR.iterdir() if path.is_dir())


def is_shipped(file: Path) -> bool:
    """Return whether a YAML file comes with videodit. Users may add their own among those."""
    return file in _listed()


@cache
def _listed() -> set[Path]:
    return {CONFIG_DIR / name for name in (CONFIG_DIR / "shipped.txt").read_text().split()}


@cache
def shipped_targets(group: str) -> dict[str, str]:
    """Return the `_target_` of each of a group's choices that names one of videodit's classes."""
    files = sorted((CONFIG_DIR / group).glob("*.yaml")) if group in groups() else []
    named = {f.stem: re.search(rb"^_target_: (videodit\S+)", f.read_bytes(), re.M) for f in files}
    return {choice: target[1].decode() for choice, target in named.items() if target}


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
