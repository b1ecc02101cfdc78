"""Finding the caption file of a video or an image, and refusing captions that would go unused."""

import json
import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from videodit.core.errors import Unusable, UserError
from videodit.data.captions import caption_text
from videodit.data.layouts.dataset import Item, extension, is_media, nfc, stem_key
from videodit.data.layouts.tables import (
    CAPTIONS,
    KNOWN,
    TABLE_EXTENSIONS,
    TARGETS,
    is_caption_name,
    read_table,
    tidy,
)
from videodit.files.text import printable
from videodit.media.read import MEDIA_EXTENSIONS

TEXTS = ("txt", "caption")
MEDIA_FOLDERS = ("videos", "video", "clips", "images", "image", "photos", "media", "data")
"""The folders that may have a folder `captions` beside them."""
_UNREAD = ("captions", "cap", "tags", "text", "prompt")
_DOCUMENTS = ("md", "rtf", "doc", "docx", "odt", "yaml", "yml", "xls", "xlsx", "ods", "numbers")
_NO_CAPTION = re.compile(
    r"(\w+[-_ ])?(read_?me|licen[cs]e|copying|copyright|notice|notes?|credits|attributions?|"
    r"authors|about|info|changelog|todo|sources|urls|requirements|log|\w+sums|prompts)([-_. ].*)?",
    re.IGNORECASE,
)
_OF_A_CAMERA = {"sourcefile", "make", "camera", "lens", "iso", "exposure", "gps"}
_MEDIA_NAME = re.compile(rf"\w\.({'|'.join(MEDIA_EXTENSIONS)})\b", re.IGNORECASE)
_SENTENCE = re.compile(r"[^\W\d_] [^\W\d_]+ [^\W\d_]|[^\W\0-\xff]{4}")
_CAPTION_KEY = re.compile(
    r"""["'](\w*(caption|prompt)s?|text)["']\s*:[\s\[{]*["']\s*[^\s"']""", re.IGNORECASE
)


class Sidecars:
    """Finds `a.mp4`'s caption in `a.txt`, `a.mp4.txt`, `a.caption`, `a.json` or `captions/`."""

    def __init__(self, column: str | None) -> None:
        self._column = column and tidy(column)
        self._folders: dict[Path, dict[str, list[Path]]] = {}
        self.taken: set[Path] = set()
        """The files that have given a caption."""
        self.took_column = False
        """Whether `column` has chosen among the keys of a JSON file."""

    def fill(self, items: Iterable[Item]) -> list[Item]:
        """Return the samples, with the caption beside its file for each that has none."""
        return [
            replace(item, caption=self.caption(item.target))
            if not item.caption and isinstance(item.target, Path)
            else item
            for item in items
        ]

    def caption(self, file: Path) -> str | Path:
        """Return the file or the text of a caption, or an empty string if there is none."""
        folders = [file.parent, file.parent / "captions"]
        if file.parent.name.lower() in MEDIA_FOLDERS:
            folders.append(file.parent.parent / "captions")
        names, found = dict.fromkeys([nfc(file.stem), nfc(file.name)]), []
        for folder in folders:
            if folder not in self._folders:
                self._folders[folder] = defaultdict(list)
                for each in sorted(folder.glob("*"), reverse=True):  # `.txt` before `.caption`
                    self._folders[folder][nfc(each.stem)].append(each)
            found.append([each for name in names for each in self._folders[folder].get(name, ())])
        empty: str | Path = ""
        for texts in ([f for f in some if extension(f) in TEXTS] for some in found):
            self.taken.update(texts)
            filled = [text for text in texts if _is_filled(text)]
            if filled[1:] and len(set(map(text_if_any, filled))) > 1:
                raise UserError(
                    f"{file} has two captions, {filled[0].name} and {filled[1].name}: move one "
                    "of them away"
                )
            if filled:
                return filled[0]
            empty = empty or next(iter(texts), "")
        for record in (f for some in found for f in some if extension(f) == "json"):
            if text := self._in_json(record):
                self.taken.add(record)
                return text
        return empty

    def _in_json(self, file: Path) -> str:
        """Return the caption in a sample's JSON. A camera's has none."""
        text, stored = text_if_any(file), None
        with suppress(ValueError, RecursionError):
            stored = json.loads(text)
        values = stored if isinstance(stored, dict) else {"caption": stored}
        texts = {}
        for key, value in values.items():
            first = value[0] if isinstance(value, list) and value else value
            if isinstance(first, str) and first.strip():
                texts[tidy(key)] = first.strip()
        if texts.keys() & {"title", *_OF_A_CAMERA}:  # a photo service's, or a camera's
            texts.pop("description", None)
        keys = [key for key in CAPTIONS if key in texts]
        keys = keys or [k for k in texts if re.search("caption|prompt", k) and is_caption_name(k)]
        if self._column in texts:
            keys, self.took_column = [str(self._column)], True
        if len({texts[key] for key in keys}) > 1:
            raise UserError(
                f"{file} has more than one caption: choose among {', '.join(keys)} with "
                "data.caption_column=NAME, or --caption-column NAME for `videodit pack`"
            )
        if not keys and _CAPTION_KEY.search(text):
            raise UserError(
                f'{file} has a caption that cannot be read: write it as {{"caption": "TEXT"}}, or '
                "move the file away"
            )
        return printable(texts[keys[0]]) if keys else ""


def _is_filled(file: Path) -> bool:
    """Return whether a file holds more than a line end. Packing reports one that is unreadable."""
    with suppress(Unusable, OSError):
        return file.stat().st_size > 8 or bool(caption_text(file))
    return True


def text_if_any(caption: str | Path) -> str:
    """Return the text of a caption or a small file, or an empty string if it cannot be read."""
    with suppress(Unusable, OSError):
        return caption_text(caption)
    return ""


def lacks_caption(item: Item) -> bool:
    """Return whether a video or an image would train without a caption of its own."""
    is_filled = _is_filled(item.caption) if isinstance(item.caption, Path) else item.caption
    return item.target is not None and not item.problem and not is_filled


def is_record(file: Path) -> bool:
    """Return whether a file is one JSON object of facts, such as a camera's, and no table."""
    if extension(file) != "json":
        return False
    with suppress(ValueError, RecursionError):
        stored = json.loads(text := text_if_any(file))
        if isinstance(stored, dict) and not _CAPTION_KEY.search(text):
            keys = [tidy(key) for key, value in stored.items() if not isinstance(value, dict)]
            return not any(is_media(key) or key in ("data", "video", "video_path") for key in keys)
    return False


def caption_tables(
    candidates: Iterable[Path], files: Sequence[Path], or_lists: bool = False
) -> list[Path]:
    """Return the tables, by any name, that seem to caption some of these files.

    With `or_lists`, one that only lists them counts too.
    """
    stems, found = {nfc(file.stem) for file in files if is_media(file)}, []
    for table in candidates:
        parts = nfc(table.name).split(".")
        is_of_one_file = any(".".join(parts[:n]) in stems for n in range(1, len(parts)))
        if extension(table) == "json" and is_of_one_file:
            continue
        is_named_so = "caption" in table.stem.lower()
        if is_named_so or (not is_record(table) and _seems_to_list(table, stems, or_lists)):
            found.append(table)
    return found


def _seems_to_list(table: Path, stems: set[str], or_lists: bool) -> bool:
    try:
        rows = read_table(table, KNOWN)[:100]
        text = json.dumps(rows, ensure_ascii=False, default=str)
    except UserError:
        rows, text = [], text_if_any(table)
    columns = {column for row in rows for column in row}
    if columns & _OF_A_CAMERA and not _CAPTION_KEY.search(text):
        return False
    if any(map(is_media, columns)):  # it has no header, or its keys are the files
        return True
    has_targets = any(c in TARGETS or c.endswith(("file_name", "file_names")) for c in columns)
    firsts = {nfc(str(value)) for row in rows for value in list(row.values())[:1]}
    names_files = has_targets or _MEDIA_NAME.search(text) or stems & (firsts | columns)
    has_captions = any(map(is_caption_name, columns)) or _SENTENCE.search(text)
    return bool(names_files and has_captions) or (or_lists and has_targets)


def check_none_unused(items: Sequence[Item], files: Sequence[Path]) -> None:
    """Raise UserError if a sample lacks a caption while one of `files` looks like an unused one."""
    if not (lacking := [item for item in items if lacks_caption(item)]):
        return
    media = [file for file in files if is_media(file)]
    owned = {key for f in files if extension(f) not in TEXTS for key in (stem_key(f), nfc(f))}
    used = {item.caption for item in items}
    bare = {nfc(n) for i in lacking if isinstance(t := i.target, Path) for n in (t.stem, t.name)}
    for file in files:
        kind, stem = extension(file), nfc(file.stem)
        if file in used or kind not in (*TEXTS, *_UNREAD, *_DOCUMENTS) or not _is_filled(file):
            continue
        if kind not in TEXTS:
            is_caption = stem in bare or bool(re.search("caption|^metadata$", stem.lower()))
        elif _NO_CAPTION.fullmatch(stem) and stem not in bare:
            lines = text_if_any(file).split("\n")  # one for each sample would be its captions
            is_caption = stem.lower() == "prompts" and len(lines) == len(media) > 1
        else:
            is_caption = stem_key(file) not in owned
        if is_caption:
            raise _unused(file, lacking[0], "put each caption in a .txt file of its sample's name")
    tables = (file for file in files if extension(file) in TABLE_EXTENSIONS)
    if found := caption_tables(tables, media):
        raise _unused(found[0], lacking[0], "name that table in place of the files or their folder")


def _unused(file: Path, item: Item, fix: str) -> UserError:
    return UserError(
        f"{item.name} has no caption, and {file} is not used: {fix}. If it holds no captions, "
        "move it away"
    )
