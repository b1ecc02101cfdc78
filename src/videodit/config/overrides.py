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
from videodit.core.errors import UserError
from videodit.core.paths import absolute, exists

SEARCH_PATH = "hydra.searchpath"
_REFERENCE = re.compile(r"\$\{(\w+(\.\w+)+[:}]|seed\})")  # to a setting, or to a resolver

# Their values are paths or prose, in which Hydra would misread commas, braces, spaces and `=`.
_TEXT_KEYS = {
    "adapter.also_train",
    "adapter.init_from",
    "adapter.merge",
    "adapter.targets",
    "data.caption_column",
    "data.root",
    "data.train",
    "data.val",
    "data.video_column",
    "init_from",
    "logger.entity",
    "logger.name",
    "logger.project",
    "method.negative_prompt",
    "model.image_encoder",
    "model.pretrained",
    "model.revision",
    "model.text_encoder",
    "model.transformer",
    "model.transformer_2",
    "model.vae",
    "optim.freeze",
    "precision.exclude",
    "precision.include",
    "resume",
    "run.dir",
    "validation.fid_network",
    "validation.fid_statistics",
    "validation.negative_prompt",
}


def quote_text(override: str) -> str:
    """Quote the value of a text key, unless it is null, a list or quoted already."""
    key, equals, value = override.partition("=")
    enclosed = len(value) > 1 and value[0] + value[-1] in ("''", '""')
    name = _text_key(key) or ""
    takes_lists = name.startswith(("data.", "adapter.merge", "adapter.init_from"))
    is_list = takes_lists and value[:1] + value[-1:] in ("[]", "{}" if "adapter." in key else "[]")
    if not name or not equals or value == "null" or enclosed or is_list:
        return override
    return f"{key}={quoted_text(value)}"


def without_interpolation(override: str) -> str:
    """Escape each `${` of a prompt, or of a path that exists, unless the value is a reference."""
    key, equals, value = override.partition("=")
    text = value[1:-1] if value[:1] + value[-1:] in ("''", '""') else value
    if "${" not in text or "\\${" in text or _text_key(key) is None:
        return override
    is_prose = key.endswith("_prompt") and not _REFERENCE.search(text)
    end = text.find("/", text.rindex("${"))
    if is_prose or exists(text if end < 0 else text[:end]):
        return key + equals + value.replace("${", "\\${")
    return override


def _text_key(key: str) -> str | None:
    name = re.sub(r"^\+*(roles\.\w+\.)?", "", key)  # a role's keys are those of the student
    return name if name in _TEXT_KEYS else None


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


def config_dir_override(folder: str | PathLike[str]) -> str:
    """Return the override that lets Hydra find a user's choices, as `FOLDER/GROUP/NAME.yaml`."""
    if not Path(folder).is_dir():
        raise UserError(f"--config-dir {folder} is not a folder: check the path")
    url = quoted_text(f"file://{absolute(fspath(folder))}")
    return f"{SEARCH_PATH}=[{url}]"


def config_dirs(overrides: Sequence[str]) -> list[Path]:
    """Return the folders that these overrides add to Hydra's search path."""
    given = parse_values([text for text in overrides if key_of(text) == SEARCH_PATH])
    urls = map(str, given.get(SEARCH_PATH) or ())
    return [Path(url.removeprefix("file://")) for url in urls if not url.startswith("pkg://")]
