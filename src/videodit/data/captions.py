"""Caption text, however the editor saved it."""

import codecs


class UnreadableCaption(Exception):
    """The message is the reason, without the file's name."""


def decode_caption(raw: bytes) -> str:
    utf16 = raw.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    try:
        text = raw.decode("utf-16" if utf16 else "utf-8-sig")
    except UnicodeDecodeError:
        text = None
    if text is None or "\0" in text:
        raise UnreadableCaption("its caption is not UTF-8: save it as UTF-8")
    return text.replace("\r\n", "\n").replace("\r", "\n").strip()
