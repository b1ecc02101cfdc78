"""musubi-tuner's dataset TOML, which names folders and JSON Lines files."""

import tomllib
from pathlib import Path
from typing import Any

from videodit.core.errors import UserError
from videodit.data.layouts.dataset import Dataset, Item, LayoutOptions
from videodit.data.layouts.folders import sidecars
from videodit.data.layouts.media_paths import choose_base
from videodit.data.layouts.metadata import table
from videodit.data.text import read_metadata

_LISTS = ("video_jsonl_file", "image_jsonl_file")
_FOLDERS = ("video_directory", "image_directory")


def is_dataset_toml(path: Path) -> bool:
    return path.suffix == ".toml" and b"[[datasets]]" in path.read_bytes()


def musubi(path: Path, options: LayoutOptions) -> Dataset:
    """List the samples that a TOML names. Its sizes, lengths and repeats are not read."""
    try:
        settings = tomllib.loads(read_metadata(path))
        sections = [settings.get("general", {}) | section for section in settings["datasets"]]
    except (tomllib.TOMLDecodeError, KeyError, TypeError) as error:
        raise UserError(f"{path} is not a TOML with [[datasets]] sections ({error})") from None
    items = [item for section in sections for item in _section(path, section, options)]
    return Dataset(f"musubi-tuner ({path.name})", items, listed=True)


def _section(path: Path, section: dict[str, Any], options: LayoutOptions) -> list[Item]:
    def named(*keys: str) -> Path | None:
        written = next((str(section[key]) for key in keys if key in section), None)
        if written is None:
            return None
        base = choose_base([written], [path.parent], options.root)
        if (found := base.locate(written)) is None:
            raise UserError(f"{path}: {base.not_found(written)}")
        return found

    if rows := named(*_LISTS):
        return table(rows, options).items
    if folder := named(*_FOLDERS):
        suffix = str(section.get("caption_extension", "txt")).lstrip(".").lower()
        return sidecars(folder, named("control_directory"), suffix).items
    raise UserError(f"{path} has a dataset with none of {', '.join(_LISTS + _FOLDERS)}")
