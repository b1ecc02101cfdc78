"""Each trainer's layout, through `data.train` and through `videodit pack`."""

import json
import os
import unicodedata
from pathlib import Path
from unittest.mock import ANY

import pyarrow
import pytest
import webdataset
from pyarrow import parquet

from tests.support.sources import captions, open_source, read_all, reasons, stream
from tests.support.videos import grey, tar_folder, write_clips, write_grey, write_image
from videodit import UserError
from videodit.cli.main import main
from videodit.data.shards.index import SHARD_FORMAT

TEXTS = ['a cat, "Tom"', "007"]
SKIPS_UNCAPTIONED = "data.allow_empty_captions=false"


def clips(folder):
    """Clip n has the grey level 50n + 50."""
    return [write_grey(Path(folder, f"{n}.mp4"), 50 * n + 50) for n in range(2)]


def write(path, content):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    if isinstance(content, str):
        Path(path).write_text(content)
    elif path.endswith(".parquet"):
        parquet.write_table(pyarrow.Table.from_pylist(content), path)
    elif path.endswith(".jsonl"):
        write(path, "".join(json.dumps(row) + "\n" for row in content))
    else:
        write(path, json.dumps(content, indent=1))


def rows(video, caption, prefix="", **more):
    return [{video: f"{prefix}{n}.mp4", caption: text, **more} for n, text in enumerate(TEXTS)]


def as_csv(video, caption, prefix=""):
    return f'{video},{caption}\n{prefix}0.mp4,"a cat, ""Tom"""\n{prefix}1.mp4,007\n'


FASTVIDEO = [
    {"path": "0.mp4", "cap": [TEXTS[0], "a second one"], "resolution": {"width": 9}, "fps": 3},
    {"path": "1.mp4", "cap": TEXTS[1], "num_frames": 999},
]
LISTS = {"videos.txt": "videos/0.mp4\nvideos/1.mp4\n", "prompt.txt": "\n".join(TEXTS)}
MUSUBI = '[general]\nresolution = [960, 544]\n[[datasets]]\nvideo_jsonl_file = "rows.jsonl"\n'
# The name that is reported, where the clips are, the other files, and what the user points at.
LAYOUTS = [
    ("files with .txt captions", "", {"0.txt": TEXTS[0], "1.txt": TEXTS[1]}, ""),
    ("DiffSynth-Studio", "", {"metadata.csv": as_csv("video", "prompt")}, ""),
    ("DiffSynth-Studio", "", {"metadata.jsonl": rows("video", "prompt", seed=1)}, ""),
    ("DiffSynth-Studio", "", {"metadata.json": rows("video", "prompt")}, "metadata.json"),
    ("videofolder", "train", {"train/metadata.csv": as_csv("file_name", "text")}, ""),
    ("videofolder", "", {"metadata.parquet": rows("file_name", "caption")}, ""),
    ("videofolder", "", {"metadata.jsonl": rows("clip_file_name", "my_words", id=4)}, ""),
    ("two lists", "videos", LISTS, ""),
    (
        "two lists",
        "videos",
        {"videos.txt": LISTS["videos.txt"], "prompts.txt": LISTS["prompt.txt"]},
        "videos.txt",
    ),
    ("FastVideo", "videos", {"videos2caption.json": FASTVIDEO}, ""),
    (
        "FastVideo",
        "videos",
        {"list.json": FASTVIDEO, "merge.txt": "set/videos,set/list.json\n"},
        "merge.txt",
    ),
    (
        "LTX-2",
        "media",
        {"dataset.json": rows("media_path", "caption", "media/"), ".precomputed/x.mp4": ""},
        "",
    ),
    ("LTX-2", "", {"dataset.csv": as_csv("video", "caption")}, ""),
    ("musubi", "", {"rows.jsonl": rows("video_path", "caption"), "config.toml": MUSUBI}, ""),
    ("musubi", "", {"rows.jsonl": rows("video_path", "caption")}, "rows.jsonl"),
    ("Primus", "data", {"meta.jsonl": rows("video", "prompt")}, ""),
]


@pytest.mark.parametrize(("name", "folder", "files", "entry"), LAYOUTS)
def test_every_layout_is_named_and_pairs_each_clip_with_its_caption(
    name, folder, files, entry, capsys
):
    clips(f"set/{folder}")
    for path, content in files.items():
        write(f"set/{path}", content)
    before = {path: path.stat().st_mtime_ns for path in Path("set").rglob("*")}
    assert main(["pack", f"set/{entry}", "packed"]) == 0
    assert name in capsys.readouterr().out
    for pattern in (f"set/{entry}", "packed"):
        source = open_source(pattern)
        assert name in source.stats.layouts[0]
        found = [(grey(clip.pixels), clip.caption) for clip in read_all(source).values()]
        assert found == [(50, TEXTS[0]), (100, TEXTS[1])]
    assert {path: path.stat().st_mtime_ns for path in Path("set").rglob("*")} == before


@pytest.mark.parametrize(
    ("columns", "expected"),
    [
        (
            {
                "video": "0.mp4",
                "prompt": "p",
                "vace_video": "1.mp4",
                "vace_video_mask": "a.png",
                "vace_reference_image": ["a.png", "b.png"],
            },
            {"control.0": 100, "mask.0": 150, "reference.0": 150, "reference.1": 200},
        ),
        (
            {"image": "c.png", "prompt": "p", "edit_image": ["a.png", "b.png"]},
            {"source.0": 150, "source.1": 200},
        ),
        ({"output_file_name": "c.png", "input_file_name": "a.png"}, {"source.0": 150}),
        ({"file_names": ["0.mp4", "b.png"], "text": "p"}, {"reference.0": 200}),
        (
            {"video": "0.mp4", "caption": "p", "ref_media_path": "1.mp4", "video_mask": "a.png"},
            {"source.0": 100, "mask.0": 100},  # there white is what has no loss
        ),
        (
            {
                "image_path": "c.png",
                "caption": "p",
                "control_path_0": "a.png",
                "control_path_1": "b.png",
            },
            {"control.0": 150, "control.1": 200},
        ),
    ],
)
def test_the_extra_columns_are_kept(columns, expected):
    clips(".")
    for name, level in [("a.png", 150), ("b.png", 200), ("c.png", 50)]:
        write_image(Path(name), level, mode="L")
    write("rows.jsonl", [columns])
    (clip,) = read_all(open_source("rows.jsonl")).values()
    assert grey(clip.pixels) == 50
    assert {role: grey(pixels) for role, pixels in clip.extras.items()} == expected


def test_against_webdatasets_reader_with_audio_and_other_columns():
    videos = clips(".")
    write("a.wav", "sound")
    write("metadata.jsonl", rows("video", "prompt", input_audio="a.wav", score="high"))
    assert main(["pack", ".", "out", "--shard-mib", "0.001"]) == 0
    tars = sorted(map(str, Path("out").glob("*.tar")))
    samples = list(webdataset.WebDataset(tars, shardshuffle=False))
    assert len(tars) == 2
    assert [(s["txt"].decode(), s["mp4"]) for s in samples] == [
        (t, v.read_bytes()) for t, v in zip(TEXTS, videos, strict=True)
    ]
    assert samples[0]["audio.0.wav"] == b"sound"
    assert json.loads(samples[0]["json"]) == {
        "videodit_format": SHARD_FORMAT,
        "checksum": ANY,
        "name": "0.mp4",
        "columns": {"score": "high"},
    }


def test_a_separate_base_folder_and_unusual_columns_are_taken_by_option():
    clips("elsewhere")
    write("metadata.jsonl", rows("clip", "short", long="the long one"))
    options = ["data.video_column=Clip", "data.caption_column=long", "data.root=elsewhere"]
    for given, message in [
        (0, r"data\.video_column=NAME"),
        (1, r"data\.caption_column=NAME"),
        (2, r"set data\.root"),
    ]:
        with pytest.raises(UserError, match=message):
            open_source("metadata.jsonl", *options[:given])
    assert set(captions("metadata.jsonl", *options).values()) == {"the long one"}
    flags = ["--video-column", "clip", "--caption-column", "long", "--root", "elsewhere"]
    assert main(["pack", "metadata.jsonl", "out", *flags]) == 0
    assert captions("out") == captions("metadata.jsonl", *options)


def test_each_split_takes_its_own_subfolder():
    write_clips(Path("set/train"), 1, "seen")
    write_clips(Path("set/test"), 1, "unseen")
    assert list(read_all(open_source("set"))) == ["seen0.mp4"]
    assert list(read_all(open_source("set", split="val"))) == ["unseen0.mp4"]
    write_clips(Path("set/car"), 1)
    assert len(open_source("set")) == 3


def test_musubis_control_folder_and_folder_of_frames():
    write_clips(Path("videos"), 1)
    for number in (0, 1):
        write_image(Path(f"controls/clip0_{number}.png"), 150 + 50 * number, mode="L")
    for number in range(8, 14):
        write_image(Path(f"frames/{number}.png"), 10 * number, mode="L")
    write("rows.jsonl", [{"video_path": str(Path("frames").absolute()), "caption": "p"}])
    write(
        "config.toml",
        MUSUBI + '[[datasets]]\nvideo_directory="videos"\ncontrol_directory="controls"',
    )
    frames, controlled = read_all(open_source("config.toml")).values()
    assert [grey(frame) for frame in frames.pixels] == [80, 90, 100, 110, 120]
    assert [grey(control) for control in controlled.extras.values()] == [150, 200]


def test_flowinones_folders_and_tars_pair_images_without_captions():
    for side, level in [("in", 50), ("out", 100)]:
        write_image(Path(f"set/{side}put/sub/a.png"), level, mode="L")
        write_image(Path(f"members/a.{side}.jpg"), level, mode="L")
    write_image(Path("set/input/alone.png"))
    write_image(Path("members/alone.in.png"))
    write("members/a.type", "c2i")
    tar_folder(Path("pairs-000000.tar"), Path("members"))
    assert main(["pack", "pairs-000000.tar", "packed"]) == 0
    for pattern in ("set", "pairs-000000.tar", "packed"):
        source = open_source(pattern)
        (pair,) = read_all(source).values()
        assert "FlowInOne" in source.stats.layouts[0]
        assert (grey(pair.extras["source.0"]), grey(pair.pixels), pair.caption) == (50, 100, "")
        assert ["alone" in name for name in reasons(source)] == [True]


def test_fastvideos_validation_prompts_serve_only_for_validation():
    clips(".")
    empty = {"image_path": None, "video_path": None, "num_inference_steps": 50, "height": 480}
    data = [{**empty, "caption": "alone"}, {**empty, "caption": "with", "video_path": "0.mp4"}]
    write("validation.json", {"data": data})
    alone, with_video = read_all(open_source("validation.json", split="val")).values()
    assert (alone.caption, alone.pixels, grey(with_video.pixels)) == ("alone", None, 50)
    assert "only in data.val" in reasons(open_source("validation.json"))["row 1"]


@pytest.mark.parametrize(
    ("prompts", "message"),
    [("a\nb\nc\n", "has 2 lines and .* has 3"), ("a\n\nb", "has 2 lines and .* has 3, and line 2")],
)
def test_two_lists_that_do_not_line_up_are_refused(prompts, message):
    clips("videos")
    write("videos.txt", LISTS["videos.txt"])
    write("prompt.txt", prompts)
    with pytest.raises(UserError, match=message):
        open_source(".")


def test_awkward_names_keep_their_own_captions():
    names = ["a.1.mp4", "a.2.MP4", "x/[b] {c}.mp4", "y/[b] {c}.mp4", "café, 日本.mp4"]
    for name in names:
        video = write_grey(Path("clips", name), 9)
        write(unicodedata.normalize("NFD", str(video.with_suffix(".txt"))), f"of {name}")
    for litter in ["._a.1.mp4", ".DS_Store", "Thumbs.db", "cache/a_wan.safetensors", "a.1.jpg"]:
        write(f"clips/{litter}", "litter")
    assert captions("clips") == {name: f"of {name}" for name in names}
    assert reasons(open_source("clips")) == {}
    assert captions("clips/x/[b] {c}.mp4") == {"[b] {c}.mp4": "of x/[b] {c}.mp4"}


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
def test_captions_read_alike_however_they_were_saved(encoding):
    write_clips(Path(), 1)
    Path("clip0.txt").write_bytes('été, "NA"\r\n007\r\n'.encode(encoding))
    assert captions(".") == {"clip0.mp4": 'été, "NA"\n007'}


def test_unusable_files_are_named_with_their_reasons_and_too_many_stop_the_run():
    folder = write_clips(Path("clips"), 10)
    (folder / "clip0.txt").unlink()
    (folder / "clip1.txt").write_bytes("кошка".encode("cp1251"))
    (folder / "clip2.txt").write_text(" \n")
    os.truncate(folder / "clip3.txt", 2**21)
    os.truncate(folder / "clip4.mp4", 500)
    write_clips(folder, 1, prefix="short", frames=3)
    with pytest.raises(UserError, match=r"6 of the 11 samples .* data\.max_skip_share=0\.5"):
        open_source(folder, SKIPS_UNCAPTIONED)
    found = reasons(open_source(folder, SKIPS_UNCAPTIONED, "data.max_skip_share=0.6"))
    expected = [
        "no caption",
        "UTF-8",
        "no caption",
        "over the limit",
        "cannot be decoded",
        "3 frames give 3",
    ]
    assert list(found) == [*(f"clip{n}.mp4" for n in range(5)), "short0.mp4"]
    assert all(part in reason for part, reason in zip(expected, found.values(), strict=True))
    assert captions(folder, "data.allow_empty_captions=true")["clip0.mp4"] == ""


def test_a_lone_video_needs_no_caption():
    assert captions(write_grey(Path("my.mp4"), 9)) == {"my.mp4": ""}


def test_the_cache_is_reused_until_a_file_changes():
    folder = write_clips(Path("clips"), 2)
    first = open_source(folder)
    assert open_source(folder).shards == first.shards
    (folder / "clip1.txt").write_text("changed")
    assert captions(folder)["clip1.mp4"] == "changed"
    assert open_source(folder).stats.fingerprint != first.stats.fingerprint


@pytest.mark.parametrize(
    ("files", "pattern", "message"),
    [
        ({"empty/notes.md": ""}, "empty", "holds no videos"),
        ({"notes.md": ""}, "notes.md", "is not a video"),
        ({"metadata.csv": "", "metadata.jsonl": ""}, ".", "name one of them"),
        ({"metadata.csv": "video,prompt\n"}, ".", "lists no samples"),
        ({"videos.txt": "a.mp4"}, ".", "has no prompt.txt"),
        ({"a.toml": "[[datasets]]\nx = 1"}, "a.toml", "none of video_jsonl_file"),
        ({"metadata.parquet": "x"}, ".", "not a readable Parquet"),
        ({"a.tar": "", "a.mp4": ""}, ".", "holds both a.tar and a.mp4"),
        ({}, "t-*.tar", "does not exist"),
        ({}, "s-{0.tar", "check its braces"),
    ],
)
def test_what_cannot_be_a_dataset_is_refused(files, pattern, message):
    for path, content in files.items():
        write(path, content)
    with pytest.raises(UserError, match=message):
        open_source(pattern)


def test_a_glob_of_clips_needs_captions_as_a_folder_does():
    write_clips(Path("clips"), 3)
    Path("clips/clip1.txt").unlink()
    assert captions("clips/*.mp4") == captions("clips")
    assert list(reasons(open_source("clips/*.mp4", SKIPS_UNCAPTIONED))) == ["clip1.mp4"]


def test_a_captioned_file_of_an_unknown_kind_is_a_counted_skip():
    write_clips(Path(), 1)
    write("photo.heic", "x"), write("photo.txt", "a caption"), write("clip0.npz", "a cache")
    assert list(reasons(open_source("."))) == ["photo.heic"]


def test_a_missing_windows_path_is_never_replaced_by_a_namesake():
    clips("cats"), write_grey(Path("9.mp4"), 9)
    write(
        "metadata.csv",
        "video,prompt\nC:\\x\\cats\\0.mp4,cat\nC:\\x\\cats\\1.mp4,cat\nC:\\x\\dogs\\9.mp4,dog",
    )
    assert list(captions("metadata.csv").values()) == ["cat", "cat"]


def test_an_extra_column_that_names_no_file_is_just_a_column():
    clips(".")
    write("metadata.jsonl", rows("video", "prompt", audio="yes"))
    assert list(captions(".").values()) == TEXTS


def test_column_options_are_refused_where_there_is_no_table():
    with pytest.raises(UserError, match=r"data\.caption_column is for a metadata file"):
        stream(f"data.train={write_clips(Path('clips'), 1)}", "data.caption_column=long")


def test_packing_into_a_link_keeps_the_link():
    Path("scratch").mkdir()
    Path("shards").symlink_to("scratch")
    assert main(["pack", str(write_clips(Path("clips"), 1)), "shards"]) == 0
    assert Path("shards").is_symlink()
    assert Path("scratch/shard-000000.tar").exists()


def test_a_run_accepts_the_table_options_for_a_table():
    clips("elsewhere")
    write("metadata.jsonl", rows("video", "short", long="the long one"))
    options = ["data.caption_column=long", "data.root=elsewhere"]
    assert len(stream("data.train=metadata.jsonl", *options).sources[0]) == 2
