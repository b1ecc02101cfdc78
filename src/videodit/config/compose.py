"""Composing a checked Config. Torch is imported only once the early checks have passed."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar, cast

import hydra
from hydra.core.global_hydra import GlobalHydra
from hydra.errors import HydraException
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf, open_dict
from omegaconf.errors import OmegaConfBaseException
from pydantic import ValidationError

from videodit.config.early import check_early
from videodit.config.isolation import CONFIG_DIR, own_hydra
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
from videodit.config.variants import WAS, Variants, library_constant, overlaid
from videodit.core.errors import UserError
from videodit.core.imports import make_importable
from videodit.core.nesting import flatten, merged, nest

if TYPE_CHECKING:
    from videodit.config.specs import Config

T = TypeVar("T")

OmegaConf.register_new_resolver("videodit.count", len, replace=True)
OmegaConf.register_new_resolver("videodit.constant", library_constant, replace=True)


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
    return _exact_or_inherited(_checked_config, [*own, *overrides])


def composed_settings(overrides: Sequence[str]) -> dict[str, Any]:
    """Return the composed settings as plain, nested values that nothing has checked yet."""
    settings = _exact_or_inherited(_with_defaults, overrides)[0]
    return {key: value for key, value in settings.items() if key not in ("given", "choices")}


def _exact_or_inherited(make: Callable[[Sequence[str], bool], T], overrides: Sequence[str]) -> T:
    """Call `make`. If it fails, let a user's classes take the defaults of those they derive from.

    They take them only then, since a command that composes without them must keep its settings.
    """
    try:
        return make(overrides, False)
    except UserError:
        if not any("_target_" in text or key_of(text) == SEARCH_PATH for text in overrides):
            raise
    return make(overrides, True)


def _checked_config(overrides: Sequence[str], inherit: bool) -> "Config":
    settings, defaults = _with_defaults(overrides, inherit)
    with _explained(settings):
        check_early(settings, defaults)
    return checked(settings)


def _with_defaults(
    overrides: Sequence[str], inherit: bool
) -> tuple[dict[str, Any], dict[str, Any]]:
    """Return the composed settings, and their variant's defaults by dotted key."""
    try:
        quoted = [quote_text(override) for override in overrides]
        for_hydra = [without_interpolation(text) for text in quoted if not is_inside_a_role(text)]
        composed = _hydra_compose(for_hydra)
        make_importable(folders := config_dirs(quoted))
        given, choices = _given_and_choices(for_hydra, folders)
        given |= {key_of(text) for text in quoted if is_inside_a_role(text)}
        defaults, earlier, own = _fill_defaults(composed, folders, inherit)
        settings = _plain(composed, resolve=True)
        _expand_roles(settings, quoted, defaults)
    except (HydraException, OmegaConfBaseException) as error:
        message = explain_composition(error, lambda: _known_keys(overrides), _choices_with)
        raise UserError(message) from None
    settings |= {"given": given | own, "choices": choices}
    return settings | ({"earlier_defaults": earlier} if earlier else {}), defaults


def checked(settings: dict[str, Any]) -> "Config":
    """Return the Config of these settings, or raise a UserError that names each wrong key."""
    from videodit.config.specs import Config

    with _explained(settings):
        return Config.model_validate(settings)


@contextmanager
def _explained(settings: dict[str, Any]) -> Iterator[None]:
    try:
        yield
    except ValidationError as error:
        raise UserError(explain_validation(error, flatten(settings))) from None


def _hydra_compose(overrides: list[str]) -> DictConfig:
    with own_hydra():
        return hydra.compose("train", overrides)


def _fill_defaults(
    config: DictConfig, folders: list[Path], inherit: bool
) -> tuple[dict[str, Any], dict[str, Any], set[str]]:
    """Fill each key that is still `???` from the method's `implies`, or else from the variant.

    Return all of those defaults, and what those that were used have been before, by dotted key.
    """
    model = config.model
    variants = Variants(str(model.family), folders)
    model.variant = model.variant or variants.for_pretrained(model.pretrained)
    with open_dict(config.method):
        implied = flatten(_plain(config.method.pop("implies", OmegaConf.create())))
    current = flatten(_plain(config))
    defaults, own = variants.defaults(str(model.variant), current, inherit)
    defaults = overlaid(defaults, implied)
    filled = set()
    for key, value in defaults.items():
        if current.get(key) == "???" or (key == "model.pretrained" and current[key] is None):
            OmegaConf.update(config, key, value)
            filled.add(key)
    earlier = {key: defaults[WAS + key] for key in filled if WAS + key in defaults}
    return defaults, earlier, (own - implied.keys()) & filled


def _given_and_choices(
    overrides: list[str], folders: list[Path]
) -> tuple[set[str], dict[str, str]]:
    """Return the keys and groups that the user's overrides and files set, and every choice."""
    with own_hydra():
        loader = GlobalHydra.instance().config_loader()
        listed = loader.compute_defaults_list("train", overrides, RunMode.RUN)
    given: set[str] = set()
    for each in listed.defaults if folders else ():
        files = (folder / f"{each.config_path}.yaml" for folder in (CONFIG_DIR, *folders))
        if file := next(filter(Path.is_file, files), None):
            content = _plain(OmegaConf.load(file))
            chosen = [g for e in content.pop("defaults", ()) if isinstance(e, dict) for g in e]
            flat = flatten(content, f"{each.package}." if each.package else "")
            keys = {key for key, value in flat.items() if value != "???"}
            if file.is_relative_to(CONFIG_DIR):
                given -= keys
            else:
                given |= keys | {group.split()[-1].lstrip("/") for group in chosen}
    given |= flatten(parse_values(overrides)).keys() - {SEARCH_PATH}
    choices = listed.overrides.known_choices.items()
    return given, {group: name for group, name in choices if name and "/" not in group}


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
            own = composed_settings([*search_path, *model, f"{group}={choice}"])[group]
            if group == "precision":  # the variant's schedule is the student's
                own |= {key: 0 for key in ("start", "damping") if key in own}
            if group == "optim":  # and so are the lr and the like that the variant would fill
                unfilled = _plain(_hydra_compose([*search_path, f"optim={choice}"]))[group]
                own = {key: v for key, v in own.items() if unfilled[key] != "???"}
            role[group] = own
    given = flatten(settings)
    unset = {k: v for k, v in defaults.items() if is_inside_a_role(k) and k not in given}
    for key, value in (unset | parse_values(list(filter(is_inside_a_role, overrides)))).items():
        settings |= merged(settings, nest(key, value))


def _known_keys(overrides: Sequence[str]) -> list[str]:
    """Return the groups, and the keys that exist under the user's choices among them."""
    groups = [path.name for path in CONFIG_DIR.iterdir() if path.is_dir()]
    choices = [text for text in overrides if text.partition("=")[0] in (*groups, SEARCH_PATH)]
    try:
        return groups + list(flatten(_plain(_hydra_compose(choices))))
    except HydraException:
        return groups


def _choices_with(key: str) -> list[str]:
    """Return the choices that have this key, such as `strategy=fsdp` for `strategy.ring`."""
    group = key.partition(".")[0]
    files = sorted((CONFIG_DIR / group).glob("*.yaml")) if group.isidentifier() else []
    choices = [f"{group}={path.stem}" for path in files]
    return [choice for choice in choices if key in flatten(_plain(_hydra_compose([choice])))]


def _plain(config: Any, resolve: bool = False) -> dict[str, Any]:
    container = OmegaConf.to_container(config, resolve=resolve, throw_on_missing=resolve)
    return cast(dict[str, Any], container)
