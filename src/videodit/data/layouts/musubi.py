"""musubi-tuner's dataset TOML, which names folders and JSON Lines files, and how to cut them.

`data/cuts.py` makes the samples that a section's settings ask for.
"""

import tomllib
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import (
    BaseModel,
    BeforeValidator,
    Field,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    ValidationError,
)

from videodit.core.errors import UserError
from videodit.core.text import read_text
from videodit.data.layouts.dataset import Dataset, Item, LayoutOptions, extension, printable
from videodit.data.layouts.folders import control_files, with_control
from videodit.data.layouts.media_paths import choose_base
from videodit.data.layouts.metadata import table
from videodit.data.shards.index import Skip
from videodit.media.read import IMAGE_EXTENSIONS, VIDEO_EXTENSIONS

_LISTS = ("video_jsonl_file", "image_jsonl_file")
_FOLDERS = {"video_directory": VIDEO_EXTENSIONS, "image_directory": IMAGE_EXTENSIONS}
_OF_FILES = (*_LISTS, *_FOLDERS, "control_directory", "caption_extension")
_OF_VIDEOS = {"target_frames", "frame_extraction", "frame_stride", "frame_sample", "max_frames"}
_INSTEAD = {"batch_size": " (use data.batch_size)", "cache_directory": " (see videodit encode)"}


def _square_if_one(size: object) -> object:
    return [size, size] if isinstance(size, int) else size


class _Cutting(BaseModel):
    """The settings of a section that go with each of its files. Those left out are the run's."""

    resolution: Annotated[tuple[PositiveInt, PositiveInt], BeforeValidator(_square_if_one)] = (1, 1)
    enable_bucket: bool = False
    bucket_no_upscale: bool = False
    num_repeats: NonNegativeInt = 1
    target_frames: list[PositiveInt] = Field(default=[1], min_length=1)
    frame_extraction: Literal["head", "chunk", "slide", "uniform", "full"] = "head"
    frame_stride: PositiveInt = 1
    frame_sample: PositiveInt = 1
    max_frames: PositiveInt = 129
    source_fps: PositiveFloat = 1


def is_dataset_toml(path: Path) -> bool:
    return path.suffix == ".toml" and b"[[datasets]]" in path.read_bytes()


def musubi(path: Path, options: LayoutOptions) -> Dataset:
    """List the files that a TOML names, as musubi-tuner finds them, and its unread keys."""
    try:
        settings = tomllib.loads(read_text(path))
        sections = [settings.get("general", {}) | section for section in settings["datasets"]]
    except (tomllib.TOMLDecodeError, KeyError, TypeError) as error:
        raise UserError(f"{path} is not a TOML with [[datasets]] sections ({error})") from None
    items, folders = list[Item](), list[Path]()
    for section in sections:
        own = _cutting(path, section)
        items += [replace(i, own={**i.own, **own}) for i in _files(path, section, options, folders)]

    known = {*_OF_FILES, *_Cutting.model_fields, "general", "datasets"}
    ignored = sorted({key for keys in [settings, *sections] for key in keys} - known)
    listed = ", ".join(key + _INSTEAD.get(key, "") for key in ignored)
    used = {file for item in items for file in (item.target, item.caption)}
    unused = [
        Skip(printable(other), "musubi-tuner would not read it either")
        for folder in dict.fromkeys(folders)
        for other in sorted(folder.glob("[!.]*"))
        if other not in used and other not in (path, *folders)
    ]
    notes = [f"{path.name} has keys that are ignored: {listed}"] if ignored else []
    return Dataset(f"musubi-tuner ({path.name})", items, listed=True, unused=unused, notes=notes)


def _cutting(path: Path, section: dict[str, Any]) -> dict[str, Any]:
    try:
        own = _Cutting.model_validate(section).model_dump(mode="json", exclude_unset=True)
    except ValidationError as error:
        (key, *_), problem = error.errors()[0]["loc"], error.errors()[0]["msg"]
        raise UserError(f"{path} has {key} = {section[str(key)]!r}: {problem}") from None
    is_of_videos = any(key.startswith("video_") for key in section)
    return own if is_of_videos else {k: v for k, v in own.items() if k not in _OF_VIDEOS}


def _files(
    path: Path, section: dict[str, Any], options: LayoutOptions, folders: list[Path]
) -> list[Item]:
    """List a section's files, and add any folder of theirs to `folders`."""

    def named(key: str) -> Path | None:
        if key not in section:
            return None
        base = choose_base([written := str(section[key])], [path.parent], options.root)
        if (found := base.locate(written)) is None:
            raise UserError(f"{path}: {base.not_found(written)}")
        return found

    if rows := next(filter(None, map(named, _LISTS)), None):
        return table(rows, options).items
    if (key := next((key for key in _FOLDERS if key in section), None)) is None:
        raise UserError(f"{path} has a dataset with none of {', '.join([*_LISTS, *_FOLDERS])}")
    folder, controls = named(key), named("control_directory")
    if folder is None or not folder.is_dir():
        raise UserError(f"{path} has {key} = {section[key]!r}, which is not a folder")
    folders.append(folder)
    suffix = str(section.get("caption_extension", ".txt"))
    suffix = suffix if "." in suffix else f".{suffix}"
    items, by_stem = [], control_files(controls) if controls else {}
    for file in sorted(folder.glob("[!.]*")):  # and none in its subfolders
        if extension(file) in _FOLDERS[key] and not file.is_dir():
            caption = folder / f"{file.stem}{suffix}"
            item = Item(printable(file.name), file, caption if caption.is_file() else "")
            items.append(with_control(item, file, controls, by_stem) if controls else item)
    return items
