"""Reading a caption. One that is too long, or is not text, makes its sample unusable."""

from pathlib import Path

from videodit.core.errors import Unusable
from videodit.core.limits import MAX_TEXT_BYTES, in_mib
from videodit.core.text import decode_text


def decode_caption(raw: bytes) -> str:
    if (text := decode_text(raw)) is None:
        raise Unusable("its caption is not UTF-8: save it as UTF-8")
    return text.strip()


def check_caption_size(size: int) -> None:
    if size > MAX_TEXT_BYTES:
        raise Unusable(f"its text is {in_mib(size)}, over the limit of {in_mib(MAX_TEXT_BYTES)}")


def caption_text(caption: str | Path) -> str:
    """Return a caption that is given as text or as a file, or raise `Unusable`."""
    if isinstance(caption, Path):
        check_caption_size(caption.stat().st_size)
        return decode_caption(caption.read_bytes())
    check_caption_size(len(caption.encode()))
    return caption
