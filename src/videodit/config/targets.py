"""The shipped YAML files and classes, and turning a `_target_` into the object that it names."""

import inspect
import re
import shlex
import sys
from collections.abc import Callable, Mapping
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from pkgutil import resolve_name
from typing import Any, TypeVar

from videodit.core.errors import UserError
from videodit.core.spec import Component

_IN_WHEEL = Path(__file__).with_name("hydra")
CONFIG_DIR = _IN_WHEEL if _IN_WHEEL.is_dir() else Path(__file__).parents[3] / "configs" / "hydra"
LIBRARIES = {"videodit", "torch", "pydantic", *sys.stdlib_module_names} - {"__main__"}
"""The packages whose classes are not the user's own."""

T = TypeVar("T")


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
        group = {"Family": "model", "Recipe": "precision"}.get(kind, kind.lower())
        key = f"{group}._target_" if group in groups() else "_target_"
        fix = _after_a_move(key, target)
        if not target.startswith("__main__."):
            fix = f"install its module, or put that in the working folder or in --config-dir. {fix}"
        raise UserError(f"_target_={target} cannot be imported ({error}): {fix}") from None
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
    if is_imported or target in shipped_targets(key).values():
        return
    fix = _after_a_move(f"{key}._target_", target)
    if module != "__main__":
        trust = f"if you trust that, add {key}._target_={shlex.quote(target)}"
        fix = f"Importing it runs its code: {trust}. {fix}"
    raise UserError(
        f"this model's {key} is the class {target}, which is not part of videodit. {fix}"
    )


def has_moved(old: str, new: str) -> bool:
    """Return whether the `_target_` `new` is where the user has moved their class `old`.

    It must have kept its name, and have left a script, or a module that no longer defines it.
    So `v1.Mine` and `v2.Mine` stay two classes. `old` may be from a download, and is not imported.
    """
    (source, _, name), (destination, _, new_name) = old.rpartition("."), new.rpartition(".")
    packages = {source.partition(".")[0], destination.partition(".")[0]}
    if old == new or name != new_name or packages & {"", *LIBRARIES}:
        return False
    if source == "__main__":
        return True
    if source in sys.modules:  # which may import it back from its new place
        left = vars(sys.modules[source]).get(name)
        return left is None or getattr(left, "__module__", None) == destination
    module = source
    while (package := module.rpartition(".")[0]) and package not in sys.modules:
        module = package  # looking inside a package would import it
    try:
        spec = find_spec(module)
    except (ImportError, ValueError):
        return True
    if spec is None:
        return True
    is_readable = module == source and (spec.origin or "").endswith(".py")
    return is_readable and name.encode() not in Path(str(spec.origin)).read_bytes()


def _after_a_move(key: str, target: str) -> str:
    """Say what to type once a class is in another module."""
    module, _, name = target.rpartition(".")
    if module == "__main__":
        return (
            "It was defined in a script or notebook. Copy it into a module in the working folder, "
            f"such as my_code.py, and use {key}={shlex.quote(f'my_code.{name}')}"
        )
    return f"If it has moved to another module, use {key}={shlex.quote(f'MODULE.{name}')}"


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
