"""A family's files of defaults, such as `configs/hydra/model/wan/nano.yaml`.

Beside its values, a file may name another to start from in `like`, and may have values that hold
only under some setting, as `when: {KEY=VALUE: values}`. An optional `grid` repeats the model's own
`Geometry`, so that a size that does not fit is refused before torch is imported.
"""

from collections.abc import Mapping
from functools import cache
from pathlib import Path
from typing import Any

from omegaconf import OmegaConf

from videodit.core.errors import UserError
from videodit.core.nesting import flatten


def variant_for(folder: Path, pretrained: str | None) -> str:
    """A variant's Hub id, or a folder of that name, brings its defaults with it."""
    if pretrained is None:
        return "nano"
    for name, preset in _presets(folder).items():
        hub_id = preset.get("model", {}).get("pretrained")
        if hub_id and _model_of(hub_id) == _model_of(str(pretrained)):
            return name
    return "pretrained"


def variant_defaults(folder: Path, variant: str, settings: Mapping[str, Any]) -> dict[str, Any]:
    """By dotted key, as `settings` are."""
    if variant not in (presets := _presets(folder)):
        raise UserError(
            f"model.variant={variant} does not exist for {folder.name}: "
            f"use one of {', '.join(presets)}"
        )
    preset = dict(presets[variant])
    like, cases = preset.pop("like", None), preset.pop("when", {})
    defaults = (variant_defaults(folder, like, settings) if like else {}) | flatten(preset)
    for condition, values in cases.items():
        key, _, value = condition.partition("=")
        defaults |= flatten(values) if str(settings.get(key)) == value else {}
    return defaults


@cache
def _presets(folder: Path) -> dict[str, Any]:
    files = sorted(folder.glob("*.yaml"))
    return {file.stem: OmegaConf.to_container(OmegaConf.load(file)) for file in files}


def _model_of(hub_id: str) -> str:
    return Path(hub_id).name.lower().removesuffix("-diffusers")
