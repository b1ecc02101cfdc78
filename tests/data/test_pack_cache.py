"""The cache of tars that loose files are packed into."""

import os
from pathlib import Path

import pytest

from tests.support.sources import captions, open_source
from tests.support.videos import write_clips, write_image
from videodit.cli.main import main
from videodit.data import pack
from videodit.data.layouts.dataset import LayoutOptions
from videodit.data.layouts.detect import find_dataset
from videodit.files.locks import take_lock


@pytest.fixture(autouse=True)
def a_tar_for_each_clip(monkeypatch, tmp_path):
    monkeypatch.setattr(pack, "SHARD_BYTES", 1)
    monkeypatch.setenv("VIDEODIT_CACHE", str(tmp_path / "cache"))


def packed(folder="clips"):
    options = LayoutOptions(allow_empty_captions=True)
    shards = pack.pack_into_cache(find_dataset(Path(folder), options), folder, options)
    return [Path(shard.location) for shard in shards]


def in_cache():
    return set(Path("cache").absolute().rglob("*.tar"))


def test_a_trigger_another_split_and_a_move_make_no_other_copy():
    open_source(write_clips(Path("clips"), 3))
    before = in_cache()
    open_source("clips", "data.trigger=ohwx")
    open_source("clips", split="val")
    open_source(Path("clips").rename("moved"))
    assert len(before) == 3
    assert in_cache() == before


def test_one_changed_file_leaves_the_other_tars_and_gives_what_packing_anew_does():
    write_clips(Path("clips"), 5)
    before = packed()
    Path("clips/clip2.txt").write_text("another caption")
    assert [tar in before for tar in packed()] == [True, False, False, True, True]
    assert main(["pack", "clips", "anew", "--shard-mib", "0.0001"]) == 0
    assert open_source("clips").stats.fingerprint == open_source("anew").stats.fingerprint
    assert captions("clips")["clip2.mp4"] == "another caption"


def test_files_of_one_name_size_and_date_in_two_folders_are_not_taken_for_each_other():
    for folder, level in {"dark": 10, "light": 200}.items():
        os.utime(write_image(Path(folder, "a.bmp"), level), (0, 0))
    assert packed("dark") != packed("light")


def test_over_its_cap_the_cache_keeps_only_what_live_processes_read(monkeypatch):
    write_clips(Path("clips"), 1)
    (read_elsewhere,) = packed()
    Path("clips/clip0.txt").write_text("a second caption")
    (unread,) = packed()
    assert in_cache() == {read_elsewhere, unread}

    monkeypatch.setenv("VIDEODIT_CACHE_GB", "0")
    Path("clips/clip0.txt").write_text("a third caption")
    with Path("cache/packed/.pins-of-another-run").open("w+") as pins:
        print(read_elsewhere.parent.name, file=pins, flush=True)
        assert take_lock(pins, shared=True) == "taken"
        (own,) = packed()
        assert in_cache() == {read_elsewhere, own}
    assert packed() == [own]
    assert in_cache() == {own}
