"""Hydra's sweep grammar and launcher settings, to the jobs that they stand for."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, cast

import hydra
from hydra.core.global_hydra import GlobalHydra
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.errors import HydraException
from omegaconf import OmegaConf

from videodit.config.isolation import own_hydra
from videodit.config.messages import explain_composition
from videodit.config.overrides import is_for_hydra, key_of, quote_text
from videodit.core.errors import UserError
from videodit.core.imports import require

_LAUNCHERS = {"basic": None, "submitit_slurm": "slurm", "submitit_local": "local"}


@dataclass(frozen=True)
class Combination:
    overrides: list[str]
    varied: list[str]
    """The ones that differ between the jobs."""


@dataclass(frozen=True)
class Submitit:
    cluster: str
    settings: dict[str, Any]
    """The keys of `hydra.launcher`. `submitit_folder` is empty unless the user gave one."""


def combinations(overrides: Sequence[str]) -> list[Combination]:
    """Every choice among the swept values, the last key changing fastest."""
    choices: dict[str, list[str]] = {}
    with own_hydra():
        parser = OverridesParser.create()
        for text in (text for text in overrides if not is_for_hydra(text)):
            key, _, value = text.partition("=")
            try:
                parsed = parser.parse_override(
                    text if value.startswith("choice(") else quote_text(text)
                )
                parsed.config_loader = GlobalHydra.instance().config_loader()  # for glob(*)
                if parsed.is_interval_sweep():
                    raise UserError(f"{text} has no list of values: use a,b,c or range(a,b,step)")
                swept = parsed.sweep_string_iterator() if parsed.is_sweep_override() else None
                choices[key] = list(dict.fromkeys(f"{key}={v}" for v in swept)) if swept else [text]
            except HydraException as error:
                raise UserError(explain_composition(error)) from None
            if not choices[key]:
                raise UserError(f"{text} has no values: give at least one")
    varies = [len(values) > 1 for values in choices.values()]
    return [
        Combination(list(chosen), list(itertools.compress(chosen, varies)))
        for chosen in itertools.product(*choices.values())
    ]


def submitit_settings(overrides: Sequence[str]) -> Submitit | None:
    """None if the jobs run here, one after another."""
    own = [text for text in overrides if is_for_hydra(text)]
    given = {key_of(text): text.partition("=")[2] for text in own}
    name = given.pop("hydra/launcher", "basic")
    if name not in _LAUNCHERS:
        raise UserError(f"hydra/launcher={name} is not supported: use {', '.join(_LAUNCHERS)}")
    for key in given:
        if not key.startswith("hydra.launcher."):
            raise UserError(f"{key} is not used: run.dir sets the folder that holds a sweep")
        if name == "basic":
            raise UserError(f"{key} needs a launcher: add hydra/launcher=submitit_slurm")
        if key == "hydra.launcher.max_num_timeout":
            raise UserError(f"{key} is not needed, since a job always requeues itself: remove it")
    if (cluster := _LAUNCHERS[name]) is None:
        return None
    require("submitit", extra="submitit", needed_for=f"hydra/launcher={name}")
    try:
        with own_hydra():
            composed = hydra.compose(None, own, return_hydra_config=True).hydra.launcher
    except HydraException as error:
        raise UserError(explain_composition(error)) from None
    if "hydra.launcher.submitit_folder" not in given:
        composed.submitit_folder = ""
    if "hydra.launcher.name" not in given:
        composed.name = "videodit"
    settings = cast(dict[str, Any], OmegaConf.to_container(composed, resolve=True))
    unused = ("_target_", "max_num_timeout")
    return Submitit(cluster, {key: v for key, v in settings.items() if key not in unused})
