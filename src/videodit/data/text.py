"""Decoding captions and metadata files, however an editor or a spreadsheet saved them."""

import codecs
import re
from pathlib import Path

from videodit.core.errors import Unusable, UserError
from videodit.core.limits import MAX_METADATA_BYTES, MAX_TEXT_BYTES, in_mib


def decode_text(raw: bytes) -> str | None:
    """Decode UTF-8, or UTF-16 with a byte-order mark, to LF line ends. Otherwise return None."""
    utf16 = raw.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    try:
        text = raw.decode("utf-16" if utf16 else "utf-8-sig")
    except UnicodeDecodeError:
        return None
    return None if "\0" in text else text.replace("\r\n", "\n").replace("\r", "\n")


def decode_caption(raw: bytes) -> str:
    if (text := decode_text(raw)) is None:
        raise Unusable("its caption is not UTF-8: save it as UTF-8")
    return text.strip()


def check_caption_size(size: int) -> None:
    if size > MAX_TEXT_BYTES:
        raise Unusable(f"its text is {in_mib(size)}, over the limit of {in_mib(MAX_TEXT_BYTES)}")


def check_metadata_size(path: Path, size: int) -> None:
    if size > MAX_METADATA_BYTES:
        raise UserError(
            f"{path} holds {in_mib(size)}, over the limit of {in_mib(MAX_METADATA_BYTES)}: split it"
        )


def read_metadata(path: Path) -> str:
    if not path.is_file():
        raise UserError(f"{path} does not exist: check the path")
    check_metadata_size(path, path.stat().st_size)
    if (text := decode_text(path.read_bytes())) is None:
        raise UserError(f"{path} is not UTF-8 text: save it as UTF-8")
    return text


def is_comment(line: str) -> bool:
    """Return whether a line of a prompt file is a comment. `#sunset` is a hashtag, and is not."""
    return bool(re.match(r"\s*#+(\s|$)", line))


def read_prompts(path: Path) -> list[str]:
    """Return the prompts of a text file that has one on each line, without its comments."""
    lines = map(str.strip, read_metadata(path).split("\n"))
    if not (prompts := [line for line in lines if line and not is_comment(line)]):
        raise UserError(f"{path} has no prompts: write one on each line")
    return prompts
