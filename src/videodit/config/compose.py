"""Overrides to a checked Config. Torch is imported only once the early checks have passed."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

import hydra
from hydra.errors import HydraException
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
    key_of,
    parse_values,
    quote_text,
)
from videodit.config.variants import Variants
from videodit.core.errors import UserError
from videodit.core.imports import make_importable
from videodit.core.nesting import flatten, merged, nest

if TYPE_CHECKING:
    from videodit.config.specs import Config

OmegaConf.register_new_resolver("videodit.count", len, replace=True)


def compose(
    overrides: Sequence[str] = (), *, config_dir: str | PathLike[str] | None = None
) -> "Config":
    """The config of `python train.py OVERRIDES`, such as `["precision=nvfp4_qat", "seed=1"]`.

    `config_dir` is `--config-dir`: a folder of more choices, and of the modules that they name.
    Raises `UserError` for anything that can be found wrong without reading data or weights.
    """
    if isinstance(overrides, str):
        raise UserError(f"compose takes a list of overrides: use compose({overrides.split()})")
    for override in filter(is_for_hydra, overrides):
        fix = "add -m" if "launcher" in override else "use run.dir for the folder"
        raise UserError(f"{key_of(override)} has no effect on a single run: {fix}")
    own = [] if config_dir is None else [config_dir_override(config_dir)]
    settings, defaults = _with_defaults([*own, *overrides])
    with _explained(settings):
        check_early(settings, defaults)
    return checked(settings)


def composed_settings(overrides: Sequence[str]) -> dict[str, Any]:
    return _with_defaults(overrides)[0]


def _with_defaults(overrides: Sequence[str]) -> tuple[dict[str, Any], dict[str, Any]]:
    """The settings, and their variant's defaults."""
    try:
        quoted = [quote_text(override) for override in overrides]
        composed = _hydra_compose([text for text in quoted if not _is_inside_a_role(text)])
        defaults = _fill_defaults(composed, folders := config_dirs(quoted))
        make_importable(folders)
        settings = _plain(composed, resolve=True)
        _expand_roles(settings, quoted, defaults)
    except (HydraException, OmegaConfBaseException) as error:
        message = explain_composition(error, lambda: _known_keys(overrides), _choices_with)
        raise UserError(message) from None
    return settings, defaults


def checked(settings: dict[str, Any]) -> "Config":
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


def _fill_defaults(config: DictConfig, folders: list[Path]) -> dict[str, Any]:
    """Keys that are still `???` take what the method `implies`, or else the variant's values.

    The result is all of those defaults, by dotted key.
    """
    model = config.model
    variants = Variants(str(model.family), folders)
    model.variant = model.variant or variants.for_pretrained(model.pretrained)
    with open_dict(config.method):
        implied = flatten(_plain(config.method.pop("implies", OmegaConf.create())))
    current = flatten(_plain(config))
    defaults = variants.defaults(str(model.variant), current) | implied
    for key, value in defaults.items():
        if current.get(key) == "???" or (key == "model.pretrained" and current[key] is None):
            OmegaConf.update(config, key, value)
    return defaults


def _is_inside_a_role(override: str) -> bool:
    """Such a key, as `roles.critic.optim.lr`, is in no YAML. The section's own class checks it."""
    return key_of(override).startswith("roles.") and key_of(override).count(".") > 2


def _expand_roles(settings: dict[str, Any], overrides: list[str], defaults: dict[str, Any]) -> None:
    """Put each choice's settings in the place of its name, and then the keys inside it."""
    model = [
        f"model={settings['model']['family']}",
        f"model.variant={settings['model']['variant']}",
    ]
    search_path = [text for text in overrides if key_of(text) == SEARCH_PATH]
    for name, role in settings["roles"].items():
        for group in ("model", "precision", "adapter", "optim") if isinstance(role, dict) else ():
            if not isinstance(choice := role.get(group), str):
                continue
            if group == "model":
                raise UserError(f"roles.{name}.model takes keys, such as its .pretrained")
            own = composed_settings([*search_path, *model, f"{group}={choice}"])[group]
            if group == "precision":  # the variant's schedule is the student's
                own |= {key: 0 for key in ("start", "damping") if key in own}
            if group == "optim":  # and so are the rate and the like that the variant would fill
                unfilled = _plain(_hydra_compose([*search_path, f"optim={choice}"]))[group]
                own = {key: v for key, v in own.items() if unfilled[key] != "???"}
            role[group] = own
    given = flatten(settings)
    unset = {k: v for k, v in defaults.items() if _is_inside_a_role(k) and k not in given}
    for key, value in (unset | parse_values(list(filter(_is_inside_a_role, overrides)))).items():
        settings |= merged(settings, nest(key, value))


def _known_keys(overrides: Sequence[str]) -> list[str]:
    """The groups, and the keys that exist under the user's choices among them."""
    groups = [path.name for path in CONFIG_DIR.iterdir() if path.is_dir()]
    choices = [text for text in overrides if text.partition("=")[0] in (*groups, SEARCH_PATH)]
    try:
        return groups + list(flatten(_plain(_hydra_compose(choices))))
    except HydraException:
        return groups


def _choices_with(key: str) -> list[str]:
    """Such as `strategy=fsdp`, for a key that only some choices of a group have."""
    group = key.partition(".")[0]
    files = sorted((CONFIG_DIR / group).glob("*.yaml")) if group.isidentifier() else []
    choices = [f"{group}={path.stem}" for path in files]
    return [choice for choice in choices if key in flatten(_plain(_hydra_compose([choice])))]


def _plain(config: Any, resolve: bool = False) -> dict[str, Any]:
    container = OmegaConf.to_container(config, resolve=resolve, throw_on_missing=resolve)
    return cast(dict[str, Any], container)
