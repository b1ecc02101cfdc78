"""Layouts that are only files: sidecar captions, and FlowInOne's `input/` and `output/`."""

import os
import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path

from videodit.core.inventory import is_sample
from videodit.data.layouts.dataset import (
    Dataset,
    Item,
    extension,
    in_natural_order,
    printable,
    stem_key,
    visible_files,
)
from videodit.media.read import MEDIA_EXTENSIONS, VIDEO_EXTENSIONS

_SIDECARS = "files with .txt captions"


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


def sidecars(folder: Path, controls: Path | None = None, caption_extension: str = "txt") -> Dataset:
    """List a folder's videos and images, each with the caption file beside it.

    `controls` is musubi-tuner's folder of `name.png`, or `name_0.png`, `name_1.png`.
    """
    files = [f for f in visible_files(folder) if controls is None or not f.is_relative_to(controls)]
    captions = _captions(files, caption_extension)
    control_files = _controls(controls) if controls else {}
    videos = {stem_key(file) for file in files if extension(file) in VIDEO_EXTENSIONS}
    items = []
    for file in _without_samples(_media(files), captions):
        if extension(file) not in VIDEO_EXTENSIONS and stem_key(file) in videos:
            continue  # a video's thumbnail
        control = control_files.get(stem_key(Path(file.name)))
        items.append(
            Item(
                printable(file.relative_to(folder)),
                file,
                captions.get(stem_key(file), ""),
                extras={"control": control} if control else {},
                problem=f"it has no control in {controls}" if controls and not control else None,
            )
        )
    used = {stem_key(file) for file in _media(files)}
    for file in files:
        if (
            stem_key(file) in captions
            and stem_key(file) not in used
            and extension(file) != caption_extension
        ):
            used.add(stem_key(file))
            problem = "it has a caption, but is not a known kind of video or image: convert it"
            items.append(Item(printable(file.relative_to(folder)), None, problem=problem))
    return Dataset(_SIDECARS, items)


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
    return Dataset("FlowInOne pairs", items, has_captions=False)


def _media(files: Iterable[Path]) -> list[Path]:
    return [file for file in files if extension(file) in MEDIA_EXTENSIONS]


def _without_samples(files: list[Path], captions: dict[str, Path]) -> list[Path]:
    """Leave out generated samples, unless they have been given captions or are all there is."""
    return [file for file in files if stem_key(file) in captions or not is_sample(file)] or files


def _captions(files: Iterable[Path], suffix: str = "txt") -> dict[str, Path]:
    return {stem_key(file): file for file in files if extension(file) == suffix}


def _controls(folder: Path) -> dict[str, list[Path]]:
    exact, numbered = defaultdict(list), defaultdict(list)
    for file in in_natural_order(_media(visible_files(folder))):
        stem = stem_key(Path(file.name))
        exact[stem].append(file)
        if match := re.fullmatch(r"(.+)_\d+", stem):
            numbered[match[1]].append(file)
    return {**numbered, **exact}
