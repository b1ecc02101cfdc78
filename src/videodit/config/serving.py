"""The config of a model that is being used and not trained."""

import copy
from collections.abc import Mapping, Sequence
from typing import Any

from videodit.config.compose import checked, composed_settings
from videodit.config.isolation import CONFIG_DIR
from videodit.config.overrides import key_of, parse_values
from videodit.config.specs import Config
from videodit.config.variants import Variants
from videodit.core.errors import UserError

_SECTIONS = ("model", "task", "precision", "data", "validation")
_TASKS = ("t2v", "i2v", "flf2v", "vace")


def with_overrides(
    settings: Mapping[str, Any], changes: Mapping[str, Any], overrides: Sequence[str] = ()
) -> Config:
    """A saved config after `changes`, by dotted key, and a user's own. `...` removes a key."""
    changed, given = copy.deepcopy(dict(settings)), _parsed(overrides)
    for key, value in [*changes.items(), *sorted(given.items(), key=lambda item: "." in item[0])]:
        if key in given and "." not in key:
            if key not in ("precision", "task"):
                raise UserError(f"{key}={value} cannot change for a saved model: remove it")
            family = changed["model"]["family"]  # a user's own has no configs at hand
            model = [f"model={family}"] if Variants(family).files else []
            value = composed_settings([*model, f"{key}={value}"])[key]
        *path, leaf = key.split(".")
        section = changed
        for name in path:
            section = section.setdefault(name, {})
            if not isinstance(section, dict):
                raise UserError(
                    f"{key} is not a setting: `videodit train --cfg job` lists them all"
                )
        section.pop(leaf, None)
        section |= {} if value is ... else {leaf: value}
    if isinstance(precision := changed["precision"], dict) and "damping" in precision:
        precision["damping"] = settings["precision"].get("damping", 0.0)  # only training has it
    config = checked(changed)
    if {**changes, **given}.get("validation.negative_prompt") and not config.validation.is_guided:
        raise UserError("a negative prompt has no effect without guidance: give a guidance above 1")
    return config


def compose_for_pretrained(location: str, overrides: Sequence[str]) -> Config:
    """Of the first family and task that suit it, unless `overrides` choose those."""
    chosen, folders = _parsed(overrides), sorted((CONFIG_DIR / "model").glob("*/"), reverse=True)
    ways = {}
    for folder in (f for f in folders if chosen.get("model", f.name) == f.name):
        variants = Variants(folder.name)
        if location in variants.files and "nano" not in location:
            ways = {folder.name: f"model.variant={location}"}
            break
        ways[folder.name] = f"model.pretrained={location}"
        if variants.for_pretrained(location) != "pretrained":
            ways = {folder.name: ways[folder.name]}
            break
    errors = []
    for family, way in ways.items():
        for task in [chosen["task"]] if "task" in chosen else _TASKS:
            try:
                return checked(
                    composed_settings([f"model={family}", f"task={task}", way, *overrides])
                )
            except UserError as error:
                errors.append(str(error))
    reasons = [error for error in errors if "was not built for" not in error] or errors
    raise UserError(
        f"{location} is no run, checkpoint or export, and does not open as a pretrained model: "
        f"{reasons[0] if reasons else 'no such family exists'}"
    )


def _parsed(overrides: Sequence[str]) -> dict[str, Any]:
    if isinstance(overrides, str):
        raise UserError(f"overrides should be a list: use {overrides.split()}")
    for key in map(key_of, overrides):
        if key.partition(".")[0] not in _SECTIONS:
            raise UserError(f"{key} has no effect here: only keys of {', '.join(_SECTIONS)} do")
    return parse_values(overrides)
