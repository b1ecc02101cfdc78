"""Reading the text files that users write, however an editor or a spreadsheet saved them."""

import re
from pathlib import Path

from charset_normalizer import from_bytes

from videodit.core.errors import UserError
from videodit.core.limits import MAX_METADATA_BYTES, in_mib

_ENCODINGS = ["utf_8", "utf_16", "cp1252"]


def decode_text(raw: bytes) -> str | None:
    """Return UTF-8, UTF-16 or Windows-1252 text with LF line ends, or None for anything else."""
    # With no chunk to score, the first encoding that fits wins. Scores prefer `20Â°C` to `20°C`.
    match = from_bytes(
        raw, steps=1, chunk_size=0, cp_isolation=_ENCODINGS, preemptive_behaviour=False
    ).best()
    if match is None or "\0" in (text := str(match)):
        return None
    if match.encoding == "cp1252" and re.search(r"[^\0-\x7f\xa0]{4}", text):
        return None  # no Western word has four accents in a row: this is Chinese, say, or Russian
    return text.replace("\r\n", "\n").replace("\r", "\n")


def read_text(path: Path, limit: int = MAX_METADATA_BYTES) -> str:
    """Return a file's text. Raise UserError if it is missing, over `limit` bytes or not text."""
    if not path.is_file():
        raise UserError(f"{path} does not exist: check the path")
    check_size(path, path.stat().st_size, limit)
    if (text := decode_text(path.read_bytes())) is None:
        raise UserError(f"{path} is not UTF-8 text: save it as UTF-8")
    return text


def check_size(name: Path | str, size: int, limit: int) -> None:
    if size > limit:
        raise UserError(f"{name} holds {in_mib(size)}, over the limit of {in_mib(limit)}: split it")


def printable(name: str | Path) -> str:
    """Return a name with the characters that are not valid Unicode replaced."""
    return str(name).encode(errors="replace").decode()
