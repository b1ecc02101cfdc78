import csv
import io
import json
import os
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from videodit import UserError
from videodit.data.layouts.dataset import LayoutOptions
from videodit.data.layouts.metadata import table
from videodit.data.layouts.tables import read_table

CLEAN = 'video,prompt\nv/a.mp4,"one; two, ""three""\nfour"\nv/b.mp4,NA\n'
EXPECTED = [("v/a.mp4", 'one; two, "three"\nfour'), ("v/b.mp4", "NA")]


def samples(content, name="metadata.csv", encoding="utf-8"):
    Path("v").mkdir(exist_ok=True)
    Path("v/a.mp4").touch(), Path("v/b.mp4").touch()
    Path(name).write_bytes(content.encode(encoding))
    return [(str(item.target), item.caption) for item in table(Path(name), LayoutOptions()).items]


@pytest.mark.parametrize(
    "content",
    [
        CLEAN,
        CLEAN.replace(",p", ";p").replace("4,", "4;"),
        CLEAN.replace(",p", "\tp").replace("4,", "4\t"),
        "sep=;\n" + CLEAN.replace(",p", ";p").replace("4,", "4;"),
        CLEAN.replace("video,prompt", " Video , PROMPT "),
        CLEAN.replace("4,", "4 , ").replace('four"', 'four" '),
        CLEAN.replace("\nv/", "\n\n,\n  \nv/") + "\n\n",
        CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("v/", ".\\v\\"),
        CLEAN.replace("v/", "C:\\Users\\me\\set\\v\\"),
        "My clips, second batch\n\n" + CLEAN,
        CLEAN.replace("prompt\n", "prompt,,\n").replace("NA", "NA,,"),
        CLEAN.replace("v/b", "video,prompt\nv/b"),
    ],
)
def test_a_csv_reads_as_the_clean_one_however_it_was_typed(content):
    assert samples(content) == EXPECTED


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_byte_order_marks_change_nothing(encoding):
    assert samples(CLEAN, encoding=encoding) == EXPECTED


def test_captions_that_look_like_other_values_stay_as_written():
    rows = '{"video": "v/a.mp4", "prompt": 1.50}\n\n{"Video": "v/b.mp4", "prompt": "null"}'
    assert [caption for _, caption in samples(rows, "rows.jsonl")] == ["1.50", "null"]


@pytest.mark.parametrize(
    ("content", "name", "message"),
    [
        ("video,prompt\nv/a.mp4,one, two\n", "a.csv", "line 2, has 3 values for 2 columns"),
        ('video,prompt\nv/a.mp4,"open\nv/b.mp4,x\n', "a.csv", "line 2, has a stray double quote"),
        ("video,prompt,Prompt\n", "a.csv", "two columns named prompt"),
        ("video,prompt\nv/a.mp4,êîøêà\n", "a.csv", "not UTF-8"),
        ("video,prompt,caption\nv/a.mp4,x,y\n", "a.csv", "more than one column"),
        ('{"video": "v/a.mp4"}\n{"video": }', "a.jsonl", "line 2, is not valid JSON"),
        ('["v/a.mp4"]', "a.json", "a list of objects"),
        ("[" * 100_000, "a.json", "nested too deeply"),
    ],
    ids=range(8),
)
def test_an_ambiguous_or_broken_table_is_refused_with_its_line(content, name, message):
    with pytest.raises(UserError, match=message):
        samples(content, name, "latin-1")


def test_a_metadata_file_over_the_limit_is_refused_unread():
    Path("a.csv").touch()
    os.truncate("a.csv", 2**31 + 1)
    with pytest.raises(UserError, match="over the limit"):
        read_table(Path("a.csv"), ["video"])


texts = st.text('ab ,;\t|"\n\\é', min_size=1, max_size=12).map(lambda text: f"<{text}>")


@given(st.lists(st.tuples(texts, texts), max_size=4), st.sampled_from(",;\t|"), st.booleans())
def test_against_pythons_csv_and_json_writers(tmp_path_factory, pairs, delimiter, quote_all):
    rows, folder = [{"video": a, "prompt": b} for a, b in pairs], tmp_path_factory.getbasetemp()
    text, quoting = io.StringIO(), csv.QUOTE_ALL if quote_all else csv.QUOTE_MINIMAL
    csv.writer(text, delimiter=delimiter, quoting=quoting).writerows([("video", "prompt"), *pairs])
    files = {
        "a.csv": text.getvalue(),
        "a.json": json.dumps(rows),
        "a.jsonl": "\n".join(map(json.dumps, rows)),
    }
    for name, content in files.items():
        (folder / name).write_bytes(content.encode())
        assert read_table(folder / name, ["video"]) == rows


@given(
    st.lists(st.sampled_from([*'",;\n []{}:1\0\\', "video", "prompt", '"video"', "null"])).map(
        "".join
    ),
    st.sampled_from(["b.csv", "b.json"]),
)
def test_any_text_gives_samples_or_a_clear_error(tmp_path_factory, content, name):
    path = tmp_path_factory.getbasetemp() / name
    path.write_text(content)
    try:
        assert table(path, LayoutOptions()).items
    except UserError as error:
        assert name in str(error)
