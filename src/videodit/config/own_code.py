"""Digests of the user's own classes, so that a resumed run can say which have been edited.

They are taken of compiled code, since a class in a notebook has no source file. So comments,
docstrings and layout do not count.
"""

import dis
import inspect
import sys
from collections.abc import Iterator, Mapping
from pkgutil import resolve_name
from types import CodeType, FunctionType, ModuleType
from typing import Any

from videodit.config.specs import Config
from videodit.config.targets import LIBRARIES, has_moved
from videodit.files.checksums import digest_of

_KIND = f"{sys.implementation.cache_tag}-2:"
"""What comparable digests begin with: the version of Python's compiler, and of this formula."""
_WITHOUT_EFFECT = ("NOP", "EXTENDED_ARG", "PUSH_NULL")


def code_digests(config: Config) -> dict[str, str]:
    """Return a digest of each class that affects training and is not ours, by its `_target_`."""
    digests = {}
    for role in map(config.role, config.method.roles()):
        components = (role.model, role.task, role.method, role.precision, role.adapter)
        classes = {component.target: type(component) for component in components}
        classes[role.optim.target] = resolve_name(role.optim.target)
        for target, kind in classes.items():
            if packages := set(map(_package, kind.__mro__)) - LIBRARIES:
                digests[target] = _KIND + digest_of(*_facts(kind, packages, set()))
    return digests


def edited(before: Mapping[str, str], now: Mapping[str, str]) -> list[str]:
    """Return the `_target_`s whose digests can be compared, and differ. A class may have moved."""
    return [
        new
        for new in now
        for old, digest in before.items()
        if digest.startswith(_KIND) and digest != now[new] and (old == new or has_moved(old, new))
    ]


def _package(thing: type | FunctionType) -> str:
    return str(thing.__module__).partition(".")[0]


def _is_own(module: str, packages: set[str]) -> bool:
    """Return whether a module is in one of `packages`, or is a file of the user's."""
    if (package := module.partition(".")[0]) in packages:
        return True
    file = getattr(sys.modules.get(module), "__file__", None)
    return bool(file) and package not in LIBRARIES and "-packages" not in str(file)


def _facts(thing: Any, packages: set[str], seen: set[int]) -> Iterator[object]:
    """Yield what decides a thing's behaviour, following the names that it uses in own code."""
    if isinstance(thing, property):
        thing = thing.fget
    if isinstance(thing, staticmethod | classmethod):
        thing = thing.__func__
    while (inner := inspect.getattr_static(thing, "__wrapped__", None)) is not None:  # decorated
        thing = inner
    if isinstance(thing, None | int | float | str | bytes):
        yield thing
    elif isinstance(thing, tuple | frozenset):
        items = [repr(list(_facts(item, packages, seen))) for item in thing]
        yield items if isinstance(thing, tuple) else sorted(items)
    elif isinstance(thing, CodeType):
        for instruction in dis.get_instructions(thing):
            if instruction.opname not in _WITHOUT_EFFECT:
                # `torch.abs(x)` compiles one way in a module, and another in a notebook's cell.
                yield instruction.opname.replace("LOAD_METHOD", "LOAD_ATTR")
                if instruction.opcode not in dis.hasjrel:  # a jump's length follows the layout
                    yield from _facts(instruction.argval, packages, seen)
    elif isinstance(thing, list | dict | type | FunctionType) and id(thing) not in seen:
        seen.add(id(thing))
        for name, part in _parts(thing, packages):
            yield from _facts((name, part), packages, seen)


def _parts(thing: Any, packages: set[str]) -> Iterator[tuple[object, object]]:
    if isinstance(thing, list | dict):
        yield from thing.items() if isinstance(thing, dict) else enumerate(thing)
    elif not _is_own(str(thing.__module__), packages):
        return
    elif isinstance(thing, type):
        yield "bases", thing.__bases__
        for name, field in getattr(thing, "model_fields", {}).items():
            yield name, field.default
        for name, member in sorted(vars(thing).items()):
            if callable(member) or not name.startswith("__"):
                yield name, member
    else:
        yield "code", (thing.__code__, thing.__defaults__, *(thing.__kwdefaults__ or {}).values())
        for name in sorted(_names_used(thing.__code__, "LOAD_GLOBAL") & thing.__globals__.keys()):
            yield name, (value := thing.__globals__[name])
            if isinstance(value, ModuleType) and _is_own(value.__name__, packages):
                attributes = sorted(_names_used(thing.__code__, "LOAD_") & vars(value).keys())
                yield from ((key, vars(value)[key]) for key in attributes)


def _names_used(code: CodeType, opname: str) -> set[str]:
    """Return the names that such instructions read, in a function and in those inside it."""
    instructions = (i for i in dis.get_instructions(code) if i.opname.startswith(opname))
    inner = (_names_used(const, opname) for const in code.co_consts if isinstance(const, CodeType))
    return {i.argval for i in instructions if i.opcode in dis.hasname}.union(*inner)
