"""Layouts that list their samples: in a table, in two files of lines, or in a file of prompts."""

import math
import re
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from videodit.core.console import counted
from videodit.core.errors import UserError
from videodit.core.limits import MAX_PIXELS, MAX_SIDE, MAX_TEXT_BYTES
from videodit.data.layouts.dataset import (
    Base,
    Dataset,
    Item,
    LayoutOptions,
    as_posix,
    choose_base,
    is_media,
)
from videodit.data.layouts.sidecars import text_if_any
from videodit.data.layouts.tables import (
    IMAGES,
    KNOWN,
    OPTIONS,
    Columns,
    Row,
    choose_columns,
    is_remark,
    read_table,
    tidy,
)
from videodit.data.shards.index import INVERTED_MASK
from videodit.files.text import check_size, printable, read_text

# The trainer that writes a table with these columns.
_WRITERS = [
    ({"path", "cap"}, "FastVideo"),
    ({"caption", "image_path", "video_path"}, "FastVideo validation"),
    ({"caption", "video_path"}, "musubi-tuner"),
    ({"caption", "image_path"}, "musubi-tuner"),
    ({"caption", "video"}, "LTX-2 trainer"),
    ({"caption", "media_path"}, "LTX-2 trainer"),
    ({"prompt", "video"}, "DiffSynth-Studio"),
    ({"prompt", "image"}, "DiffSynth-Studio"),
]
_MORE_LISTS = {"images": "source", "controls": "control", "masks": "mask"}
_PICTURE = ("image", "i")
_OTHER_TRAINERS = re.compile(r"[a-z]|fs|ei|cn|ci|neg|negative(_prompt)?|(ctrl|control)_\w+")
"""Flags that other trainers' files have, and that are ignored here."""
_FLAG = re.compile(r"(?<!\S)--([A-Za-z][\w-]*)(?:=|(?!\S))")


def table(path: Path, options: LayoutOptions) -> Dataset:
    """List the samples of a CSV, JSON or Parquet file, one for each row."""
    named = [tidy(name) for name in (options.video_column, options.caption_column) if name]
    rows = read_table(path, [*KNOWN, *named])
    if not rows:
        raise UserError(f"{path} lists no samples")
    present = list(dict.fromkeys(column for row in rows for column in row))
    columns = choose_columns(path, present, options)
    writer = _writer(path, set(present))
    for number, row in enumerate(rows, start=1):
        cell = row.get(columns.caption or "")
        if cell and isinstance(cell[0] if isinstance(cell, list) else cell, dict | list):
            raise UserError(f"{path}, row {number}, has an object as {columns.caption}: write text")

    # FastVideo's paths start in videos/, and Primus's in data/.
    folders = ["videos", ".", "data"] if writer == "FastVideo" else [".", "data", "videos"]
    names = [name for row in rows for c in columns.targets for name in _texts(row.get(c))]
    base = choose_base(names, [path.parent / folder for folder in folders], options.root)
    # A column that names no file at all, such as audio=yes, is just another column.
    extras = {
        column: kind
        for column, kind in columns.extras.items()
        if any(base.locate(text) for row in rows for text in _texts(row.get(column)))
    }
    columns = replace(columns, extras=extras)
    prompts = writer == "FastVideo validation" or not columns.targets
    items = [_item(row, number, columns, base, prompts) for number, row in enumerate(rows, start=1)]
    notes: list[str] = []
    if options.split == "val":
        items, notes = _as_previews(path, rows, items, columns, base)
    used = [*columns.targets, *filter(None, [columns.caption]), *columns.extras]
    others = [column for column in present if column not in used]
    if prompts:
        followed = OPTIONS if options.split == "val" else ()
        notes += note_of_ignored(path, "columns", (c for c in others if c not in followed))
    unread = [
        f"{path} names pictures in the column {column}, which is not read: rename it to "
        "control_video, mask, source_image or reference_image, or remove it"
        for column in others
        if column not in KNOWN and not re.search("thumb|poster|preview|cover", column)
        if any(is_media(t) and base.locate(t) for row in rows for t in _texts(row.get(column)))
    ]
    is_pairs = columns.caption is None and "source" in columns.extras.values()
    layout = f"{writer} ({path.name}: {', '.join(used)})"
    return Dataset(layout, items, not is_pairs, listed=True, notes=notes, unread=unread)


def _as_previews(
    path: Path, rows: list[Row], items: list[Item], columns: Columns, base: Base
) -> tuple[list[Item], list[str]]:
    """Give each row its options, and keep the prompt of one whose video is missing."""
    previews, unscored = [], []
    for number, (row, item) in enumerate(zip(rows, items, strict=True), start=1):
        if item.problem:
            rest = {c: v for c, v in row.items() if c not in columns.targets or c in IMAGES}
            prompt = _item(rest, number, columns, base, prompts=True)
            if prompt.caption and not prompt.problem:
                unscored.append(item.name)
                item = prompt
        asked = _options_in(row, f"{path}, row {number}") if not item.problem else {}
        previews.append(replace(item, own={**item.own, **asked}))
    some = ", ".join(unscored[:3]) + (" and others" if unscored[3:] else "")
    note = f"{counted(len(unscored), 'prompt')} will be sampled and not scored, for want of {some}"
    return previews, [note] if unscored else []


def two_lists(
    videos: Path, prompts: Path, others: Sequence[Path], options: LayoutOptions
) -> Dataset:
    """List the samples of a file of video paths and a file of captions, paired line by line.

    Of the `others` beside them, one such as `masks.txt` is a further column.
    """
    lists = {"video": videos, "prompt": prompts}
    lists |= {column: f for f in others if (column := _MORE_LISTS.get(f.stem.lower()))}
    cells = {
        column: [line.strip() for line in read_text(path).rstrip().split("\n")]
        for column, path in lists.items()
    }
    names = cells["video"]
    for column, path in list(lists.items())[1:]:
        counts = f"{videos} has {len(names)} lines and {path} has {len(cells[column])}"
        for file, lines in [(videos, names), (path, cells[column])]:
            if "" in lines:
                raise UserError(
                    f"{counts}, and line {lines.index('') + 1} of {file.name} is blank: "
                    "fill it, or remove that line from both"
                )
        if len(names) != len(cells[column]):
            raise UserError(f"{counts}: line n of one must go with line n of the other")
    base = choose_base(
        names, [videos.parent, videos.parent / videos.stem, videos.parent / "videos"], options.root
    )
    columns = Columns(["video"], "prompt", {column: column for column in list(lists)[2:]})
    rows = (dict(zip(cells, line, strict=True)) for line in zip(*cells.values(), strict=True))
    items = [_item(row, n, columns, base, prompts=False) for n, row in enumerate(rows, start=1)]
    firsts = {
        f: text_if_any(f).partition("\n")[0].strip() for f in others if f not in lists.values()
    }
    unread = [
        f"{file} lists pictures, and is not read: rename it to images.txt, controls.txt or "
        "masks.txt, or move it away"
        for file, first in firsts.items()
        if is_media(first) and first not in names and base.locate(first)
    ]
    return Dataset(f"two lists ({videos.name}, {prompts.name})", items, listed=True, unread=unread)


def _writer(path: Path, present: set[str]) -> str:
    if path.name == "meta.jsonl":
        return "Primus"
    if path.name == "validation.json":
        return "FastVideo validation"
    if any(column.endswith(("file_name", "file_names")) for column in present):
        return "Hugging Face videofolder"
    return next((name for columns, name in _WRITERS if columns <= present), "a table")


def _item(row: Row, number: int, columns: Columns, base: Base, prompts: bool) -> Item:
    """Make a sample of a row. With `prompts`, an image is its source, and it needs no target."""
    named: dict[str, list[str]] = defaultdict(list)
    for column in columns.targets:
        is_source = column in IMAGES and (prompts or bool(named["target"]))
        if is_source or not named["target"]:
            named["source" if is_source else "target"] += _texts(row.get(column))
    for column, kind in columns.extras.items():
        named[kind] += _texts(row.get(column))
    target, *more = named.pop("target", None) or [""]
    named["reference"] += more

    name = printable(as_posix(target)) or f"row {number}"
    if not target and not prompts:
        return Item(name, None, problem="it names no video")
    found = {
        text: base.locate(text) for texts in [[target], *named.values()] for text in texts if text
    }
    if lost := [text for text, path in found.items() if path is None]:
        return Item(name, None, problem=printable(base.not_found(lost[0])))
    paths = {text: path for text, path in found.items() if path}
    used = {*columns.targets, columns.caption, *columns.extras}
    caption: str | Path = printable(next(iter(_texts(row.get(columns.caption or ""))), ""))
    if re.fullmatch(r".{1,255}\.(txt|caption)", written := str(caption)):
        caption = base.locate(written) or caption
        if caption == written and " " not in written:
            return Item(name, None, problem=base.not_found(written))
    is_inverted = INVERTED_MASK in columns.extras and _texts(row.get(INVERTED_MASK))
    return Item(
        name,
        paths.get(target),
        caption,
        extras={kind: [paths[text] for text in texts] for kind, texts in named.items() if texts},
        columns={column: value for column, value in row.items() if column not in used},
        own={"inverts_mask": True} if is_inverted else {},
    )


def _texts(cell: Any) -> list[str]:
    """Return a cell's non-empty values as text. It may hold nothing, one value or a list."""
    values = cell if isinstance(cell, list) else [cell]
    texts = (str(v).strip() for v in values if v is not None and not isinstance(v, dict | list))
    return [text.replace("\r\n", "\n") for text in texts if text]


def prompt_lines(file: Path, options: LayoutOptions) -> Dataset:
    """List the prompts of a text file that has one on each line, as in `a cat --seed 3`."""
    items, ignored = [], set[str]()
    for number, line in enumerate(read_text(file).split("\n"), start=1):
        if not line.strip() or is_remark(line):
            continue
        where = f"{file}, line {number}"
        check_size(f"{where},", len(line.encode()), MAX_TEXT_BYTES)
        prompt, flags = _without_flags(line)
        own = _options_in(flags, where)
        if options.split == "train":  # where the run sets the seed and the size
            own = {}
        ignored |= {flag for flag in flags if OPTIONS.get(flag) not in own} - set(_PICTURE)
        extras, problem = {}, None
        if picture := next((flags[flag].strip("\"'") for flag in _PICTURE if flag in flags), None):
            base = choose_base([picture], [file.parent, Path.cwd()], options.root)
            if found := base.locate(picture):
                extras = {"source": [found]}
            else:
                problem = base.not_found(picture)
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


def _options_in(row: Mapping[str, Any], where: str) -> dict[str, Any]:
    """Return the numbers that a row's columns ask for. `where` is for the message."""
    found: dict[str, int | float] = {}
    for name, value in row.items():
        if name not in OPTIONS or value is None or not (text := str(value).strip()):
            continue
        option = OPTIONS[name]
        written = text.replace(",", ".") if option == "strength" else text  # as in `0,6`
        try:
            number = int(written) if written.lstrip("-").isdigit() else float(written)
            if option == "strength" and math.isfinite(number):
                found[option] = float(number)
                continue
        except (ValueError, OverflowError):
            number = math.nan
        if number % 1 == 0 and (option == "seed" or 0 < number <= MAX_SIDE):
            found[option] = int(number)
            continue
        kind = {"strength": "a number", "seed": "a whole number"}
        wanted = kind.get(option, f"a whole number from 1 to {MAX_SIDE:,}")
        raise UserError(f"{where}: {name} is {text[:40]}, which should be {wanted}")
    if found.get("height", 1) * found.get("width", 1) > MAX_PIXELS:
        raise UserError(f"{where} asks for over {MAX_PIXELS:,} pixels: lower its height and width")
    return found


def note_of_ignored(file: Path, kind: str, names: Iterable[str]) -> list[str]:
    """Return a note that names a file's flags, keys or columns without effect, if it has any."""
    listed = ", ".join(sorted(names))
    return [f"{file.name} has {kind} that are ignored: {listed}"] if listed else []
