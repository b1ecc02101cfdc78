"""musubi-tuner's dataset TOML, which names folders and JSON Lines files, and how to cut them.

`data/buckets.py` makes the samples that a section's settings ask for.
"""

import math
import re
from collections import defaultdict
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import (
    BaseModel,
    BeforeValidator,
    Field,
    PositiveFloat,
    PositiveInt,
    ValidationError,
)

from videodit.core.errors import UserError
from videodit.core.limits import MAX_PIXELS, MAX_REPEATS, MAX_SETTINGS_BYTES, MAX_SIDE
from videodit.data.layouts.dataset import (
    Dataset,
    Item,
    LayoutOptions,
    choose_base,
    extension,
    in_natural_order,
    is_media,
    stem_key,
)
from videodit.data.layouts.folders import find_companions
from videodit.data.layouts.metadata import note_of_ignored, table
from videodit.data.layouts.sidecars import Sidecars, check_none_unused
from videodit.data.layouts.tables import read_toml
from videodit.data.shards.index import Skip
from videodit.files.text import printable, read_text
from videodit.media.read import IMAGE_EXTENSIONS, VIDEO_EXTENSIONS

_LISTS = ("video_jsonl_file", "image_jsonl_file")
_FOLDERS = {"video_directory": VIDEO_EXTENSIONS, "image_directory": IMAGE_EXTENSIONS}
_OF_FILES = (*_LISTS, *_FOLDERS, "control_directory", "caption_extension")
_OF_VIDEOS = {"target_frames", "frame_extraction", "frame_stride", "frame_sample", "max_frames"}
_INSTEAD = {"batch_size": " (use data.batch_size)", "cache_directory": " (see videodit encode)"}
_Side = Annotated[int, Field(ge=1, le=MAX_SIDE)]
_Size = Annotated[
    tuple[_Side, _Side], BeforeValidator(lambda n: [n, n] if isinstance(n, int) else n)
]


class _Cutting(BaseModel):
    """The settings of a section that go with each of its files. Those left out are the run's."""

    resolution: _Size = (1, 1)
    enable_bucket: bool = False
    bucket_no_upscale: bool = False
    num_repeats: int = Field(default=1, ge=0, le=MAX_REPEATS)
    target_frames: list[PositiveInt] = Field(default=[1], min_length=1)
    frame_extraction: Literal["head", "chunk", "slide", "uniform", "full"] = "head"
    frame_stride: PositiveInt = 1
    frame_sample: int = Field(default=1, ge=1, le=MAX_REPEATS)
    max_frames: PositiveInt = 129
    source_fps: PositiveFloat = 1


def is_dataset_toml(path: Path) -> bool:
    """Return whether a file is a TOML with datasets. One that is broken must not pass for other."""
    if extension(path) != "toml" or "datasets" not in read_text(path, MAX_SETTINGS_BYTES):
        return False
    sections = read_toml(path).get("datasets")
    return isinstance(sections, list) and any(isinstance(section, dict) for section in sections)


def musubi(path: Path, options: LayoutOptions) -> Dataset:
    """List the files that a TOML names, as musubi-tuner finds them, and its unread keys."""
    settings = read_toml(path)
    try:
        sections = [settings.get("general", {}) | section for section in settings["datasets"]]
    except (KeyError, TypeError):
        raise UserError(f"{path} is not a TOML with [[datasets]] sections") from None
    items, folders, unread = list[Item](), list[Path](), list[str]()
    for section in sections:
        try:
            own = _Cutting.model_validate(section).model_dump(mode="json", exclude_unset=True)
        except ValidationError as error:
            (key, *_), problem = error.errors()[0]["loc"], error.errors()[0]["msg"]
            raise UserError(f"{path} has {key} = {section[str(key)]!r}: {problem}") from None
        if math.prod(own.get("resolution", ())) > MAX_PIXELS:
            raise UserError(f"{path} has a resolution of over {MAX_PIXELS:,} pixels: lower it")
        if own.get("num_repeats", 1) * own.get("frame_sample", 1) > MAX_REPEATS:
            raise UserError(
                f"{path} makes over {MAX_REPEATS:,} samples of a file: lower num_repeats"
            )
        if not any(key.startswith("video_") for key in section):
            own = {k: v for k, v in own.items() if k not in _OF_VIDEOS}
        found = _files(path, section, options, folders)
        items += [replace(item, own={**item.own, **own}) for item in found.items]
        unread += found.unread
    items = Sidecars(options.caption_column).fill(items)
    files = [file for folder in dict.fromkeys(folders) for file in sorted(folder.glob("[!.]*"))]
    check_none_unused(items, files)

    known = {*_OF_FILES, *_Cutting.model_fields, "general", "datasets"}
    ignored = {key for keys in [settings, *sections] for key in keys} - known
    used = {file for item in items for file in (item.target, item.caption)}
    unused = [
        Skip(printable(other), f"it is no sample of {path.name}")
        for other in files
        if other not in used and other not in (path, *folders)
    ]
    notes = note_of_ignored(path, "keys", (key + _INSTEAD.get(key, "") for key in ignored))
    return Dataset(
        f"musubi-tuner ({path.name})", items, listed=True, unused=unused, notes=notes, unread=unread
    )


def _files(
    path: Path, section: dict[str, Any], options: LayoutOptions, folders: list[Path]
) -> Dataset:
    """List a section's files, and add any folder of theirs to `folders`."""

    def named(key: str) -> Path | None:
        if key not in section:
            return None
        base = choose_base([written := str(section[key])], [path.parent], options.root)
        if (found := base.locate(written)) is None:
            raise UserError(f"{path}: {base.not_found(written)}")
        return found

    if rows := next(filter(None, map(named, _LISTS)), None):
        return table(rows, options)
    if (key := next((key for key in _FOLDERS if key in section), None)) is None:
        raise UserError(f"{path} has a dataset with none of {', '.join([*_LISTS, *_FOLDERS])}")
    folder, controls = named(key), named("control_directory")
    if folder is None or not folder.is_dir():
        raise UserError(f"{path} has {key} = {section[key]!r}, which is not a folder")
    folders.append(folder)
    suffix = str(section.get("caption_extension", ".txt"))
    suffix = suffix if "." in suffix else f".{suffix}"
    files = [f for f in sorted(folder.glob("[!.]*")) if is_media(f) and not f.is_dir()]
    captions: dict[Path, str | Path] = {
        file: own if (own := folder / f"{file.stem}{suffix}").is_file() else "" for file in files
    }
    companions = find_companions(captions, folder)
    # A sample's controls are `name.png`, or else `name_0.png` and `name_1.png`.
    exact, numbered = defaultdict(list), defaultdict(list)
    pictures = [f for f in controls.glob("[!.]*") if is_media(f)] if controls else []
    for file in in_natural_order(pictures):
        stem = stem_key(Path(file.name))
        exact[stem].append(file)
        if match := re.fullmatch(r"(.+)_\d+", stem):
            numbered[match[1]].append(file)
    items, by_stem = [], {**numbered, **exact}
    for file in files:  # and none in its subfolders
        if extension(file) in _FOLDERS[key] and file not in companions:
            item = Item(printable(file.name), file, captions[file])
            if controls:  # its files there, or a folder of frames of its name
                frames = [controls / file.stem] if (controls / file.stem).is_dir() else None
                if control := by_stem.get(stem_key(Path(file.name))) or frames:
                    item = replace(item, extras={"control": control})
                else:
                    item = replace(item, problem=f"it has no control in {controls}")
            items.append(item)
    return Dataset(key, items)
