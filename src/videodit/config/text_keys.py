"""Which settings hold text, going by their types.

YAML and Hydra guess a value's type from its spelling. For these keys they must not: the trigger
`007` is no number, and a caption with a comma is no sweep.
"""

import re
from collections.abc import Iterator
from functools import cache
from pathlib import Path
from pkgutil import resolve_name
from typing import Annotated, Any, Literal, get_args, get_origin

from pydantic import BaseModel

from videodit.config.sections import EarlySections
from videodit.config.targets import shipped_targets
from videodit.core.spec import Pattern

_NAMES = ("family", "variant", "layers", "best", "optimized_metric")
"""Strings that name one of several things, and so sweep with commas as a choice does."""
_WORD = re.compile(r"(?!(true|false|yes|no|on|off|inf|nan|null)$)[a-z_/][\w/.-]*", re.I | re.A)
_NUMBER = re.compile(r"(0|[1-9]\d{0,5})(\.[1-9]|\.\d[1-9])?", re.A)


def is_unambiguous(value: str) -> bool:
    """Return whether a value stays as it is spelled, whatever the type of its key.

    Asking this first spares most commands the import of torch that `text_kind` may need.
    """
    return bool(_WORD.fullmatch(value) or _NUMBER.fullmatch(value))


@cache
def text_kind(key: str) -> Literal["text", "list"] | None:
    """Return `text` if the dotted key takes text, and `list` if it also takes a list of texts."""
    first, *rest = names = re.sub(r"^roles\.\w+\.", "", key).split(".")  # as the student's keys
    if first.startswith("hydra") or names[-1] in _NAMES:
        return None
    types: list[Any]
    if first in EarlySections.model_fields:
        types = [EarlySections.model_fields[first].annotation]
    elif targets := shipped_targets(first):
        types = [resolve_name(target) for target in targets.values() if rest]
    else:
        from videodit.config.specs import Config

        types, rest = [Config], names
    for name in rest:
        fields = (kind.model_fields.get(name) for kind in types if _is_model(kind))
        types = [field.rebuild_annotation() for field in fields if field]
    parts = [part for kind in types for part in _parts(kind)]
    takes_list = any(part == Pattern or get_origin(part) is tuple for part in parts)
    if not any(part in (str, Path) or (takes_list and _is_model(part)) for part in parts):
        return None
    return "list" if takes_list else "text"


def _parts(kind: Any) -> Iterator[Any]:
    """Yield a type, and those of which it is a union or a tuple."""
    yield kind
    if get_origin(kind) not in (Literal, dict):
        for part in get_args(kind)[: 1 if get_origin(kind) is Annotated else None]:
            yield from _parts(part)


def _is_model(kind: Any) -> bool:
    return isinstance(kind, type) and issubclass(kind, BaseModel)
