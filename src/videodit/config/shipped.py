"""The YAML files that come with videodit."""

import re
from functools import cache
from pathlib import Path

_IN_WHEEL = Path(__file__).with_name("hydra")
CONFIG_DIR = _IN_WHEEL if _IN_WHEEL.is_dir() else Path(__file__).parents[3] / "configs" / "hydra"


@cache
def groups() -> list[str]:
    """Return the names, such as `precision`, that take a choice."""
    return sorted(path.name for path in CONFIG_DIR.iterdir() if path.is_dir())


def is_shipped(file: Path) -> bool:
    """Return whether a YAML file comes with videodit. Users may add their own among those."""
    return file in _listed()


@cache
def _listed() -> set[Path]:
    return {CONFIG_DIR / name for name in (CONFIG_DIR / "shipped.txt").read_text().split()}


@cache
def shipped_targets(group: str) -> dict[str, str]:
    """Return the `_target_` of each of a group's choices that names one of videodit's classes."""
    files = sorted((CONFIG_DIR / group).glob("*.yaml")) if group in groups() else []
    named = {f.stem: re.search(rb"^_target_: (videodit\S+)", f.read_bytes(), re.M) for f in files}
    return {choice: target[1].decode() for choice, target in named.items() if target}
