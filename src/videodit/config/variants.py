"""A family's files of defaults, such as `configs/hydra/model/wan/nano.yaml`.

Beside its values, a file may name another to start from in `like`, and may have values that hold
only under some settings, as `when: {KEY=VALUE and KEY!=VALUE: values}`. An optional `grid` repeats
the model's own `Geometry`, so that a size that does not fit is refused before torch is imported.
"""

import ast
from collections.abc import Mapping, Sequence
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from pkgutil import resolve_name
from typing import Any

from videodit.config.targets import CONFIG_DIR, is_shipped, shipped_targets, target_class
from videodit.config.yaml_files import read_yaml, yaml_files
from videodit.core.errors import UserError
from videodit.core.spec import flatten


class Variants:
    """The variants of one model family, both the shipped ones and those in `--config-dir`.

    As in Hydra's groups, a user's file does not displace a shipped one of the same name.
    """

    def __init__(self, family: str, config_dirs: Sequence[Path] = ()) -> None:
        folders = [folder / "model" / family for folder in (*config_dirs, CONFIG_DIR)]
        self._family = family
        self.files = {name: f for folder in folders for name, f in yaml_files(folder).items()}

    def for_pretrained(self, pretrained: str | None) -> str:
        """Return the variant whose Hub id matches `pretrained`, which may be a folder's name."""
        if pretrained is None:
            return "nano"
        for name, file in self.files.items():
            hub_id = flatten(read_yaml(file)).get("model.pretrained")
            if hub_id and _model_of(str(hub_id)) == _model_of(str(pretrained)):
                return name
        return "pretrained"

    def defaults(
        self, variant: str, settings: Mapping[str, Any]
    ) -> tuple[dict[str, Any], set[str]]:
        """Return the variant's defaults under `settings`, and which of them the user's files give.

        All keys are dotted.
        """
        chain: dict[Path, dict[str, Any]] = {}
        name = variant
        while name:
            if (file := self.files.get(name)) is None:
                fix = f"use one of {', '.join(self.files)}"
                if not self.files:
                    fix = f"add model/{self._family}/{name}.yaml to --config-dir"
                raise UserError(f"model.variant={name} does not exist for {self._family}: {fix}")
            if file in chain:
                raise UserError(f"{file} is like itself, in the end: remove one `like`")
            chain[file] = read_yaml(file)
            name = str(chain[file].pop("like", None) or "")
        chain[CONFIG_DIR / "any_variant.yaml"] = read_yaml(CONFIG_DIR / "any_variant.yaml")
        weights = (
            each.get("model.pretrained") for each in [settings, *map(flatten, chain.values())]
        )
        settings = {**settings, "model.pretrained": next(filter(None, weights), None)}
        defaults: dict[str, Any] = {}
        own: set[str] = set()
        for file, content in reversed(chain.items()):
            conditional = values_that_hold(content.pop("when", None) or {}, settings)
            values = flatten(content) | conditional
            defaults |= values
            own = own - values.keys() if is_shipped(file) else own | values.keys()
        return defaults, own


def values_that_hold(cases: Any, settings: Mapping[str, Any]) -> dict[str, Any]:
    """Return the values, by dotted key, of those cases of a `when` whose conditions all hold."""
    if not isinstance(cases, dict) or not all(
        "=" in str(text) and isinstance(values, dict) for text, values in cases.items()
    ):
        raise UserError("`when` should hold lines such as `KEY=VALUE: {optim: {lr: 1.0e-4}}`")
    found: dict[str, Any] = {}
    for text, values in cases.items():
        conditions = (condition.partition("=") for condition in text.split(" and "))
        if all(
            _equals(settings, key.strip("! "), value.strip()) != key.endswith("!")
            for key, _, value in conditions
        ):
            found |= flatten(values)
    return found


def _equals(settings: Mapping[str, Any], key: str, value: str) -> bool:
    """Return whether a setting has this value. A `_target_` may also name a subclass of it."""
    found, (group, _, leaf) = settings.get(key), key.rpartition(".")
    if found is None or isinstance(found, bool):
        return value.lower().replace("null", "none") == str(found).lower()
    if isinstance(found, int | float):
        return value in (str(float(found)), f"{found:g}", str(found))
    if leaf != "_target_" or found in shipped_targets(group).values():  # those need no import
        return str(found) == value
    try:
        own = target_class({leaf: found}, object, group.capitalize())
    except UserError as error:
        raise UserError(f"{group}: {error}") from None
    try:
        return issubclass(own, resolve_name(value))
    except (ImportError, AttributeError, ValueError):  # a user's variant may name a missing class
        return False


@cache
def library_constant(name: str) -> Any:
    """Return a literal such as `package.module.NAME` from its source.

    Importing a module of diffusers' would import torch, for which a config error must not wait.
    """
    package, *modules, constant = name.split(".")
    spec = find_spec(package)
    assert spec and spec.origin
    file = Path(spec.origin).parent.joinpath(*modules).with_suffix(".py")
    assignments = (n for n in ast.parse(file.read_bytes()).body if isinstance(n, ast.Assign))
    return next(
        ast.literal_eval(n.value) for n in assignments if ast.unparse(n.targets[0]) == constant
    )


def _model_of(hub_id: str) -> str:
    return Path(hub_id).name.lower().removesuffix("-diffusers")
