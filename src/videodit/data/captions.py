"""Reading a caption, and what `data.trigger` and `data.default_caption` make of it."""

import re
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from videodit.core.errors import Unusable, UserError
from videodit.core.limits import MAX_TEXT_BYTES, in_mib
from videodit.files.checksums import checksum_of_file
from videodit.files.text import decode_text

PLACEHOLDER = re.compile(r"\[trigger\]|\{trigger\}", re.IGNORECASE)


def with_trigger(text: str, trigger: str | None) -> str:
    """Return a text with the trigger in place of `[trigger]`, which no model should be given."""
    if not trigger and (found := PLACEHOLDER.search(text)):
        raise UserError(
            f"{text[:60]!r} has {found[0]}, and no trigger is set: add data.trigger=WORD, or "
            "write the word in its place"
        )
    return PLACEHOLDER.sub(lambda _: trigger or "", text)


@dataclass(frozen=True)
class Captions:
    """The rule that turns a stored caption into the one that the model is given."""

    trigger: str | None = None
    default: str | None = None

    def __bool__(self) -> bool:
        """Whether it changes captions, and so gives one to a sample that has none."""
        return bool(self.trigger or self.default)

    def of(self, caption: str, is_preview: bool = False) -> str:
        """Return the caption, led by the trigger unless it has that already.

        A preview's prompt gets the trigger only where it has the placeholder, so that some prompts
        can show what the model does without it.
        """
        caption = with_trigger(caption or self.default or "", self.trigger)
        if not self.trigger:
            return caption
        has_it = re.search(rf"(?<!\w){re.escape(self.trigger)}(?!\w)", caption)
        if caption and (is_preview or has_it):
            return caption
        return f"{self.trigger}, {caption}" if caption else self.trigger

    def __str__(self) -> str:
        given = {"data.trigger": self.trigger, "data.default_caption": self.default}
        said = [f"{key}={value!r}" for key, value in given.items() if value]
        return " and ".join(said) or "no trigger or default caption"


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


def caption_checksum(caption: Path) -> str | None:
    """Return the checksum of a caption's file, or None if it cannot be read or is too large."""
    with suppress(OSError):  # packing says why
        if caption.is_file() and caption.stat().st_size <= MAX_TEXT_BYTES:
            return checksum_of_file(caption)
    return None
