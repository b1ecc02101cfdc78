"""The YAML files that come with videodit."""

from functools import cache
from pathlib import Path
from typing import Any

from omegaconf import OmegaConf

_IN_WHEEL = Path(__file__).with_name("hydra")
CONFIG_DIR = _IN_WHEEL if _IN_WHEEL.is_dir() else Path(__file__).parents[3] / "configs" / "hydra"


@cache
def groups() -> list[str]:
    """Return the names, such as `precision`, that take a choice."""
    return sorted(path.name for path in CONFIG_DIR.iterdir() if path.is_dir())


@cache
def read_shipped(file: Path) -> Any:
    """Return the content of a shipped file, which callers share and must not change."""
    return OmegaConf.to_container(OmegaConf.load(file))


def shipped_targets(group: str) -> dict[str, str]:
    """Return the `_target_` of each of a group's choices that names one, by the choice's name."""
    files = sorted((CONFIG_DIR / group).glob("*.yaml")) if group in groups() else []
    return {f.stem: target for f in files if (target := read_shipped(f).get("_target_"))}
