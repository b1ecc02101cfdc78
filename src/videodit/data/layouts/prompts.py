"""Files of prompts, and what each may ask for itself: a seed, a size, a picture, a strength."""

import math
import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from videodit.core.errors import UserError
from videodit.core.limits import MAX_PIXELS, MAX_SIDE, MAX_TEXT_BYTES
from videodit.data.layouts.dataset import Dataset, Item, LayoutOptions, choose_base
from videodit.data.layouts.tables import is_remark, tidy
from videodit.files.text import check_size, read_text

OPTIONS = {
    **dict.fromkeys(["seed", "d"], "seed"),
    **dict.fromkeys(["height", "h"], "height"),
    **dict.fromkeys(["width", "w"], "width"),
    **dict.fromkeys(["frames", "num_frames", "frame_count", "f"], "frames"),
    **dict.fromkeys(["strength", "lora_strength", "lora_scale", "network_multiplier"], "strength"),
    "m": "strength",
}
"""The option that each column or flag sets. The letters are musubi-tuner's and ai-toolkit's."""
_PICTURE = ("image", "i")
_OTHER_TRAINERS = re.compile(r"[a-z]|fs|ei|cn|ci|neg|negative(_prompt)?|(ctrl|control)_\w+")
"""Flags that other trainers' files have, and that are ignored here."""
_FLAG = re.compile(r"(?<!\S)--([A-Za-z][\w-]*)(?:=|(?!\S))")


def prompt_lines(file: Path, options: LayoutOptions) -> Dataset:
    """List the prompts of a text file that has one on each line, as in `a cat --seed 3`."""
    items, ignored = [], set[str]()
    for number, line in enumerate(read_text(file).split("\n"), start=1):
        if not line.strip() or is_remark(line):
            continue
        where = f"{file}, line {number}"
        check_size(f"{where},", len(line.encode()), MAX_TEXT_BYTES)
        prompt, flags = _without_flags(line)
        own = options_in(flags, where)
        if options.split == "train":  # where the run sets the seed and the size
            own = {}
        ignored |= {flag for flag in flags if OPTIONS.get(flag) not in own} - set(_PICTURE)
        extras, problem = {}, None
        if picture := next((flags[flag].strip("\"'") for flag in _PICTURE if flag in flags), None):
            base = choose_base([picture], [file.parent, Path.cwd()], options.root)
            found = base.locate(picture)
            extras, problem = (
                ({"source": [found]}, None) if found else ({}, base.not_found(picture))
            )
        items.append(Item(f"line {number}", None, prompt, extras, problem=problem, own=own))
    if not items:
        raise UserError(f"{file} has no prompts: write one on each line")
    notes = note_of_ignored(file, "flags", (f"--{flag}" for flag in ignored))
    return Dataset("a prompt on each line", items, notes=notes)


def _without_flags(line: str) -> tuple[str, dict[str, str]]:
    """Split a line into its prompt and its flags.

    The flags begin at the first one that is known or has a number, so `--cinematic style` is text.
    """
    if not (found := list(_FLAG.finditer(line))):
        return line.strip(), {}
    flags: dict[str, str] = {}
    end_of_prompt = len(line)
    for flag, end in zip(found, [*(each.start() for each in found[1:]), len(line)], strict=True):
        name, value = tidy(flag[1]), line[flag.end() : end].strip().removeprefix("=").strip()
        is_known = name in (*OPTIONS, *_PICTURE) or _OTHER_TRAINERS.fullmatch(name)
        if flags or is_known or re.fullmatch(r"\d[\d.,:]*", value):
            end_of_prompt = min(end_of_prompt, flag.start())
            flags[name] = value or "missing"
    return line[:end_of_prompt].strip(), flags


def options_in(row: Mapping[str, Any], where: str) -> dict[str, Any]:
    """Return the numbers that a row's columns ask for. `where` is for the message."""
    found = {
        OPTIONS[name]: _number(OPTIONS[name], str(value).strip(), f"{where}: {name}")
        for name, value in row.items()
        if name in OPTIONS and value is not None and str(value).strip()
    }
    if found.get("height", 1) * found.get("width", 1) > MAX_PIXELS:
        raise UserError(f"{where} asks for over {MAX_PIXELS:,} pixels: lower its height and width")
    return found


def note_of_ignored(file: Path, kind: str, names: Iterable[str]) -> list[str]:
    """Return a note that names a file's flags, keys or columns without effect, if it has any."""
    listed = ", ".join(sorted(names))
    return [f"{file.name} has {kind} that are ignored: {listed}"] if listed else []


def _number(option: str, text: str, where: str) -> int | float:
    written = text.replace(",", ".") if option == "strength" else text  # as in `0,6`
    try:
        number = int(written) if written.lstrip("-").isdigit() else float(written)
        if option == "strength" and math.isfinite(number):
            return float(number)
    except (ValueError, OverflowError):
        number = math.nan
    if number % 1 == 0 and (option == "seed" or 0 < number <= MAX_SIDE):
        return int(number)
    kind = {"strength": "a number", "seed": "a whole number"}
    wanted = kind.get(option, f"a whole number from 1 to {MAX_SIDE:,}")
    raise UserError(f"{where} is {text[:40]}, which should be {wanted}")
