"""Decoding captions and metadata files, however an editor or a spreadsheet saved them."""

import re
from pathlib import Path

from videodit.core.errors import Unusable, UserError
from videodit.core.limits import MAX_TEXT_BYTES, in_mib
from videodit.core.text import decode_text, read_text


def decode_caption(raw: bytes) -> str:
    if (text := decode_text(raw)) is None:
        raise Unusable("its caption is not UTF-8: save it as UTF-8")
    return text.strip()


def check_caption_size(size: int) -> None:
    if size > MAX_TEXT_BYTES:
        raise Unusable(f"its text is {in_mib(size)}, over the limit of {in_mib(MAX_TEXT_BYTES)}")


def is_comment(line: str) -> bool:
    """Return whether a line of a prompt file is a comment. `#sunset` is a hashtag, and is not."""
    return bool(re.match(r"\s*#+(\s|$)", line))


def read_prompts(path: Path) -> list[str]:
    """Return the prompts of a text file that has one on each line, without its comments."""
    lines = map(str.strip, read_text(path).split("\n"))
    if not (prompts := [line for line in lines if line and not is_comment(line)]):
        raise UserError(f"{path} has no prompts: write one on each line")
    return prompts
