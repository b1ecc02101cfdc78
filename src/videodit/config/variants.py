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
        for name in self.files:
            hub_id = self._read(name).get("model", {}).get("pretrained")
            if hub_id and _model_of(hub_id) == _model_of(str(pretrained)):
                return name
        return "pretrained"

    def defaults(
        self, variant: str, settings: Mapping[str, Any], inherit: bool = False
    ) -> dict[str, Any]:
        """Return the variant's defaults under `settings`. Both are by dotted key.

        With `inherit`, a condition on a `_target_` holds for that class's subclasses too.
        """
        if variant not in self.files:
            fix = f"use one of {', '.join(self.files)}"
            if not self.files:
                fix = f"add model/{self._family}/{variant}.yaml to --config-dir"
            raise UserError(f"model.variant={variant} does not exist for {self._family}: {fix}")
        preset = dict(self._read(variant))
        like, cases = preset.pop("like", None), preset.pop("when", {})
        defaults = overlaid(self.defaults(like, settings, inherit) if like else {}, flatten(preset))
        for condition, values in cases.items():
            key, _, value = condition.partition("=")
            if str(settings.get(key)) == value or (inherit and _derives(settings, key, value)):
                defaults = overlaid(defaults, flatten(values))
        return defaults

    def _read(self, name: str) -> dict[str, Any]:
        try:
            return _parsed(self.files[name].read_text(encoding="utf-8"))
        except yaml.YAMLError as error:
            reason = first_line(error)
            raise UserError(f"{self.files[name]} is not a YAML file: {reason}") from None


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
