"""Composing a checked Config. Torch is imported only once the early checks have passed."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, cast

import hydra
from hydra.core.global_hydra import GlobalHydra
from hydra.errors import HydraException
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf, open_dict
from omegaconf.errors import OmegaConfBaseException
from pydantic import ValidationError

from videodit.config.isolation import own_hydra
from videodit.config.messages import explain_composition, explain_validation
from videodit.config.overrides import (
    SEARCH_PATH,
    config_dir_override,
    config_dirs,
    is_for_hydra,
    is_inside_a_role,
    key_of,
    parse_values,
    quote_text,
    without_interpolation,
)
from videodit.config.sections import check_early
from videodit.config.targets import CONFIG_DIR, component, groups, is_shipped
from videodit.config.variants import Variants, library_constant, values_that_hold
from videodit.config.yaml_files import choice_file, read_choice
from videodit.core.errors import UserError
from videodit.core.imports import make_importable
from videodit.core.spec import flatten, merged, nest

if TYPE_CHECKING:
    from videodit.config.specs import Config

OmegaConf.register_new_resolver("videodit.count", len, replace=True)
OmegaConf.register_new_resolver("videodit.constant", library_constant, replace=True)

_CONDITIONAL = ("when.", "method.implies.")
"""The prefixes of YAML keys that hold defaults for other settings, and are not settings."""


def compose(
    overrides: Sequence[str] = (), *, config_dir: str | PathLike[str] | None = None
) -> "Config":
    """Return the config of `python train.py OVERRIDES`.

    `overrides` is a list such as `["precision=nvfp4_qat", "seed=1"]`. `config_dir` is
    `--config-dir`: a folder of more choices, and of the modules that they name. Raises `UserError`
    for anything that can be found wrong without reading data or weights.
    """
    if isinstance(overrides, str):
        raise UserError(f"compose takes a list of overrides: use compose({overrides.split()})")
    for override in filter(is_for_hydra, overrides):
        is_for_sweeps = key_of(override)[len("hydra.") :].startswith(("launcher", "sweeper"))
        fix = "add -m" if is_for_sweeps else "use run.dir for the folder"
        raise UserError(f"{key_of(override)} has no effect on a single run: {fix}")
    if {"trainer.epochs", "trainer.max_steps"} <= {
        key_of(t) for t in overrides if "=null" not in t
    }:
        raise UserError("trainer.epochs and trainer.max_steps both give the length: remove one")
    own = [] if config_dir is None else [config_dir_override(config_dir)]
    settings, defaults, given, choices = _with_defaults([*own, *overrides])
    with _explained(settings):
        check_early(settings, defaults)
    origin = {"overrides": (*own, *overrides), "given": given, "choices": choices}
    config = checked(_without_unused_guidance(settings, given) | origin)
    config.check_shifts()
    return config


def composed_settings(overrides: Sequence[str]) -> dict[str, Any]:
    """Return the composed settings as plain, nested values that nothing has checked yet."""
    composed = _with_defaults(overrides)
    return _without_unused_guidance(composed.settings, composed.given)


def checked(settings: dict[str, Any]) -> "Config":
    """Return the Config of these settings, or raise a UserError that names each wrong key."""
    from videodit.config.specs import Config

    with _explained(settings):
        return Config.model_validate(settings)


class _Composed(NamedTuple):
    settings: dict[str, Any]
    defaults: dict[str, Any]
    """The variant's, by dotted key."""
    given: set[str]
    choices: dict[str, str]


def _with_defaults(overrides: Sequence[str]) -> _Composed:
    try:
        quoted = [quote_text(override) for override in overrides]
        for_hydra = [without_interpolation(text) for text in quoted if not is_inside_a_role(text)]
        composed, choices = _hydra_compose(for_hydra)
        make_importable(folders := config_dirs(quoted))
        given = _set_by_own_files(for_hydra, folders) | flatten(parse_values(quoted)).keys()
        defaults, own = _fill_defaults(composed, folders, given)
        settings = _plain(composed, resolve=True)
        _expand_roles(settings, quoted, defaults)
    except (HydraException, OmegaConfBaseException) as error:
        message = explain_composition(error, lambda: _known_keys(overrides), _choices_with)
        raise UserError(message) from None
    given = own | {key for key in given if not key.startswith((*_CONDITIONAL, "hydra"))}
    return _Composed(settings, defaults, given, choices)


def _without_unused_guidance(settings: dict[str, Any], given: set[str]) -> dict[str, Any]:
    """Drop the variant's negative prompts and guidance loss where text guides nothing."""
    from videodit.config.validation import ValidationSpec
    from videodit.methods import FlowMatching, Method
    from videodit.tasks import Task

    try:
        task, method = component(Task)(settings["task"]), component(Method)(settings["method"])
        validation = ValidationSpec.model_validate(settings["validation"])
    except (KeyError, ValueError):
        return settings  # `checked` names the mistake
    assert isinstance(task, Task) and isinstance(method, Method)
    unused: dict[str, Any] = {}
    if not (task.guides_by_text and validation.is_guided):
        unused["validation.negative_prompt"] = ""
    if not (task.guides_by_text and method.guidance_prompt is not None):
        unused["method.negative_prompt"] = ""
    if not task.guides_by_text and isinstance(method, FlowMatching):
        unused["method.guidance"] = 1.0
    for key in unused.keys() & flatten(settings).keys() - given:
        settings = merged(settings, nest(key, unused[key]))
    return settings


@contextmanager
def _explained(settings: dict[str, Any]) -> Iterator[None]:
    try:
        yield
    except ValidationError as error:
        raise UserError(explain_validation(error, flatten(settings))) from None


def _hydra_compose(overrides: list[str]) -> tuple[DictConfig, dict[str, str]]:
    """Return what Hydra composes, and the choice of each group."""
    with own_hydra():
        config = hydra.compose("train", overrides, return_hydra_config=True)
    choices = config.hydra.runtime.choices.items()
    with open_dict(config):
        del config["hydra"]
    return config, {group: name for group, name in choices if name and "/" not in group}


def _set_by_own_files(overrides: list[str], folders: list[Path]) -> set[str]:
    """Return the keys and groups on which one of the user's own files has the last word."""
    given: set[str] = set()
    if not folders and all(map(is_shipped, CONFIG_DIR.glob("*/*.y*ml"))):
        return given
    with own_hydra():
        loader = GlobalHydra.instance().config_loader()
        merged_in_order = loader.compute_defaults_list("train", overrides, RunMode.RUN).defaults
    for each in merged_in_order:
        path = str(each.config_path)
        files = (choice_file(folder, path) for folder in (CONFIG_DIR, *folders))
        if path.startswith("hydra/") or not (file := next(filter(None, files), None)):
            continue
        content, _ = read_choice(file, path.partition("/")[0])
        entries = [entry for entry in content.pop("defaults", ()) if isinstance(entry, dict)]
        values = flatten(content, f"{each.package}." if each.package else "")
        keys = {key for key, value in values.items() if value != "???"}
        if is_shipped(file):
            given -= keys
        else:
            given |= keys | {name.split()[-1].lstrip("/") for entry in entries for name in entry}
    return given


def _fill_defaults(
    config: DictConfig, folders: list[Path], given: set[str]
) -> tuple[dict[str, Any], set[str]]:
    """Fill each `???` from the experiment's `when`, the method's `implies` or else the variant.

    Return all of those defaults by dotted key, and the keys that the user's own files filled.
    """
    model = config.model
    variants = Variants(str(model.family), folders)
    model.variant = model.variant or variants.for_pretrained(model.pretrained)
    with open_dict(config), open_dict(config.method):
        implied = flatten(_plain(config.method.pop("implies", OmegaConf.create())))
        cases = _plain(config).get("when") or {}
        config.pop("when", None)
    current = flatten(_plain(config))
    implied |= values_that_hold(cases, current)
    defaults, own = variants.defaults(str(model.variant), current)
    defaults |= implied
    unset = {key for key, value in current.items() if value == "???"}
    if current["model.pretrained"] is None:
        unset.add("model.pretrained")
    for key in unset & defaults.keys():
        OmegaConf.update(config, key, defaults[key])
    own_lines = [key for key in given if key.startswith(_CONDITIONAL)]
    own -= implied.keys()
    own |= {key for key in implied if any(line.endswith(f".{key}") for line in own_lines)}
    return defaults, own & unset


def _expand_roles(settings: dict[str, Any], overrides: list[str], defaults: dict[str, Any]) -> None:
    """Replace each choice named in `roles` with its settings, then apply the roles' overrides."""
    model = [
        f"model={settings['model']['family']}",
        f"model.variant={settings['model']['variant']}",
    ]
    search_path = [text for text in overrides if key_of(text) == SEARCH_PATH]
    for name, role in settings["roles"].items():
        if not isinstance(role, dict):
            continue
        for group in ("model", "precision", "adapter", "optim"):
            if not isinstance(choice := role.get(group), str):
                continue
            if group == "model":
                raise UserError(f"roles.{name}.model takes keys, such as its .pretrained")
            own = _with_defaults([*search_path, *model, f"{group}={choice}"]).settings[group]
            if group == "precision":  # the variant's schedule is the student's
                own |= {key: 0 for key in ("start", "damping") if key in own}
            if group == "optim":  # and so are the lr and the like that the variant would fill
                unfilled = _plain(_hydra_compose([*search_path, f"optim={choice}"])[0])[group]
                own = {key: v for key, v in own.items() if unfilled[key] != "???"}
            role[group] = own
    given = flatten(settings)
    unset = {k: v for k, v in defaults.items() if is_inside_a_role(k) and k not in given}
    for key, value in (unset | parse_values(list(filter(is_inside_a_role, overrides)))).items():
        settings |= merged(settings, nest(key, value))


def _known_keys(overrides: Sequence[str]) -> list[str]:
    """Return the groups, and the keys that exist under the user's choices among them."""
    choices = [text for text in overrides if text.partition("=")[0] in (*groups(), SEARCH_PATH)]
    try:
        return groups() + list(flatten(_plain(_hydra_compose(choices)[0])))
    except HydraException:
        return groups()


def _choices_with(key: str) -> list[str]:
    """Return the choices that have this key, such as `strategy=fsdp` for `strategy.ring`."""
    group = key.partition(".")[0]
    files = sorted((CONFIG_DIR / group).glob("*.yaml")) if group.isidentifier() else []
    choices = [f"{group}={path.stem}" for path in files]
    return [choice for choice in choices if key in flatten(_plain(_hydra_compose([choice])[0]))]


def _plain(config: Any, resolve: bool = False) -> dict[str, Any]:
    container = OmegaConf.to_container(config, resolve=resolve, throw_on_missing=resolve)
    return cast(dict[str, Any], container)
