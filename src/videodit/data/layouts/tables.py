"""Reading CSV, JSON, TOML and Parquet files as rows, and telling what each column holds."""

import csv
import io
import json
import re
import tomllib
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from videodit.core.errors import UserError
from videodit.core.imports import require
from videodit.core.limits import MAX_METADATA_BYTES, MAX_SETTINGS_BYTES
from videodit.data.layouts.dataset import LayoutOptions, extension, is_media
from videodit.files.text import check_size, read_text

TABLE_EXTENSIONS = ("csv", "tsv", "jsonl", "json", "parquet")
_DELIMITERS = ",;\t|"
_NOT_SPACE = re.compile(r"\S")
_TITLE_LINES = 10  # how far down a spreadsheet's header may stand
_REMARK = re.compile(
    r"\s*#+(\s.*)?|\s*(```+|~~~+)\w*\s*|[\d\s.,;|]*(grand |sub)?totals?[\d\s.,;:|]*", re.IGNORECASE
)

# Within each, a row's first non-empty one is taken. A row with a video and an image has the image
# as its source.
_VIDEOS = ("video", "video_path", "media_path", "video_file_name", "output_file_name")
IMAGES = ("image", "image_path", "image_file_name")
_UNTYPED = ("file_name", "file_names", "path", "filename", "file", "file_path")
TARGETS = _VIDEOS + _UNTYPED + IMAGES
CAPTIONS = ("caption", "prompt", "text", "cap", "captions", "description")
KNOWN = (*TARGETS, *CAPTIONS)
_NO_COLUMN = "none"
"""The `caption_column` which says that no column of an unknown name holds captions."""
_OF_A_FILE = "(_video|_image|_file)?(_path)?"
_EXTRAS = {
    "source": "edit_image|(input|source)_file_names?|reference_video|ref_media_path|source_image",
    "control": rf"vace_video|control{_OF_A_FILE}(_\d+)?|(control|conditioning)\w*_file_names?",
    "mask": f"vace_video_mask|video_mask|mask{_OF_A_FILE}|mask_file_names?",
    "audio": "input_audio|audio(_path|_file_name)?",
    "reference_audio": "reference_audio",
    "audio_mask": "audio_mask",
    "reference": r"vace_reference_image|ref(erence)?_(image|file)(_path)?|\w+_file_names?",
}
# FastVideo's facts about a clip, and the like. They are never the caption.
_NUMBERS = re.compile(
    "|id|index|seed|frames|(lora_)?strength|lora_scale|fps|duration|size|resolution|width|height|num_.*|unnamed.*"
)
_OF_SAMPLING = r"negative_prompt|(sample|num_inference)_steps|\w+_(scale|shift)"
OPTIONS = {
    **dict.fromkeys(["seed", "d"], "seed"),
    **dict.fromkeys(["height", "h"], "height"),
    **dict.fromkeys(["width", "w"], "width"),
    **dict.fromkeys(["frames", "num_frames", "frame_count", "f"], "frames"),
    **dict.fromkeys(["strength", "lora_strength", "lora_scale", "network_multiplier"], "strength"),
    "m": "strength",
}
"""The option that each column or flag sets. The letters are musubi-tuner's and ai-toolkit's."""

Row = dict[str, Any]


def tidy(column: object) -> str:
    """Normalise a column's name: `Video Path` and `video-path` become `video_path`."""
    return "_".join(str(column).lower().replace("-", " ").split())


def is_remark(line: str) -> bool:
    """Return whether a line is a comment, a code fence or a row of totals. `#sunset` is a tag."""
    return bool(_REMARK.fullmatch(line))


def read_toml(path: Path) -> dict[str, Any]:
    text = read_text(path, MAX_SETTINGS_BYTES)
    try:
        return tomllib.loads(text)
    except RecursionError:
        raise UserError(f"{path} is nested too deeply to be a list of samples") from None
    except ValueError as error:
        at = re.search(r"at line (\d+)", str(error))
        line = _quoted_line(text, int(at[1])) if at else "its end"
        fix = ". Write a path with / in place of \\" if "\\\\" in line else ""
        raise UserError(f"{path} is not valid TOML: {error}, in {line}{fix}") from None


def _quoted_line(text: str, number: int) -> str:
    """Return a line for a message, in which a code fence or a no-break space then shows."""
    return repr(text.split("\n", number)[number - 1].strip(" ")[:80])


def read_table(path: Path, known_columns: Collection[str]) -> list[Row]:
    """Return a file's rows. A CSV's header is the first line that names one of `known_columns`."""
    kind = extension(path)
    if kind == "parquet":
        require("pyarrow", extra="parquet", needed_for=str(path))
        from pyarrow import ArrowException, parquet

        try:
            file = parquet.ParquetFile(path)
            groups = map(file.metadata.row_group, range(file.num_row_groups))
            check_size(path, sum(group.total_byte_size for group in groups), MAX_METADATA_BYTES)
            rows = file.read().to_pylist()
        except (ArrowException, OSError) as error:
            raise UserError(f"{path} is not a readable Parquet file ({error})") from None
    elif kind == "toml":  # musubi-tuner's prompts, each with the values that all share
        try:
            shared = dict(read_toml(path)["prompt"])
            rows = [shared | subset for subset in shared.pop("subset", [{}])]
        except (TypeError, ValueError):
            raise UserError(f"{path} should have a [[prompt.subset]] for each prompt") from None
    elif kind in ("json", "jsonl"):
        rows = _json(read_text(path), path)
    else:
        rows = list(_csv(read_text(path), path, known_columns))
    if not all(isinstance(row, dict) for row in rows):
        raise UserError(f"{path} should hold a list of objects, one for each sample")
    return [{tidy(column): value for column, value in row.items()} for row in rows if row]


def _json(text: str, path: Path) -> list[Any]:
    """Parse one JSON document or one on each line, whatever the extension. Numbers stay text."""
    decoder = json.JSONDecoder(parse_int=str, parse_float=str, parse_constant=lambda _: None)
    documents, position = [], 0
    try:
        while start := _NOT_SPACE.search(text, position):
            document, position = decoder.raw_decode(text, start.start())
            documents.append(document)
    except json.JSONDecodeError as error:
        raise UserError(
            f"{path}, line {error.lineno}, is not valid JSON: {error.msg}, in "
            f"{_quoted_line(text, error.lineno)}"
        ) from None
    except RecursionError:
        raise UserError(f"{path} is nested too deeply to be a list of samples") from None
    if len(documents) != 1:
        return documents
    (only,) = documents
    if isinstance(only, dict) and isinstance(only.get("data"), list):
        return only["data"]
    return only if isinstance(only, list) else documents


def _csv(text: str, path: Path, known_columns: Collection[str]) -> Iterator[Row]:
    csv.field_size_limit(MAX_METADATA_BYTES - 1)  # one long caption is a skip, not an error
    # Find how many lines stand above the header, and its delimiter.
    candidates = []
    for number, head in enumerate(text[: 2**16].split("\n")[:_TITLE_LINES]):
        delimiter, head = ",", head.replace('"', "")
        with suppress(csv.Error):  # a single column has none
            delimiter = csv.Sniffer().sniff(head, _DELIMITERS).delimiter
        if names := [tidy(cell) for cell in head.split(delimiter) if cell.strip()]:
            is_known = any(name in known_columns for name in names)
            candidates.append((not is_known, is_known and len(names) == 1, number, delimiter))
    skipped, delimiter = min(candidates)[2:] if candidates else (0, ",")
    text = text.split("\n", skipped)[-1]
    reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True)
    # Only strict reading notices a stray quote, but it also refuses the space in `"a" , b`.
    unspaced = io.StringIO(re.sub(f'" +(?=[{delimiter}\n]|$)', '"', text))
    strict = csv.reader(unspaced, delimiter=delimiter, skipinitialspace=True, strict=True)
    header: list[str] = []
    line = skipped + 1
    try:
        for _, cells in zip(strict, reader, strict=False):
            filled = [cell.strip() for cell in cells if cell.strip()]
            if not filled or (is_remark(",".join(filled)) and not any(map(is_media, filled))):
                pass
            elif not header:
                header = [tidy(cell) for cell in cells]
                while not header[-1]:
                    header.pop()
                if twice := [name for name in header if name and header.count(name) > 1]:
                    raise UserError(f"{path} has two columns named {twice[0]}: rename one")
            elif any(cell.strip() for cell in cells[len(header) :]):
                raise UserError(
                    f"{path}, line {line}, has {len(cells)} values for {len(header)} columns: "
                    f"put double quotes around a value that holds {delimiter!r}"
                )
            elif [tidy(cell) for cell in cells] != header:  # two files joined end to end
                yield {name: cell for name, cell in zip(header, cells, strict=False) if name}
            line = skipped + reader.line_num + 1
    except csv.Error as error:
        raise UserError(
            f"{path}, line {line}, has a stray double quote ({error}): write it twice inside a "
            "quoted value"
        ) from None


@dataclass(frozen=True)
class Columns:
    """The columns of a metadata file that hold the target, the caption and the extra files."""

    targets: list[str]
    caption: str | None
    extras: dict[str, str]
    """The kind of extra file, such as `mask`, that each of some columns names."""


def is_caption_name(column: str) -> bool:
    """Return whether a column's name says that it holds captions, as `long_caption` does."""
    words = set(column.split("_"))
    says_so = words & {*CAPTIONS, "prompts", "desc", "sentence", "summary", "tags", "words"}
    return bool(says_so) and not words & {"negative", "neg", "num", "id", "url", "length", "score"}


def choose_columns(path: Path, present: Sequence[str], options: LayoutOptions) -> Columns:
    """Choose among the `present` columns. Two candidates for one job are an error, not a guess."""

    def given(kind: str, name: str | None) -> list[str]:
        if name is not None and tidy(name) not in present:
            raise ask(f"has no column {name}", kind)
        return [] if name is None else [tidy(name)]

    def ask(problem: str, kind: str) -> UserError:
        return UserError(
            f"{path} {problem}: choose among {', '.join(present)} with data.{kind}_column=NAME, or "
            f"--{kind}-column NAME for `videodit pack`"
        )

    has_none = options.caption_column == _NO_COLUMN
    captions = given("caption", None if has_none else options.caption_column)
    captions = captions or [column for column in CAPTIONS if column in present]
    targets = given("video", options.video_column) or [c for c in TARGETS if c in present]
    if not targets:
        targets = [column for column in present if re.fullmatch(r"\w+_file_names?", column)]
        # For training, an unknown column is taken to be the videos' under another name.
        known = "|".join([*map(re.escape, captions), *_EXTRAS.values(), *OPTIONS, _OF_SAMPLING])
        all_known = all(re.fullmatch(known, column) for column in present)
        lists_prompts = captions and (options.split == "val" or all_known)
        if len(targets) != 1 and (targets or not lists_prompts):
            raise ask("does not say which column holds the videos", "video")
    extras = {}
    for column in present:
        kind = next((kind for kind, names in _EXTRAS.items() if re.fullmatch(names, column)), None)
        if kind and column not in targets + captions:
            extras[column] = kind

    if not (captions or has_none):
        taken = [*targets, *extras, *TARGETS, *OPTIONS]
        unknown = [c for c in present if c not in taken and not _NUMBERS.fullmatch(c)]
        captions = [column for column in unknown if is_caption_name(column)]
        if unknown and not captions:
            raise UserError(
                f"{path} does not say which column holds the captions: choose among "
                f"{', '.join(unknown)} with data.caption_column=NAME, or if none does, set "
                f"data.caption_column={_NO_COLUMN} (--caption-column for `videodit pack`)"
            )
    if len(captions) > 1:
        raise ask("has more than one column that could be the caption", "caption")
    return Columns(targets, captions[0] if captions else None, extras)
