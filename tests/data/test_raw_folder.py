"""A folder trains as it is: automatic buckets, windows, triggers, sizes and epochs."""

import json
import os
import tarfile
from pathlib import Path

import pytest
import torch
from PIL import Image

import videodit
from tests.support.runs import SMALL, series, train
from tests.support.sources import open_source
from tests.support.videos import (
    flat,
    numbered,
    numbers,
    write_clips,
    write_grey,
    write_image,
    write_video,
)
from videodit.cli.main import main
from videodit.data.open import describe_source

UNTIMED = [each for each in SMALL if "max_steps" not in each]
RAW = ["data.train=clips", "data.buckets.auto=true", "data.window=all", "data.trigger=ohwx"]


def samples(*overrides, split="train"):
    return videodit.samples(videodit.compose([*SMALL, *overrides]), split)


def counting(name, frames, fps=16, **size):
    return write_video(Path(name), [numbered(n, **size) for n in range(frames)], fps)


def test_automatic_buckets_keep_each_shape_and_length_at_the_configured_area():
    for name, frames, size in [("tall", 20, (128, 32)), ("short", 6, (64, 64))]:
        write_video(Path(f"clips/{name}.mp4"), [flat(90, *size)] * frames)
    write_image(Path("clips/wide.png"), size=(180, 80))
    found = samples(*RAW, "data.window=start", "data.frames=9", "data.height=64", "data.width=64")
    assert {clip.name: tuple(clip.pixels.shape[:3]) for clip in found} == {
        "short.mp4": (5, 64, 64), "tall.mp4": (9, 128, 32), "wide.png": (1, 48, 80),
    }  # fmt: skip


def test_every_window_of_a_video_is_a_sample_which_encode_stores():
    counting("clips/a.mp4", 24)
    settings = [*RAW, "data.frames=9"]
    expected = [list(range(9)), list(range(9, 18)), list(range(18, 23))]
    assert [numbers(clip.pixels) for clip in samples(*settings)] == expected

    assert main(["encode", "--out=encoded", *SMALL, *settings]) == 0
    train("raw", *settings)
    train("stored", *settings, "data.train=encoded")
    assert len(samples(*settings, "data.train=encoded")) == 3
    assert series("stored") == pytest.approx(series("raw"), rel=1e-2)


def test_cropping_and_unseen_footage_are_reported_with_the_setting_that_helps(capsys):
    counting("clips/a.mp4", 40, height=128)
    assert main(["inspect", *SMALL, "data.train=clips", "data.trigger=ohwx"]) == 0
    said = " ".join(capsys.readouterr().out.split())
    assert "1 cropped by more than a fifth: data.buckets.auto=true" in said
    assert "2.2 of the 2.5 seconds are never seen: data.window=all" in said
    assert main(["inspect", *SMALL, *RAW, "data.height=64", "data.width=64"]) == 0
    said = capsys.readouterr().out
    assert "cropped" not in said and "never seen" not in said


@pytest.mark.parametrize(
    ("caption", "default", "expected"),
    [
        ("a dog", None, "ohwx, a dog"),
        ("a photo of ohwx.", None, "a photo of ohwx."),
        ("an ohwxy dog", None, "ohwx, an ohwxy dog"),
        ("[trigger] runs", None, "ohwx runs"),
        (None, None, "ohwx"),
        (None, "a man", "ohwx, a man"),
    ],
)
def test_the_trigger_stands_once_in_every_caption(caption, default, expected):
    video = write_grey(Path("clips/a.mp4"), 90)
    if caption:
        video.with_suffix(".txt").write_text(caption)
    (clip,) = samples(*RAW, f"data.default_caption={default or 'null'}")
    assert clip.caption == expected


def test_another_trigger_encodes_the_captions_again_and_is_refused_until_then():
    write_clips(Path("clips"), 1)
    assert main(["encode", "--out=encoded", *SMALL, *RAW]) == 0
    with pytest.raises(videodit.UserError, match="ohwx"):
        samples(*RAW, "data.train=encoded", "data.trigger=sks")
    assert main(["encode", "--out=encoded", *SMALL, *RAW, "data.trigger=sks"]) == 0
    assert (
        samples(*RAW, "data.train=encoded", "data.trigger=sks")[0].caption == "sks, clip number 0"
    )


def test_each_source_has_its_own_size():
    write_clips(Path("clips"), 1)
    write_image(Path("stills/a.png"), size=(128, 128))
    settings = ["data.train='clips,stills'", "data.trigger=ohwx", "data.sizes=[null,[64,64]]"]
    assert [clip.pixels.shape[:3] for clip in samples(*settings)] == [(5, 32, 32), (1, 64, 64)]
    assert train("run", *settings).step == 6
    with pytest.raises(videodit.UserError, match=r"data\.sizes"):
        samples(*settings, "data.sizes=[[64,64]]")


def test_epochs_give_the_steps_and_more_of_them_train_on():
    write_clips(Path("clips"), 3)
    settings = [*UNTIMED, "data.train=clips", "log.sample_keys=true"]
    assert train("run", "trainer.epochs=2", base=settings).step == 6
    seen = sorted(name for names in series("run", "data/keys").values() for name in names)
    assert seen == [f"clip{n}.mp4" for n in (0, 0, 1, 1, 2, 2)]
    assert train("run", "trainer.epochs=3", base=settings).step == 9
    assert train("pairs", "trainer.epochs=2", "data.batch_size=2", base=settings).step == 3
    with pytest.raises(videodit.UserError, match="both give the length"):
        train("both", "trainer.epochs=2")


def test_many_kept_samples_train_as_those_that_are_read_each_time():
    counting("clips/a.mp4", 90)
    train("kept", *RAW, "data.keep_encoded=100")
    train("read", *RAW, "data.keep_encoded=0", "data.num_workers=0")
    assert series("kept") == series("read")


def test_inspect_writes_its_page_with_every_reason_when_nothing_is_usable():
    for number in range(8):
        write_grey(Path(f"clips/{number}.mp4"), 90).with_suffix(".txt").write_text("a wall")
    Path("clips/<b>notes.doc").write_text("mine")
    settings = ["model.variant=t2v-1.3b", "data.buckets.auto=false", "data.train=clips"]
    main(["inspect", *settings, "--out=page.html"])
    page = Path("page.html").read_text()
    assert page.count("the shortest bucket needs 81") == 8
    assert "&lt;b&gt;notes.doc" in page


def test_the_banner_sums_up_the_rarest_of_many_buckets():
    for number, size in enumerate([(32, 32), (32, 32), (16, 64), (64, 16)]):
        write_image(Path(f"clips/{number}.png"), size=size)
    lines = list(describe_source(open_source("clips", *RAW), buckets=1))
    assert lines[2:4] == ["2 of 1x32x32 at 16 fps", "2 in 2 other buckets"]


def test_no_file_and_no_member_of_a_tar_goes_uncounted():
    clips = write_clips(Path("clips"), 2)
    for suffix in (".mp4", ".txt"):
        os.link(clips / f"clip0{suffix}", clips / f"hard{suffix}")
        (clips / f"soft{suffix}").symlink_to(f"clip1{suffix}")
    (clips / "lost.mp4").symlink_to("nowhere.mp4")
    (clips / "notes.doc").write_text("mine")
    with tarfile.open("a.tar", "w") as tar:
        tar.add(clips, ".")
    for source in ("a.tar", "clips"):
        found = samples(f"data.train={source}")
        assert sorted(clip.caption[-1] for clip in found) == ["0", "0", "1", "1"]
        left_out = " ".join(skip.name for skip in found.skips())
        assert "lost" in left_out and "notes" in left_out


def test_a_control_of_pictures_keeps_step_with_its_target():
    counting("a.mp4", 30, fps=30)
    Path("control").mkdir()
    for number in range(30):
        Image.fromarray(numbered(number)).save(f"control/{number}.png")
    Path("rows.jsonl").write_text('{"video": "a.mp4", "control_path": "control", "caption": "a"}')
    found = list(samples("data.train=rows.jsonl", "task=vace", "data.window=all"))
    assert numbers(found[1].pixels) == [9, 11, 13, 15, 17]
    assert all(numbers(clip.extras["control.0"]) == numbers(clip.pixels) for clip in found)


def test_diffusion_pipes_captions_each_make_a_sample():
    for name in ("a", "b"):
        write_grey(Path(f"clips/{name}.mp4"), 90)
    listed = {"a.mp4": ["one", "two"], "b.mp4": ["three"], "gone.mp4": ["four"]}
    Path("clips/captions.json").write_text(json.dumps(listed))
    found = samples("data.train=clips")
    assert [clip.caption for clip in found] == ["one", "two", "three"]
    assert [skip.name for skip in found.skips()] == ["gone.mp4"]


@pytest.mark.parametrize(
    ("keys", "starts"),
    [
        ("target_frames = [5, 9]", [(5, 0), (9, 0)]),
        ('target_frames = [9]\nframe_extraction = "chunk"', [(9, 0), (9, 9)]),
        ('target_frames = [9]\nframe_extraction = "slide"\nframe_stride = 7', [(9, 0), (9, 7)]),
        (
            'target_frames = [5]\nframe_extraction = "uniform"\nframe_sample = 3',
            [(5, 0), (5, 7), (5, 15)],
        ),
        ('frame_extraction = "full"', [(17, 0)]),
        ("target_frames = [5]\nnum_repeats = 2", [(5, 0), (5, 0)]),
    ],
)
def test_a_musubi_toml_cuts_as_it_does_there(keys, starts):
    counting("clips/a.mp4", 20, fps=30).with_suffix(".txt").write_text("a")
    Path("set.toml").write_text(f'[[datasets]]\nvideo_directory = "clips"\n{keys}')
    found = [numbers(clip.pixels) for clip in samples("data.train=set.toml")]
    assert sorted(found) == sorted(list(range(at, at + length)) for length, at in starts)


def test_a_musubi_toml_has_its_files_sizes_and_captions_and_names_what_is_ignored(capsys):
    for path in (write_grey(Path("clips/a.mp4"), 90), write_image(Path("clips/b.png"))):
        path.with_suffix(".caption").write_text(f"of {path.name}")
    write_clips(Path("clips/below"), 1)
    Path("set.toml").write_text(
        '[general]\nresolution = [64, 32]\ncaption_extension = ".caption"\nbatch_size = 4\n'
        '[[datasets]]\nvideo_directory = "clips"\ntarget_frames = [5]\n'
        '[[datasets]]\nimage_directory = "clips"\nresolution = 48\nflip_aug = true'
    )
    found = {clip.caption: clip.pixels.shape[:3] for clip in samples("data.train=set.toml")}
    assert found == {"of a.mp4": (5, 32, 64), "of b.png": (1, 48, 48)}
    train("run", "data.train=set.toml")
    said = " ".join(capsys.readouterr().out.split())
    assert "ignored: batch_size (use data.batch_size), flip_aug" in said


def test_samples_are_what_the_model_is_given():
    write_clips(Path("clips"), 2)
    found = samples("data.train=clips")
    assert (len(found), found[-1].name, found[0].extras) == (2, "clip1.mp4", {})
    assert found[0].pixels.dtype == torch.uint8 and found[0].pixels.shape == (5, 32, 32, 3)
    with pytest.raises(videodit.UserError, match='"train" or "val"'):
        samples(split="test")
