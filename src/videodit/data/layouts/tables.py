"""Reading CSV, JSON, JSON Lines and Parquet files as rows, with normalised column names."""

import csv
import io
import json
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

from videodit.core.errors import UserError
from videodit.core.imports import require
from videodit.core.limits import MAX_METADATA_BYTES
from videodit.core.text import check_size, read_text
from videodit.data.layouts.dataset import extension

TABLE_EXTENSIONS = ("csv", "tsv", "jsonl", "json", "parquet")
_DELIMITERS = ",;\t|"
_TITLE_LINES = 10  # how far down a spreadsheet's header may stand

Row = dict[str, Any]


def tidy(column: object) -> str:
    """Normalise a column's name: `Video Path` and `video-path` become `video_path`."""
    return "_".join(str(column).lower().replace("-", " ").split())


def read_table(path: Path, known_columns: Collection[str]) -> list[Row]:
    """Return a file's rows. A CSV's header is the first line that names one of `known_columns`."""
    kind = extension(path)
    if kind == "parquet":
        rows = _parquet(path)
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
        while (position := _skip_space(text, position)) < len(text):
            document, position = decoder.raw_decode(text, position)
            documents.append(document)
    except json.JSONDecodeError as error:
        raise UserError(f"{path}, line {error.lineno}, is not valid JSON: {error.msg}") from None
    except RecursionError:
        raise UserError(f"{path} is nested too deeply to be a list of samples") from None
    if len(documents) != 1:
        return documents
    (only,) = documents
    if isinstance(only, dict) and isinstance(only.get("data"), list):
        return only["data"]
    return only if isinstance(only, list) else documents


def _skip_space(text: str, position: int) -> int:
    while position < len(text) and text[position].isspace():
        position += 1
    return position


def _csv(text: str, path: Path, known_columns: Collection[str]) -> Iterator[Row]:
    csv.field_size_limit(MAX_METADATA_BYTES - 1)  # one long caption is a skip, not an error
    skipped, delimiter = _find_header(text, known_columns)
    lines = io.StringIO(text)
    for _ in range(skipped):
        lines.readline()
    reader = csv.reader(_without_space_after_quotes(lines, delimiter), **_dialect(delimiter))
    header: list[str] = []
    line = skipped + 1
    try:
        for cells in reader:
            if not any(cell.strip() for cell in cells):
                pass
            elif not header:
                header = _header(cells, path)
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


def _dialect(delimiter: str) -> dict[str, Any]:
    # Strict, or a quote that is never closed would swallow the rows after it. A tab-separated file
    # is still read with quoting, as spreadsheets write it.
    return {"delimiter": delimiter, "skipinitialspace": True, "strict": True}


def _without_space_after_quotes(lines: Iterator[str], delimiter: str) -> Iterator[str]:
    """Yield the lines with slips such as `"a" , b` mended, which strict reading would refuse."""
    quoted = False
    for line in lines:
        if '" ' in line or quoted or line.count('"') % 2:
            parts = line.split('"')
            for number, part in enumerate(parts):
                outside = quoted == bool(number % 2)
                if number and outside and part.lstrip(" ")[:1] in (delimiter, "\n"):
                    parts[number] = part.lstrip(" ")
            quoted ^= len(parts) % 2 == 0
            line = '"'.join(parts)
        yield line


def _find_header(text: str, known_columns: Collection[str]) -> tuple[int, str]:
    """Return how many lines stand above a CSV's header, and its delimiter."""
    lines = text[: 2**20].split("\n")[:_TITLE_LINES]
    for number, line in enumerate(lines):
        for delimiter in sorted(_DELIMITERS, key=line.count, reverse=True):
            names = {tidy(cell.strip(' "')) for cell in line.split(delimiter)}
            if len(names) > 1 and not names.isdisjoint(known_columns):
                return number, delimiter
    first = next((line for line in lines if line.strip()), "")
    return 0, max(_DELIMITERS, key=first.count)


def _header(cells: list[str], path: Path) -> list[str]:
    names = [tidy(cell) for cell in cells]
    while not names[-1]:
        names.pop()
    if twice := [name for name in names if name and names.count(name) > 1]:
        raise UserError(f"{path} has two columns named {twice[0]}: rename one")
    return names


def _parquet(path: Path) -> list[Any]:
    require("pyarrow", extra="parquet", needed_for=str(path))
    from pyarrow import ArrowException, parquet

    try:
        file = parquet.ParquetFile(path)
        groups = map(file.metadata.row_group, range(file.num_row_groups))
        check_size(path, sum(group.total_byte_size for group in groups), MAX_METADATA_BYTES)
        return file.read().to_pylist()
    except (ArrowException, OSError) as error:
        raise UserError(f"{path} is not a readable Parquet file ({error})") from None
