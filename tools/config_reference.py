"""Writes `docs/configuration.md`: types from the specs, and defaults and meanings from the YAML."""

import json
import re
import textwrap
import types
import typing
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Literal, NamedTuple

from pydantic import BaseModel

from videodit.config.compose import composed_settings
from videodit.config.specs import Config, OptimSpec
from videodit.config.targets import CONFIG_DIR, target_class
from videodit.config.variants import Variants
from videodit.core.spec import flatten

PAGE = Path(__file__).parents[1] / "docs" / "configuration.md"
GROUPS = ("model", "task", "method", "precision", "adapter", "strategy", "data", "optim", "logger")
_FIRST = ("wan", "t2v", "flow", "nvfp4_qat", "none", "fsdp")
"""The choices that stand first, and so have the rows that others share."""
_KEY = re.compile(r"( *)(\w+):(?: +(.*?))?(?:  # (.*))?$")
_WORDS = {int: "integer", float: "number", str: "text", bool: "boolean", Path: "path", dict: "keys"}
_BOUNDS = {"gt": ">", "ge": "≥", "lt": "<", "le": "≤"}
_INTRODUCTION = """\
# Configuration

Every key, as `make docs` generates it from the specs and [`configs/hydra`](../configs/hydra).
`GROUP=CHOICE` picks a file, and `KEY=VALUE` sets a key. Intervals count optimizer steps, and 0
turns one off. A default written *a / b* depends on the model: *a* is that of `nano`, and *b* that
of pretrained weights, which some variants, methods and experiments change. `--cfg job` prints what
a command comes to.
"""


class Entry(NamedTuple):
    """One key of a YAML file."""

    key: str
    default: str
    meaning: str


def render() -> str:
    parts = [_INTRODUCTION, "## Keys of every run", _table(_entries(CONFIG_DIR / "train.yaml"), [])]
    for group in GROUPS:
        parts.append(f"## `{group}`")
        seen: set[str] = set()
        for file in sorted((CONFIG_DIR / group).glob("*.yaml"), key=lambda f: f.stem not in _FIRST):
            parts += [f"### `{group}={file.stem}`", *_choice(group, file, seen)]
    callbacks = _entries(CONFIG_DIR / "callbacks" / "default.yaml", "callbacks.")
    parts += ["## `callbacks`", _heading(CONFIG_DIR / "callbacks" / "default.yaml")]
    return "\n\n".join(filter(None, map(str.strip, [*parts, _table(callbacks, [])]))) + "\n"


def _choice(group: str, file: Path, seen: set[str]) -> Iterator[str]:
    """Yield a choice's text and table. A row that the group has `seen` is only named."""
    bases = re.findall(r"^  - (?!_self_)(\S+)", file.read_text(), re.MULTILINE)
    named = " and ".join(f"`{base}`" for base in bases if "/" not in base)
    yield f"{_heading(file)} {f'It has the keys of {named}.' if named else ''}"
    files = [*(file.parent / f"{base}.yaml" for base in bases if "/" in base), file]
    entries = [entry for each in files for entry in _entries(each, f"{group}.")]
    lines = _table(entries, [f"{group}={file.stem}"]).splitlines()
    if shared := [row.split()[1] for row in lines[2:] if row in seen]:
        yield f"As above: {', '.join(shared)}."
    if own := [row for row in lines[2:] if row not in seen]:
        yield "\n".join(lines[:2] + own)
    seen.update(own)


def _heading(file: Path) -> str:
    comment = re.match(r"(# .*\n)*", file.read_text())
    return " ".join(line[2:] for line in comment[0].splitlines()) if comment else ""


def _entries(file: Path, prefix: str = "") -> list[Entry]:
    """Read the keys of a YAML file. A key's meaning is the comment after it, or else above it."""
    found, path, above = [], list[str](), list[str]()
    for line in file.read_text().splitlines():
        if match := _KEY.match(line):
            indent, name, default, comment = match.groups()
            path[len(indent) // 2 :] = [name]
            if default and name not in ("_target_", "family") and path[0] != "implies":
                found.append(Entry(prefix + ".".join(path), default, comment or " ".join(above)))
        above = [*above, line.strip()[2:]] if line.strip().startswith("# ") else []
    return found


def _table(entries: list[Entry], overrides: list[str]) -> str:
    settings = composed_settings(overrides)
    rows = ["| Key | Takes | Default | Meaning |", "|---|---|---|---|"]
    for key, default, meaning in entries:
        if not meaning:
            raise SystemExit(f"{key} has no comment in its YAML file: say there what it means")
        defaults = _by_variant(key, settings) if default == "???" else [default]
        shown = " / ".join(f"`{value}`" for value in defaults)
        cells = (f"`{key}`", _takes(key, settings), shown, meaning)
        rows.append(f"| {' | '.join(cell.replace('|', '&#124;') for cell in cells)} |")
    return "\n".join(rows) if entries else ""


def _by_variant(key: str, settings: dict[str, Any]) -> list[str]:
    variants, flat = Variants(settings["model"]["family"]), flatten(settings)
    by_name = {"nano": flat, "pretrained": flat | {"model.pretrained": "MODEL"}}
    found = (variants.defaults(name, own)[0] for name, own in by_name.items())
    values = (own.get(key, flat[key]) for own in found)
    return list(dict.fromkeys(map(_as_yaml, values)))


def _as_yaml(value: Any) -> str:
    if value is None or value == "" or isinstance(value, bool):
        return json.dumps(value)
    return textwrap.shorten(str(value), 48, placeholder=" ...")


def _takes(key: str, settings: dict[str, Any]) -> str:
    first, *rest = key.split(".")
    if first in ("callbacks", "roles") or key in ("trainer.devices", "trainer.num_nodes"):
        return ""
    field = Config.model_fields[first]
    owner: Any = field.annotation
    if rest and "_target_" in settings[first] and owner is not OptimSpec:
        owner = target_class(settings[first], BaseModel)
    for name in rest:
        field = owner.model_fields[name]
        owner = field.annotation
    return _described(owner, field.metadata)


def _described(kind: Any, limits: list[Any]) -> str:
    origin, parts = typing.get_origin(kind), typing.get_args(kind)
    if origin is typing.Annotated:
        inner = [each for part in parts[1:] for each in getattr(part, "metadata", [part])]
        return _described(parts[0], [*limits, *inner])
    if origin is Literal:
        return ", ".join(f"`{part}`" for part in parts)
    if origin in (typing.Union, types.UnionType):
        options = (_described(part, limits) for part in parts if part is not type(None))
        return " or ".join(dict.fromkeys(options))
    if kind is type(None):
        return "only `null`"
    if origin is tuple:
        return f"list: {_described(parts[0], [])}"
    bounds = (
        f"{sign} {getattr(x, n)}" for x in limits for n, sign in _BOUNDS.items() if hasattr(x, n)
    )
    return f"{_WORDS.get(origin or kind, 'file')} {', '.join(bounds)}".strip()


if __name__ == "__main__":
    PAGE.write_text(render(), encoding="utf-8")
