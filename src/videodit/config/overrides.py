"""Making overrides typed at a shell fit Hydra's grammar."""

import re
from collections.abc import Sequence
from os import PathLike, fspath
from pathlib import Path
from typing import Any

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Quote, QuotedString
from hydra.errors import HydraException

from videodit.config.messages import explain_composition
from videodit.config.text_keys import is_unambiguous, text_kind
from videodit.core.errors import UserError
from videodit.files.paths import absolute, exists

SEARCH_PATH = "hydra.searchpath"
_REFERENCE = re.compile(r"\$\{(\w+(\.\w+)+[:}]|seed\})")  # to a setting, or to a resolver

_QUOTED = r"""'(?:\\.|[^'\\])*'|"(?:\\.|[^"\\])*\""""
_ALREADY_QUOTED = re.compile(rf"(?:{_QUOTED})(?:,(?:{_QUOTED}))*")
_ITEM = re.compile(rf"\s*(?:{_QUOTED})\s*(?=,|$)|(?:\[[^\]]*\]|\{{[^}}]*\}}|\\.|[^,\[\]{{}}])+")


def quote_text(override: str) -> str:
    """Quote the text in a value, in which Hydra would misread commas, digits, braces and more."""
    key, equals, value = override.partition("=")
    if not equals or value == "null" or is_unambiguous(value) or _ALREADY_QUOTED.fullmatch(value):
        return override
    if (kind := text_kind(key_of(override))) is None:
        return override
    if kind == "list" and re.fullmatch(r"\{\s*\w+\s*:.*\}", value):  # one entry in place of a list
        value = f"[{value}]"
    if kind == "list" and value[:1] + value[-1:] == "[]":
        items = _ITEM.findall(inside := value[1:-1].rstrip(", "))
        if ",".join(items) == inside:
            return f"{key}=[{','.join(_quoted_item(item.strip()) for item in items)}]"
        if "],[" in value:  # a sweep over lists
            return override
    return f"{key}={quoted_text(value)}"


def _quoted_item(item: str) -> str:
    if not re.fullmatch(r"\{\s*\w+\s*:.*\}", item):
        return item if re.fullmatch(_QUOTED, item) else quoted_text(item)
    pairs = (pair.partition(":") for pair in _ITEM.findall(item[1:-1]))
    values = {name.strip(): value.strip() for name, _, value in pairs}
    quoted = (f"{k}:{v if v == 'null' else _quoted_item(v)}" for k, v in values.items())
    return f"{{{','.join(quoted)}}}"


def without_interpolation(override: str) -> str:
    """Escape each `${` of prose, or of a path that exists, unless the value is a reference."""
    key, equals, value = override.partition("=")
    text = value[1:-1] if value[:1] + value[-1:] in ("''", '""') else value
    if "${" not in text or "\\${" in text or text_kind(key_of(override)) is None:
        return override
    is_prose = re.search("(prompts?|caption|trigger)$", key) and not _REFERENCE.search(text)
    end = text.find("/", text.rindex("${"))
    if is_prose or exists(text if end < 0 else text[:end]):
        return key + equals + value.replace("${", "\\${")
    return override


def quoted_text(text: str) -> str:
    return QuotedString(text, Quote.single).with_quotes()


def parse_values(overrides: Sequence[str]) -> dict[str, Any]:
    """Return the overrides' values by key, to apply to settings that are already composed."""
    try:
        parsed = OverridesParser.create().parse_overrides([quote_text(each) for each in overrides])
    except HydraException as error:
        raise UserError(explain_composition(error)) from None
    for override in parsed:
        if override.is_sweep_override():
            text = override.input_line
            raise UserError(f"{text} has several values: give one, or a list as [a,b]")
    return {override.key_or_group: override.value() for override in parsed}


def key_of(override: str) -> str:
    """Return an override's key, without the `+` or `~` in front of it."""
    return override.partition("=")[0].lstrip("+~")


def is_for_hydra(override: str) -> bool:
    """Return whether the override sets up Hydra itself.

    The search path does not count, since `--config-dir` sets it and every job needs it.
    """
    return key_of(override).startswith(("hydra.", "hydra/")) and key_of(override) != SEARCH_PATH


def is_inside_a_role(override: str) -> bool:
    """Return whether the key is one like `roles.critic.optim.lr`.

    Such a key is in no YAML file, so Hydra would refuse it. The section's own class checks it.
    """
    return key_of(override).startswith("roles.") and key_of(override).count(".") > 2


def config_dir_override(*folders: str | PathLike[str]) -> str:
    """Return the override that lets Hydra find a user's choices, as `FOLDER/GROUP/NAME.yaml`."""
    for folder in folders:
        if not Path(folder).is_dir():
            raise UserError(f"--config-dir {folder} is not a folder: check the path")
    urls = (quoted_text(f"file://{absolute(fspath(folder))}") for folder in folders)
    return f"{SEARCH_PATH}=[{','.join(urls)}]"


def config_dirs(overrides: Sequence[str]) -> list[Path]:
    """Return the folders that these overrides add to Hydra's search path."""
    given = parse_values([text for text in overrides if key_of(text) == SEARCH_PATH])
    urls = map(str, given.get(SEARCH_PATH) or ())
    return [Path(url.removeprefix("file://")) for url in urls if not url.startswith("pkg://")]
