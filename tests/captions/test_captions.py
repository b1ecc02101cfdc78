"""No caption is dropped or invented, and no mask becomes a sample."""

import json
import os
from pathlib import Path

import pytest

from tests.support.sources import captions, open_source
from tests.support.videos import write_clips
from videodit import UserError
from videodit.data.captions import caption_text
from videodit.data.find_shards import find_files
from videodit.data.layouts.dataset import LayoutOptions

BOTH = {"a.mp4": "a cat", "b.mp4": "a dog"}
TABLE = "video,caption\na.mp4,a cat\nb.mp4,a dog\n"
TOML = '[[ datasets ]]\nvideo_directory = "."\nnum_repeats = 3\n'
TAKEOUT = json.dumps({"title": "a.mp4", "description": "our trip to Rome", "imageViews": "3"})


def listing(files, media=("a.mp4", "b.mp4"), pattern="set", **options):
    for name, content in (dict.fromkeys(media, "") | files).items():
        Path("set", name).parent.mkdir(parents=True, exist_ok=True)
        Path("set", name).write_bytes(content.encode() if isinstance(content, str) else content)
    return find_files(pattern, LayoutOptions(**options))


def texts(*arguments, **options):
    items = listing(*arguments, **options).items
    return {Path(item.name).name: caption_text(item.caption) for item in items}


@pytest.mark.parametrize("pattern", ["set", "set/*.mp4", "set/a.mp4"])
@pytest.mark.parametrize(
    "files",
    [
        {"a.caption": "a cat"},
        {"a.mp4.txt": "a cat"},
        {"captions/a.txt": "a cat"},
        {"a.txt": "\n", "a.caption": "a cat"},
        {"a.txt": "a cat", "a.caption": "a cat\n"},
        {"a.txt": "a cat", "a.json": '{"caption": "the alt text"}'},
        {"a.json": '{"Caption": "a cat", "url": "https://x"}'},
        {"a.json": '{"long_caption": ["a cat"]}'},
        {"a.mp4.json": '"a cat"'},
    ],
    ids=str,
)
def test_the_usual_sidecars_are_read(files, pattern):
    assert texts(files, pattern=pattern)["a.mp4"] == "a cat"


@pytest.mark.parametrize(
    "files",
    [
        {"captions.csv": TABLE, "a.txt": "a cat"},
        {"captions.csv": TABLE, "a.txt": "a cat", "b.txt": "a dog"},
        {"captions.csv": TABLE, "a.txt": "", "b.txt": ""},
        {"captions.csv": TABLE, "lengths.csv": "video,duration\na.mp4,3"},
        {"clips.csv": TABLE, "a.json": '{"iso": 100}'},
        {"captions.csv": "video,caption\na.mp4,a cat", "b.txt": "a dog"},
        {"metadata.csv": "video,caption\na.mp4,a cat\nb.mp4,", "b.txt": "a dog"},
        {"metadata.csv": "video,caption_file\na.mp4,1.txt\nb.mp4,2.txt"}
        | {"1.txt": "a cat", "2.txt": "a dog"},
        {"metadata.csv": f"```csv\n{TABLE}# more to come\nTotal,2\n```"},
        {"Captions.JSON": json.dumps(BOTH)},
        {"videos.txt": "a.mp4\nb.mp4", "captions.txt": "a cat\na dog"},
        {"images.txt": "a.mp4\nb.mp4", "prompt.txt": "a cat\na dog"},
        {"a.txt": "a cat", "b.txt": "a dog", "deleted.txt": "a cow", "sources.csv": 'x,"y'},
    ],
    ids=lambda files: " ".join(files),
)
def test_tables_lists_and_sidecars_give_each_file_its_caption(files):
    assert texts(files) == BOTH


@pytest.mark.parametrize("pattern", ["set", "set/videos"])
def test_a_folder_of_captions_may_lie_beside_that_of_the_videos(pattern):
    files = {"captions/a.txt": "a cat", "captions/b.txt": "a dog"}
    assert texts(files, ["videos/a.mp4", "videos/b.mp4"], pattern) == BOTH


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"a_caption.txt": "a cat"}, "a.mp4 has no caption, and set/a_caption.txt is not used"),
        ({"a.txt.txt": "a cat"}, "a.txt.txt is not used"),
        ({"a.rtf": "a cat"}, "a.rtf is not used"),
        ({"captions.xlsx": "a cat"}, "captions.xlsx is not used"),
        ({"texts/a.txt": "a cat"}, "texts/a.txt is not used"),
        ({"prompts.txt": "a cat\na dog\n"}, "prompts.txt is not used"),
        ({"more/metadata.csv": TABLE}, "more/metadata.csv is not used"),
        ({"a.txt": "a cat", "a.caption": "a cow"}, "two captions, a.txt and a.caption"),
        ({"a.json": '{"caption": "a cat",}'}, "a.json has a caption that cannot be read"),
        ({"a.json": '{"clip": {"caption": "a cat"}}'}, "a.json has a caption that cannot be read"),
        ({"a.json": '{"caption": "a cat", "prompt": "a"}'}, "choose among caption, prompt"),
        ({"captions.csv": TABLE, "a.txt": "a cow"}, "one caption beside it and another in"),
        ({"captions.csv": TABLE, "more.csv": TABLE}, "captions.csv and more.csv"),
        ({"list.csv": "a.mp4,a black cat\nb.mp4,a dog"}, "list.csv does not say which column"),
        ({"list.csv": "id,caption\na,cat\nb,dog"}, "list.csv does not say which column"),
        ({"captions.json": '{"a.mp4": "x",}', "a.txt": "a", "b.txt": "b"}, "not valid JSON"),
        ({"metadata.csv": "video,caption\na.mp4,x", "b.txt": "y"}, "b.mp4 has a caption beside"),
        ({"metadata.csv": "video,source_url\na.mp4,https://x"}, "data.caption_column=none"),
        ({"metadata.csv": "video,label\na.mp4,0"}, "choose among label"),
        ({"metadata.jsonl": '{"video": "a.mp4", "caption": {"en": "x"}}'}, "row 1, has an object"),
        ({"set.toml": TOML, "a.tags": "cat"}, "a.tags is not used"),
        ({"set.toml": '[[datasets]]\nvideo_directory = "C:\\Users"'}, "Write a path with /"),
    ],
    ids=lambda value: " ".join(value) if isinstance(value, dict) else "",
)
def test_a_caption_that_would_go_unused_or_be_guessed_stops_the_run(files, message):
    with pytest.raises(UserError, match=message):
        listing(files)


def test_the_advised_settings_settle_what_the_caption_is():
    files = {"metadata.csv": "video,label\na.mp4,0", "b.txt": "a dog"}
    options = {"pattern": "set/metadata.csv"}
    assert texts(files, caption_column="none", **options) == {"a.mp4": ""}
    assert texts(files, caption_column="label", **options) == {"a.mp4": "0"}
    files = {"a.json": '{"caption": "a cat", "prompt": "a"}'}
    assert texts(files, pattern="set/a.mp4", caption_column="prompt") == {"a.mp4": "a"}


@pytest.mark.parametrize(
    "files",
    [
        {"README.txt": "My clips of the cat", "LICENSE": "MIT", "LICENSE.txt": "MIT"},
        {"notes.txt": "film more", "prompts.txt": "a cat\na dog\na cow", "a.xmp": "<x/>"},
        {"a.json": '{"iso": 100, "lens": "back wide camera"}'},
        {"a.mp4.json": TAKEOUT, "gone.mp4.json": TAKEOUT, "metadata.json": '{"title": "Rome"}'},
        {"camera.json": '{"model": "a good old camera", "last": "a.mp4"}'},
        {"exif.json": '[{"SourceFile": "a.mp4", "FileName": "a.mp4", "Lens": "a wide lens"}]'},
        {"shots.json": '[{"file": "a.mp4", "iso": 100}]', "metadata.json": '{"a.mp4": {"iso": 1}}'},
        {"previews.csv": "prompt,seed\na cat on a mat,3", "pyproject.toml": "[tool]"},
    ],
    ids=lambda files: " ".join(files),
)
def test_a_phones_folder_is_not_stopped_by_files_that_are_no_captions(files):
    assert texts(files) == {"a.mp4": "", "b.mp4": ""}


def test_one_file_is_stopped_only_by_what_may_be_its_own_caption():
    assert texts({"agenda.txt": "buy milk"}, pattern="set/a.mp4") == {"a.mp4": ""}
    with pytest.raises(UserError, match=r"metadata\.csv is not used"):
        listing({"metadata.csv": TABLE}, pattern="set/a.mp4")


def test_files_that_a_table_omits_are_counted():
    found = listing({"metadata.csv": "video,caption\na.mp4,a cat"})
    assert [skip.name for skip in found.unused] == ["b.mp4"]


@pytest.mark.parametrize(
    ("name", "role"),
    [
        ("a-masklabel.png", "mask"),
        ("a_mask.mp4", "mask"),
        ("masks/a.png", "mask"),
        ("control/a.mp4", "control"),
        ("a-condlabel.png", None),
        ("_controls/a.depth.jpg", None),
        ("masks/a/0001.png", None),
    ],
)
def test_another_trainers_companion_file_is_no_sample(name, role):
    found = listing({name: ""})
    assert [item.name for item in found.items] == ["a.mp4", "b.mp4"]
    assert found.items[0].extras == ({role: [Path("set", name)]} if role else {})
    assert [skip.name for skip in found.unused] == ([] if role else [name])


def test_a_picture_named_as_a_video_is_a_sample_if_it_has_its_own_caption():
    files = {"a.jpg": "", "a.jpg.txt": "a photo", "b.jpg": ""}
    assert texts(files) == {"a.jpg": "a photo", "a.mp4": "", "b.mp4": ""}


def test_a_picture_of_a_mask_is_still_a_sample():
    files = {"venetian_mask.jpg": "", "a_mask.jpg": "", "a_mask.txt": "a man in a mask"}
    assert list(texts(files)) == ["a.mp4", "a_mask.jpg", "b.mp4", "venetian_mask.jpg"]


@pytest.mark.parametrize(
    "files",
    [
        {"metadata.csv": "video,caption,control_file_path\na.mp4,a cat,b.mp4"},
        {"videos.txt": "a.mp4", "prompt.txt": "a cat", "controls.txt": "b.mp4"},
    ],
)
def test_controls_are_read_under_other_trainers_names(files):
    assert [item.extras for item in listing(files).items] == [{"control": [Path("set/b.mp4")]}]


def test_a_column_of_pictures_in_no_known_role_stops_a_task_that_reads_pictures():
    write_clips(Path(), 2)
    Path("rows.csv").write_text("video,caption,guide\nclip0.mp4,a cat,clip1.mp4")
    assert captions("rows.csv") == {"clip0.mp4": "a cat"}
    with pytest.raises(UserError, match="column guide, which is not read: rename it"):
        open_source("rows.csv", "task=vace")


def test_a_placeholder_without_a_trigger_stops_the_run_before_it_reads_a_sample():
    (write_clips(Path("clips"), 2) / "clip1.txt").write_text("[Trigger] walks")
    with pytest.raises(UserError, match=r"clip1.mp4.*has \[Trigger\].*add data.trigger=WORD"):
        open_source("clips")
    assert captions("clips", "data.trigger=o\\1x")["clip1.mp4"] == "o\\1x walks"


@pytest.mark.parametrize(("name", "encoding"), [("set.TOML", "utf-8"), ("set.toml", "utf-16")])
def test_a_toml_in_the_folder_is_found_however_it_was_saved(name, encoding):
    found = listing({name: TOML.encode(encoding)})
    assert [item.own for item in found.items] == [{"num_repeats": 3}] * 2


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ("resolution = [100000, 100000]", "has resolution = "),
        ("resolution = 16000", "over 134,217,728 pixels"),
        ("frame_sample = 1000000000", "has frame_sample = "),
        ("frame_sample = 5000", "over 10,000 samples of a file"),
        ("x = " + "[" * 100_000, "nested too deeply"),
    ],
    ids=range(5),
)
def test_an_oversized_toml_is_refused(keys, message):
    with pytest.raises(UserError, match=message):
        listing({"set.toml": TOML + keys})


def test_a_huge_toml_in_the_folder_is_refused_unread():
    listing({"set.toml": ""})
    os.truncate("set/set.toml", 3 * 2**30)
    with pytest.raises(UserError, match="over the limit of 4"):
        listing({})
