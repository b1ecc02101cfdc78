"""Layouts that are only files: sidecar captions, and FlowInOne's `input/` and `output/`."""

import json
import os
import re
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from videodit.core.errors import UserError
from videodit.data.layouts.dataset import (
    Dataset,
    Item,
    LayoutOptions,
    as_posix,
    extension,
    is_media,
    nfc,
    stem_key,
    visible_files,
)
from videodit.data.layouts.sidecars import (
    MEDIA_FOLDERS,
    TEXTS,
    Sidecars,
    check_none_unused,
    lacks_caption,
    text_if_any,
)
from videodit.data.layouts.tables import TABLE_EXTENSIONS
from videodit.data.shards.index import Skip
from videodit.files.inventory import is_sample
from videodit.files.text import printable, read_text
from videodit.media.read import IMAGE_EXTENSIONS, VIDEO_EXTENSIONS

_SIDECARS = "files with .txt captions"
_THUMBNAILS = set(IMAGE_EXTENSIONS) - {"heic", "heif", "hif"}  # those are a Live Photo's picture
_COMPANION = "masklabel|mask|matte|control|conditioning|condlabel|depth|canny|reference"
_COMPANION_NAME = re.compile(rf"(.+)[-_. ]({_COMPANION})", re.IGNORECASE)
_COMPANION_FOLDER = re.compile(rf"_?({_COMPANION}|pose)s?(_images|_videos)?", re.IGNORECASE)
_EXTRA_OF_WORD = {
    "masklabel": "mask",
    "mask": "mask",
    "matte": "mask",
    "control": "control",
    "conditioning": "control",
}


class _Companion(NamedTuple):
    """A picture that another trainer keeps beside a sample, such as its mask."""

    kind: str | None
    """The kind of extra that it is, or None for one that no task reads."""
    sample: Path | None
    """None if it is not clear whose it is."""


def lone_file(path: Path, options: LayoutOptions) -> Dataset:
    items = Sidecars(options.caption_column).fill([Item(printable(path.name), path)])
    about_it = (
        file
        for file in sorted(path.parent.glob("[!.]*"))
        if re.match(rf"{re.escape(path.stem)}[-_. ]", file.name)
        or (extension(file) in TABLE_EXTENSIONS and path.name in text_if_any(file))
    )
    if lacks_caption(items[0]):
        check_none_unused(items, list(about_it))
    return Dataset("a single file", items, has_captions=False)


def matched_files(paths: Sequence[Path], options: LayoutOptions) -> Dataset:
    """List the files that a glob matched, each with the caption beside it."""
    parents = {path.parent for path in paths}
    top, sidecars = Path(os.path.commonpath(parents)), Sidecars(options.caption_column)
    items, unused = _samples({p: [sidecars.caption(p)] for p in paths}, top)
    check_none_unused(items, [file for parent in parents for file in sorted(parent.glob("[!.]*"))])
    return Dataset(_SIDECARS, items, listed=sidecars.took_column, unused=unused)


def sidecars(
    folder: Path, options: LayoutOptions, listed: Mapping[str, Sequence[str]] | None = None
) -> Dataset:
    """List a folder's videos and images, each with the caption file beside it.

    `listed` has captions by file name, which come first. Each of a file's makes a sample.
    """
    files, beside = visible_files(folder), Sidecars(options.caption_column)
    videos = {stem_key(file) for file in files if extension(file) in VIDEO_EXTENSIONS}
    texts = {stem_key(file) for file in files if extension(file) in TEXTS}
    pictures = (f for f in files if extension(f) in _THUMBNAILS and nfc(f) not in texts)
    thumbnails = {file for file in pictures if stem_key(file) in videos}
    captions: dict[Path, Sequence[str | Path]] = {
        file: (listed or {}).get(nfc(printable(file.relative_to(folder)))) or [beside.caption(file)]
        for file in _media(files)
        if file not in thumbnails
    }
    items, unused = _samples(captions, folder)
    stems = set(map(stem_key, captions))
    for file in (f for f in files if f not in captions and f not in beside.taken):
        name, stem = printable(file.relative_to(folder)), stem_key(file)
        if file in thumbnails:
            unused.append(Skip(name, "it is taken for the thumbnail of the video of its name"))
        elif extension(file) in TEXTS:
            if stem not in stems:
                unused.append(Skip(name, "it is a caption with no video or image of its name"))
        elif file.suffix and stem in texts and stem not in stems:
            stems.add(stem)
            problem = "it has a caption, but is not a known kind of video or image: convert it"
            items.append(Item(name, None, problem=problem))
        else:
            unused.append(Skip(name, "it is not a known kind of video or image"))
    return Dataset(_SIDECARS, items, listed=beside.took_column, unused=unused)


def _samples(
    captions: Mapping[Path, Sequence[str | Path]], top: Path
) -> tuple[list[Item], list[Skip]]:
    """Make a sample of each caption of each file, but for companions and generated files."""
    # Generated files count if they have been given captions, or are all there is.
    files = [f for f in captions if any(captions[f]) or not is_sample(f)] or list(captions)
    left_out = dict.fromkeys(
        captions.keys() - files, "videodit generated it, and it has no caption"
    )
    extras: dict[Path, dict[str, list[Path]]] = defaultdict(dict)
    companions = find_companions({file: captions[file][0] for file in files}, top)
    for file, (kind, sample) in companions.items():
        if kind and sample:
            extras[sample].setdefault(kind, []).append(file)
        else:
            left_out[file] = "its name makes it a mask or a control (a caption makes it a sample)"
    items = [
        Item(printable(file.relative_to(top)), file, caption, extras.get(file, {}))
        for file in files
        if file not in companions
        for caption in captions[file]
    ]
    return items, [Skip(printable(f.relative_to(top)), why) for f, why in sorted(left_out.items())]


def find_companions(captions: Mapping[Path, str | Path], top: Path) -> dict[Path, _Companion]:
    """Return the files such as `a-masklabel.png`, `a_mask.png` and `control/a.mp4`, beside `a`."""
    marked: dict[Path, tuple[str, str, bool]] = {}
    for file, caption in captions.items():
        named = _COMPANION_NAME.fullmatch(file.stem)
        folders = map(_COMPANION_FOLDER.fullmatch, file.relative_to(top).parts[:-1])
        folder = next(filter(None, folders), None)
        kind = (named[2] if named else folder[1] if folder else "").lower()
        is_certain = kind.endswith("label")  # OneTrainer's, which a captioner may have gone over
        if is_certain or (kind and not text_if_any(caption)):
            is_certain |= bool(folder) and _EXTRA_OF_WORD.get(kind) == "mask"
            marked[file] = kind, nfc(named[1] if named else file.stem), is_certain

    def place(file: Path, stem: str) -> tuple[str, ...]:
        parts = file.relative_to(top).parts[:-1]
        own = (p for p in parts if not _COMPANION_FOLDER.fullmatch(p) and p not in MEDIA_FOLDERS)
        return (*own, stem)

    by_place, by_stem = {}, defaultdict(list)
    for file in (file for file in captions if file not in marked):
        by_place[place(file, nfc(file.stem))] = file
        by_stem[nfc(file.stem)].append(file)
    found = {}
    for file, (kind, stem, is_certain) in marked.items():
        namesakes = by_stem.get(stem, [])
        if namesakes or (is_certain and by_place):
            only = namesakes[0] if len(namesakes) == 1 else None
            found[file] = _Companion(
                _EXTRA_OF_WORD.get(kind), by_place.get(place(file, stem), only)
            )
    return found


def listed_captions(file: Path, options: LayoutOptions) -> Dataset | None:
    """List diffusion-pipe's layout, if this JSON file has captions under the names of files."""
    try:
        stored = json.loads(read_text(file))
    except (ValueError, RecursionError):
        return None  # as a table, it gets its error
    if not (isinstance(stored, dict) and any(map(is_media, stored))):
        return None
    listed = {}
    for name, value in stored.items():
        texts = value if isinstance(value, list) else [value]
        if not all(isinstance(text, str) for text in texts):
            raise UserError(f"{file} should have a caption, or a list of them, for {name}")
        listed[nfc(as_posix(name))] = [printable(t).strip() for t in texts]
    found = sidecars(file.parent, options, listed)
    present = {nfc(item.name) for item in found.items}
    why = f"{file.name} names it, and it is not there"
    lost = [Item(printable(name), None, problem=why) for name in listed if name not in present]
    check_none_unused(found.items, [f for f in visible_files(file.parent) if f != file])
    unused = [other for other in found.unused if other.name != file.name]
    return Dataset(f"diffusion-pipe ({file.name})", found.items + lost, unused=unused)


def pairs(folder: Path, options: LayoutOptions) -> Dataset:
    """List FlowInOne's pairs: each file in `output/`, with its source from `input/`."""
    inputs, outputs = folder / "input", folder / "output"
    sources = {stem_key(f.relative_to(inputs)): f for f in _media(visible_files(inputs))}
    files = visible_files(outputs)
    beside, items = Sidecars(options.caption_column), []
    for file in _media(files):
        name = file.relative_to(outputs)
        source = sources.pop(stem_key(name), None)
        extras = {"source": [source]} if source else {}
        problem = None if source else "it has no partner in input/"
        caption = beside.caption(file)
        items.append(Item(printable(name), file, caption, extras, problem=problem))
    for source in sources.values():
        name = source.relative_to(inputs)
        items.append(Item(printable(name), None, problem="it has no partner in output/"))
    others = (
        f for f in [*visible_files(inputs), *files] if f not in beside.taken and not is_media(f)
    )
    unused = [Skip(printable(f.relative_to(folder)), "it belongs to no pair") for f in others]
    return Dataset("FlowInOne pairs", items, has_captions=False, unused=unused)


def _media(files: Iterable[Path]) -> list[Path]:
    return [file for file in files if is_media(file)]
