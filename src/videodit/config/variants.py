"""A family's files of defaults, such as `configs/hydra/model/wan/nano.yaml`.

Beside its values, a file may name another to start from in `like`, and may have values that hold
only under some setting, as `when: {KEY=VALUE: values}`. An optional `grid` repeats the model's own
`Geometry`, so that a size that does not fit is refused before torch is imported. `was`
holds the first release's value of each default that has changed since, which its runs keep.
"""

import ast
from collections.abc import Mapping, Sequence
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from pkgutil import resolve_name
from typing import Any

import yaml
from omegaconf import OmegaConf

from videodit.config.isolation import CONFIG_DIR
from videodit.config.targets import target_class
from videodit.core.errors import UserError, first_line
from videodit.core.nesting import flatten

WAS = "was."


class Variants:
    """The variants of one model family, both the shipped ones and those in `--config-dir`.

    As in Hydra's groups, a user's file does not displace a shipped one of the same name.
    """

    def __init__(self, family: str, config_dirs: Sequence[Path] = ()) -> None:
        folders = [folder / "model" / family for folder in (*config_dirs, CONFIG_DIR)]
        self._family = family
        self.files = {f.stem: f for folder in folders for f in sorted(folder.glob("*.yaml"))}

    def for_pretrained(self, pretrained: str | None) -> str:
        """Return the variant whose Hub id matches `pretrained`, which may be a folder's name."""
        if pretrained is None:
            return "nano"
        for name, file in self.files.items():
            hub_id = _pretrained(file)
            if hub_id and _model_of(hub_id) == _model_of(str(pretrained)):
                return name
        return "pretrained"

    def defaults(
        self, variant: str, settings: Mapping[str, Any], inherit: bool = False
    ) -> tuple[dict[str, Any], set[str]]:
        """Return the variant's defaults under `settings`, and which come from the user's files.

        All keys are dotted. With `inherit`, a condition on a `_target_` holds for subclasses too.
        """
        files, name = [], variant
        while name:
            if name not in self.files:
                fix = f"use one of {', '.join(self.files)}"
                if not self.files:
                    fix = f"add model/{self._family}/{name}.yaml to --config-dir"
                raise UserError(f"model.variant={name} does not exist for {self._family}: {fix}")
            if self.files[name] in files:
                raise UserError(f"{files[-1]} is like {name}, which is like it: remove one `like`")
            files.append(self.files[name])
            name = _read(files[-1]).get("like")
        weights = [settings.get("model.pretrained"), *map(_pretrained, files)]
        settings = {**settings, "model.pretrained": next(filter(None, weights), None)}
        defaults: dict[str, Any] = {}
        own: set[str] = set()
        for file in [CONFIG_DIR / "any_variant.yaml", *reversed(files)]:
            values = {key: v for key, v in _read(file).items() if key not in ("like", "when")}
            values = flatten(values) | holding(_read(file).get("when", {}), settings, inherit)
            defaults = overlaid(defaults, values)
            own = own - values.keys() if file.is_relative_to(CONFIG_DIR) else own | values.keys()
        return defaults, own


def holding(cases: Mapping[str, Any], settings: Mapping[str, Any], inherit: bool) -> dict[str, Any]:
    """Return the values, by dotted key, of the cases of a `when` whose conditions hold."""

    def holds(condition: str) -> bool:
        key, _, value = condition.partition("=")
        is_negated, key = key.endswith("!"), key.removesuffix("!")
        is_met = str(settings.get(key)) == value or (inherit and _derives(settings, key, value))
        return is_met != is_negated

    met = [values for text, values in cases.items() if all(map(holds, text.split(" and ")))]
    return {key: value for values in met for key, value in flatten(values).items()}


def _read(file: Path) -> dict[str, Any]:
    try:
        return _parsed(file.read_text(encoding="utf-8"))
    except yaml.YAMLError as error:
        raise UserError(f"{file} is not a YAML file: {first_line(error)}") from None


def _pretrained(file: Path) -> str | None:
    return _read(file).get("model", {}).get("pretrained")


def overlaid(under: Mapping[str, Any], over: Mapping[str, Any]) -> dict[str, Any]:
    """Return defaults with others laid over them. A default that is replaced loses its `was`."""
    return {key: v for key, v in under.items() if key.removeprefix(WAS) not in over} | dict(over)


def _derives(settings: Mapping[str, Any], key: str, base: str) -> bool:
    """Return whether `key` is a `_target_` that names a subclass of the class `base`."""
    group, _, leaf = key.rpartition(".")
    if leaf != "_target_" or key not in settings:
        return False
    try:
        own = target_class({leaf: settings[key]}, object, group.capitalize())
    except UserError as error:
        raise UserError(f"{group}: {error}") from None
    try:
        return issubclass(own, resolve_name(base))
    except (ImportError, AttributeError, ValueError):  # a user's variant may name a missing class
        return False


@cache
def _parsed(text: str) -> Any:
    return OmegaConf.to_container(OmegaConf.create(text))


@cache
def library_constant(name: str) -> Any:
    """Return a literal such as `package.module.NAME` from its source, which spares the import."""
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
