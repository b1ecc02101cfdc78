"""A family's files of defaults, such as `configs/hydra/model/wan/nano.yaml`.

Beside its values, a file may name another to start from in `like`, and may have values that hold
only under some setting, as `when: {KEY=VALUE: values}`. An optional `grid` repeats the model's own
`Geometry`, so that a size that does not fit is refused before torch is imported.
"""

from collections.abc import Mapping, Sequence
from functools import cache
from pathlib import Path
from typing import Any

import yaml
from omegaconf import OmegaConf

from videodit.config.isolation import CONFIG_DIR
from videodit.core.errors import UserError, first_line
from videodit.core.nesting import flatten


class Variants:
    def __init__(self, family: str, config_dirs: Sequence[Path] = ()) -> None:
        """As in Hydra's groups, a user's file does not displace a shipped one of its name."""
        folders = [folder / "model" / family for folder in (*config_dirs, CONFIG_DIR)]
        self._family = family
        self.files = {f.stem: f for folder in folders for f in sorted(folder.glob("*.yaml"))}

    def for_pretrained(self, pretrained: str | None) -> str:
        """A variant's Hub id, or a folder of that name, brings its defaults with it."""
        if pretrained is None:
            return "nano"
        for name in self.files:
            hub_id = self._read(name).get("model", {}).get("pretrained")
            if hub_id and _model_of(hub_id) == _model_of(str(pretrained)):
                return name
        return "pretrained"

    def defaults(self, variant: str, settings: Mapping[str, Any]) -> dict[str, Any]:
        """By dotted key, as `settings` are."""
        if variant not in self.files:
            fix = f"use one of {', '.join(self.files)}"
            fix = fix if self.files else f"add model/{self._family}/{variant}.yaml to --config-dir"
            raise UserError(f"model.variant={variant} does not exist for {self._family}: {fix}")
        preset = dict(self._read(variant))
        like, cases = preset.pop("like", None), preset.pop("when", {})
        defaults = (self.defaults(like, settings) if like else {}) | flatten(preset)
        for condition, values in cases.items():
            key, _, value = condition.partition("=")
            defaults |= flatten(values) if str(settings.get(key)) == value else {}
        return defaults

    def _read(self, name: str) -> dict[str, Any]:
        try:
            return _parsed(self.files[name].read_text(encoding="utf-8"))
        except yaml.YAMLError as error:
            raise UserError(f"{self.files[name]} is no YAML: {first_line(error)}") from None


@cache
def _parsed(text: str) -> Any:
    return OmegaConf.to_container(OmegaConf.create(text))


def _model_of(hub_id: str) -> str:
    return Path(hub_id).name.lower().removesuffix("-diffusers")
