"""What a prompt of `data.val` may ask for itself: a seed, a size, a picture, a LoRA's strength."""

import math
import re
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from videodit.core.errors import UserError
from videodit.data.layouts.dataset import Item
from videodit.data.layouts.media_paths import choose_base

_NAMES = {
    "seed": ("seed", "d"),
    "height": ("height", "h"),
    "width": ("width", "w"),
    "frames": ("frames", "num_frames", "f"),
    "strength": ("strength", "lora_strength", "lora_scale", "m"),
    "image": ("image", "i"),
}
"""Each option's column or flag. The letters are musubi-tuner's and ai-toolkit's."""
_BY_NAME = {name: option for option, names in _NAMES.items() for name in names}
_FLAG = re.compile(r"\s--([a-z_]+)\s+")
_LARGEST_SIZE = 16_384


def options_in(row: Mapping[str, Any], where: str) -> dict[str, Any]:
    """Return the numbers that a row's columns ask for. `where` is for the message."""
    found = {}
    for name, value in row.items():
        if (option := _BY_NAME.get(name, "image")) != "image" and value not in (None, ""):
            found[option] = _number(option, str(value), f"{where}: {name}")
    return found


def with_flags(item: Item, file: Path, root: Path | None) -> tuple[Item, list[str]]:
    """Take the flags, as in `a cat --seed 3`, off a prompt. Also return those that are unknown."""
    prompt, *rest = _FLAG.split(str(item.caption))
    flags = dict(zip(rest[::2], map(str.strip, rest[1::2]), strict=True))
    own = options_in(flags, f"{file}, {item.name}")
    item = replace(item, caption=prompt.strip(), own=own)
    if picture := flags.get("image") or flags.get("i"):
        base = choose_base([picture], [file.parent, Path.cwd()], root)
        found = base.locate(picture)
        problem = None if found else base.not_found(picture)
        item = replace(item, extras={"source": [found]} if found else {}, problem=problem)
    return item, [f"--{flag}" for flag in flags if flag not in _BY_NAME]


def _number(option: str, text: str, where: str) -> int | float:
    try:
        number = int(text) if text.strip().lstrip("-").isdigit() else float(text)
    except ValueError:
        number = math.nan
    if option == "strength" and math.isfinite(number):
        return float(number)
    if number % 1 == 0 and (option == "seed" or 0 < number <= _LARGEST_SIZE):
        return int(number)
    kind = {"strength": "a number", "seed": "a whole number"}
    wanted = kind.get(option, f"a whole number from 1 to {_LARGEST_SIZE:,}")
    raise UserError(f"{where} is {text}, which should be {wanted}")
