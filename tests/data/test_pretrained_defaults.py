"""What becomes of a raw folder under pretrained weights, with no setting given."""

from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest

import videodit
from tests.support.runs import SHORT, train
from tests.support.videos import numbered, numbers, write_clips, write_image, write_video
from videodit import UserError
from videodit.cli.main import main

SIZE = ["data.frames=17", "data.height=32", "data.width=64"]


@pytest.fixture
def base(tiny_wan):
    return [*(each for each in SHORT if "demo" not in each), *SIZE, f"model.pretrained={tiny_wan}"]


def opened(*overrides):
    return videodit.VideoDataModule(videodit.compose(overrides))


def test_every_file_keeps_its_shape_and_a_long_one_its_last_frame(base):
    write_video(Path("clips/long.mp4"), [numbered(n, 32, 64) for n in range(40)])
    write_video(Path("clips/upright.mp4"), [numbered(n, 64, 32) for n in range(9)])
    write_image(Path("clips/photo.png"), size=(32, 64))
    for name in ("long", "photo"):
        Path(f"clips/{name}.txt").write_text(name)
    found = list(videodit.samples(videodit.compose([*base, "data.train=clips"])))
    assert [(s.name, s.caption, *s.pixels.shape[:3]) for s in found] == [
        *[("long.mp4", "long", 17, 32, 64)] * 3,
        ("photo.png", "photo", 1, 64, 32),
        ("upright.mp4", "", 9, 64, 32),
    ]
    assert {n for sample in found[:3] for n in numbers(sample.pixels)} == set(range(40))


def test_a_folder_in_which_most_files_lack_captions_is_refused(base):
    write_clips(Path("clips"), 3)
    Path("clips/clip1.txt").unlink(), Path("clips/clip2.txt").unlink()
    with pytest.raises(UserError, match=r"no caption, such as clip1\.mp4"):
        opened(*base, "data.train=clips")
    for advice in ("trigger=ohwx", "default_caption=a", "allow_empty_captions=true"):
        assert len(opened(*base, "data.train=clips", f"data.{advice}").sources[0]) == 3


@pytest.mark.parametrize("command", ["train", "encode", "inspect"])
def test_pretrained_weights_get_the_demo_only_by_asking(base, command, capsys):
    assert main([command, *base]) == 2
    assert "add data.train=CLIPS, or data.demo_clips=1" in " ".join(capsys.readouterr().err.split())
    assert not list(Path().iterdir())


@pytest.mark.parametrize(
    ("setting", "count"),
    [("data.demo_clips=1", 1), ("data=synthetic", 16), ("data.buckets.frames=[5] data.train=a", 2)],
)
def test_the_defaults_give_way_to_the_demo_to_noise_and_to_own_buckets(base, setting, count):
    write_clips(Path("a"), 1, frames=10)
    assert len(opened(*base, *setting.split()).sources[0]) == count


def test_tars_keep_the_framing_that_they_were_encoded_with_unless_another_is_asked_for(base):
    write_clips(Path("clips"), 1, frames=40)
    framing = ["data.window=center", "data.buckets.auto=false"]
    assert main(["encode", *base, "data.train=clips", *framing]) == 0
    data = opened(*base, "data.train=encoded").config.data
    assert (data.window, data.buckets.auto) == ("center", False)
    with pytest.raises(UserError, match="from the center, and the config asks for"):
        train("run", "data.train=encoded", "data.window=all", base=base)


@pytest.mark.parametrize(("gib", "is_kept"), [(64, True), (0.001, False)])
def test_samples_are_encoded_once_if_they_fit_in_memory(base, monkeypatch, gib, is_kept):
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(total=gib * 2**30))
    write_clips(Path("clips"), 1, frames=17 * 20)
    assert opened(*base, "data.train=clips").resident == is_kept
