"""Users' text comes out as they typed it, whichever way it was saved."""

import pytest

from videodit.core.errors import UserError
from videodit.files.text import decode_text, read_text

WESTERN = ["é", "café", "Zoë", "it\u2019s", "“hi”", "20°C", "½", "¿Qué?", "päätös", "«\xa0été\xa0»"]
WESTERN += ["", "a", "1girl, ^_^, :3", "# coding: cp1252, é", "a fox. " * 3000 + "São Paulo"]
OTHERS = ["猫", "一只猫在草地上跑", "кошка", "😀"]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
def test_short_captions_come_out_as_typed(encoding):
    texts = WESTERN if encoding == "cp1252" else WESTERN + OTHERS
    assert [decode_text(text.encode(encoding)) for text in texts] == texts


def test_big_endian_text_and_any_line_end_are_read():
    assert decode_text("\ufeffé\r\nb\rc\n".encode("utf-16-be")) == "é\nb\nc\n"


@pytest.mark.parametrize(
    "raw",
    [
        "女孩, solo".encode("gbk"),
        "猫が走る".encode("shift_jis"),
        "кошка".encode("cp1251"),
        "a fox".encode("utf-32"),
        b"\x89PNG\r\n\x1a\n\0\0",
    ],
)
def test_what_would_come_out_as_gibberish_is_refused(tmp_path, raw):
    (tmp_path / "a.txt").write_bytes(raw)
    with pytest.raises(UserError, match=r"a\.txt is not UTF-8 text: save it as UTF-8"):
        read_text(tmp_path / "a.txt")
