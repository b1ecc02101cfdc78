"""Layouts that are only files: sidecar captions, and FlowInOne's `input/` and `output/`."""

import json
import os
import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from videodit.core.errors import UserError
from videodit.core.inventory import is_sample
from videodit.core.text import read_text
from videodit.data.layouts.dataset import (
    Dataset,
    Item,
    extension,
    in_natural_order,
    printable,
    stem_key,
    visible_files,
)
from videodit.data.layouts.media_paths import as_posix
from videodit.data.shards.index import Skip
from videodit.media.read import IMAGE_EXTENSIONS, MEDIA_EXTENSIONS, VIDEO_EXTENSIONS

_SIDECARS = "files with .txt captions"
_THUMBNAILS = set(IMAGE_EXTENSIONS) - {"heic", "heif", "hif"}  # those are a Live Photo's picture


def lone_file(path: Path) -> Dataset:
    caption = _captions(path.parent.iterdir()).get(stem_key(path), "")
    return Dataset("a single file", [Item(printable(path.name), path, caption)], has_captions=False)


def matched_files(paths: Sequence[Path]) -> Dataset:
    """List the files that a glob matched, each with the .txt caption beside it."""
    parents = {path.parent for path in paths}
    captions, top = _captions(f for p in parents for f in p.iterdir()), os.path.commonpath(parents)
    items = [
        Item(printable(os.path.relpath(p, top)), p, captions.get(stem_key(p), ""))
        for p in _without_samples(list(paths), captions)
    ]
    return Dataset(_SIDECARS, items)


def sidecars(folder: Path, listed: Mapping[str, Sequence[str]] | None = None) -> Dataset:
    """List a folder's videos and images, each with the caption file beside it.

    `listed` has captions by file name, which come first. Each of a file's makes a sample.
    """
    files = visible_files(folder)
    captions, media = _captions(files), _media(files)
    videos = {stem_key(file) for file in files if extension(file) in VIDEO_EXTENSIONS}
    kept, stems = set(_without_samples(media, captions)), set(map(stem_key, media))
    items, unknown, unused = [], [], []
    for file in files:
        name, stem, kind = printable(file.relative_to(folder)), stem_key(file), extension(file)
        if kind in MEDIA_EXTENSIONS and file not in kept:
            unused.append(Skip(name, "videodit generated it, and it has no caption"))
        elif kind in _THUMBNAILS and stem in videos:
            unused.append(Skip(name, "it is taken for the thumbnail of the video of its name"))
        elif kind in MEDIA_EXTENSIONS:
            texts = (listed or {}).get(unicodedata.normalize("NFC", name), ())
            beside = Item(name, file, captions.get(stem, ""))
            items += [Item(name, file, text) for text in texts] or [beside]
        elif kind != "txt" and stem in captions and stem not in stems:
            stems.add(stem)
            problem = "it has a caption, but is not a known kind of video or image: convert it"
            unknown.append(Item(name, None, problem=problem))
        elif kind != "txt":
            unused.append(Skip(name, "it is not a known kind of video or image"))
    alone = (file for stem, file in captions.items() if stem not in stems)
    why = "it is a caption with no video or image of its name"
    unused += [Skip(printable(file.relative_to(folder)), why) for file in alone]
    return Dataset(_SIDECARS, items + unknown, unused=unused)


def listed_captions(file: Path) -> Dataset | None:
    """List diffusion-pipe's layout, if this JSON file has captions under the names of files."""
    try:
        stored = json.loads(read_text(file))
    except (ValueError, RecursionError):
        return None  # as a table, it gets its error
    if not (isinstance(stored, dict) and _media(map(Path, stored))):
        return None
    listed = {}
    for name, value in stored.items():
        texts = value if isinstance(value, list) else [value]
        if not all(isinstance(text, str) for text in texts):
            raise UserError(f"{file} should have a caption, or a list of them, for {name}")
        listed[unicodedata.normalize("NFC", as_posix(name))] = [printable(t).strip() for t in texts]
    found = sidecars(file.parent, listed)
    present = {unicodedata.normalize("NFC", item.name) for item in found.items}
    why = f"{file.name} names it, and it is not there"
    lost = [Item(printable(name), None, problem=why) for name in listed if name not in present]
    unused = [other for other in found.unused if other.name != file.name]
    return Dataset(f"diffusion-pipe ({file.name})", found.items + lost, unused=unused)


def with_control(item: Item, file: Path, folder: Path, by_stem: Mapping[str, list[Path]]) -> Item:
    """Give a sample its files in a folder of controls, or a folder of frames of its name there."""
    frames = [folder / file.stem] if (folder / file.stem).is_dir() else None
    if control := by_stem.get(stem_key(Path(file.name))) or frames:
        return replace(item, extras={"control": control})
    return replace(item, problem=f"it has no control in {folder}")


def pairs(folder: Path) -> Dataset:
    """List FlowInOne's pairs: each file in `output/`, with its source from `input/`."""
    inputs, outputs = folder / "input", folder / "output"
    sources = {stem_key(f.relative_to(inputs)): f for f in _media(visible_files(inputs))}
    files = visible_files(outputs)
    captions, items = _captions(files), []
    for file in _media(files):
        name = file.relative_to(outputs)
        source = sources.pop(stem_key(name), None)
        extras = {"source": [source]} if source else {}
        problem = None if source else "it has no partner in input/"
        caption = captions.get(stem_key(file), "")
        items.append(Item(printable(name), file, caption, extras, problem=problem))
    for source in sources.values():
        name = source.relative_to(inputs)
        items.append(Item(printable(name), None, problem="it has no partner in output/"))
    used = {file for item in items for file in (item.target, item.caption)}
    others = (f for f in [*visible_files(inputs), *files] if f not in used and not _media([f]))
    unused = [Skip(printable(f.relative_to(folder)), "it belongs to no pair") for f in others]
    return Dataset("FlowInOne pairs", items, has_captions=False, unused=unused)


def _media(files: Iterable[Path]) -> list[Path]:
    return [file for file in files if extension(file) in MEDIA_EXTENSIONS]


def _without_samples(files: list[Path], captions: dict[str, Path]) -> list[Path]:
    """Leave out generated samples, unless they have been given captions or are all there is."""
    return [file for file in files if stem_key(file) in captions or not is_sample(file)] or files


def _captions(files: Iterable[Path]) -> dict[str, Path]:
    return {stem_key(file): file for file in files if extension(file) == "txt"}


def control_files(folder: Path) -> dict[str, list[Path]]:
    """Return musubi-tuner's controls by sample: `name.png`, or `name_0.png` and `name_1.png`."""
    exact, numbered = defaultdict(list), defaultdict(list)
    for file in in_natural_order(_media(folder.glob("[!.]*"))):
        stem = stem_key(Path(file.name))
        exact[stem].append(file)
        if match := re.fullmatch(r"(.+)_\d+", stem):
            numbered[match[1]].append(file)
    return {**numbered, **exact}
