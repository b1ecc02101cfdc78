"""`data.hold_out`: files of `data.train` that only validate."""

import shutil
from pathlib import Path

import pytest

import videodit
from tests.support.runs import SMALL, train
from tests.support.videos import write_clips
from videodit import UserError
from videodit.cli.main import main
from videodit.core.device import Compute
from videodit.inference.validation_set import ValidationSet
from videodit.runs.saved import SavedModel

BASE = [*SMALL, "validation.every=1", "validation.loss_clips=4", "data.window=all"]


@pytest.fixture(scope="module")
def clips(tmp_path_factory):
    """Fifty files of two windows each."""
    folder = write_clips(tmp_path_factory.mktemp("fifty"), 1, frames=10)
    for number in range(1, 50):
        shutil.copy(folder / "clip0.mp4", folder / f"clip{number}.mp4")
        (folder / f"clip{number}.txt").write_text(f"clip number {number}")
    return folder


def opened(folder, *overrides):
    return videodit.VideoDataModule(videodit.compose([*BASE, f"data.train={folder}", *overrides]))


def trained_on(data):
    return {sample.name for source in data.sources for sample in source.samples()}


def loss_names(validation_set):
    return [clip.name for clip in validation_set.with_videos(4, 0, 1).values()]


def test_from_fifty_files_four_whole_ones_give_the_loss_and_never_train(clips):
    data = opened(clips)
    data.encode_on(Compute.resolve("cpu", "fp32"))
    held = loss_names(data.validation_set)
    assert data.loss_is_held_out
    assert len(set(held)) == data.config.data.hold_out == 4
    steps = (data.stream.read_step(n, [0], lambda sample, _: sample.name) for n in range(1, 93))
    assert {step.samples[0] for step in steps} == {f.name for f in clips.glob("*.mp4")} - set(held)


def test_of_forty_nine_files_none_is_held_out_unasked(clips):
    Path(shutil.copytree(clips, "fewer"), "clip7.mp4").unlink()
    Path("fewer/clip7.txt").unlink()
    assert len(trained_on(data := opened("fewer"))) == 49
    assert not data.loss_is_held_out
    assert len(trained_on(opened("fewer", "data.hold_out=3"))) == 46
    with pytest.raises(UserError, match="use at most 24"):
        opened("fewer", "data.hold_out=25")


@pytest.mark.parametrize(
    ("setting", "files", "is_held_out"),
    [
        ("data.hold_out=0", 50, False),
        ("validation.every=0", 50, False),
        ("data.val=others", 50, True),
        ("data.val=prompts.txt", 46, True),
        ("data.val={clips}/clip1.mp4", 50, False),
    ],
)
def test_files_are_held_out_only_where_validation_has_no_others(clips, setting, files, is_held_out):
    write_clips(Path("others"), 1, "other")
    Path("prompts.txt").write_text("a fox")
    data = opened(clips, setting.format(clips=clips))
    assert (len(trained_on(data)), data.loss_is_held_out) == (files, is_held_out)


def test_an_added_file_displaces_at_most_one_held_out_file(clips):
    write_clips(shutil.copytree(clips, Path("more")), 1, "added")
    assert len(trained_on(opened("more")) - trained_on(opened(clips))) == 1


@pytest.mark.ci
def test_encoded_tars_hold_out_the_same_files_and_evaluation_finds_them_again(clips, capsys):
    assert main(["encode", *BASE, f"data.train={clips}"]) == 0
    run = train("run", "data.train=encoded", "trainer.max_steps=1", base=BASE)
    held = {file.name for file in clips.glob("*.mp4")} - trained_on(opened(clips))
    assert "held out for validation" in capsys.readouterr().out
    again = ValidationSet.open(SavedModel.open(str(run.dir)).config, Compute.resolve("cpu", "fp32"))
    assert again.loss_is_held_out
    assert set(loss_names(again)) == held
