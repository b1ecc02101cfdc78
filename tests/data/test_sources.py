import json
import os
import unicodedata

import pytest
import webdataset

from tests.support.videos import flat, tar_folder, write_clips, write_tar, write_video
from videodit import UserError
from videodit.core.shapes import ClipShape
from videodit.data import index
from videodit.data.layouts import find_clips
from videodit.data.pack import pack
from videodit.data.source import Source
from videodit.data.stream import Stream
from videodit.media.read import UnusableVideo

SHAPE = ClipShape(5, 32, 32, 16)


def captions(pattern):
    clips = (sample.read(SHAPE) for sample in Source(str(pattern), SHAPE).samples())
    return {clip.name: clip.caption for clip in clips}


def test_against_webdatasets_reader(tmp_path):
    clips = write_clips(tmp_path / "clips", 5)
    packed = pack(find_clips(clips), clips, tmp_path / "out", shard_bytes=4000)
    tars = sorted(map(str, (tmp_path / "out").glob("*.tar")))
    assert packed.shards == len(tars) > 1
    samples = list(webdataset.WebDataset(tars, shardshuffle=False))
    assert [s["txt"].decode() for s in samples] == [f"clip number {n}" for n in range(5)]
    assert samples[3]["mp4"] == (clips / "clip3.mp4").read_bytes()
    assert json.loads(samples[3]["json"]) == {"videodit_format": 1, "name": "clip3.mp4"}


def test_awkward_names_keep_their_own_captions(tmp_path):
    names = ["a.1.mp4", "a.2.MP4", "x/[b] {c}.mp4", "y/[b] {c}.mp4", "café, 日本.mp4"]
    for name in names:
        video = write_video(tmp_path / "clips" / name, [flat(9)] * 5)
        caption = unicodedata.normalize("NFD", str(video.with_suffix(".txt")))
        (tmp_path / caption).write_text(f"of {name}")
    (tmp_path / "clips" / "._a.1.mp4").write_bytes(b"resource fork")
    assert captions(tmp_path / "clips") == {name: f"of {name}" for name in names}
    assert captions(tmp_path / "clips" / "x/[b] {c}.mp4") == {"[b] {c}.mp4": "of x/[b] {c}.mp4"}


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_captions_read_alike_however_they_were_saved(tmp_path, encoding):
    write_clips(tmp_path, 1)
    (tmp_path / "clip0.txt").write_bytes('été, "NA"\r\n007\r\n'.encode(encoding))
    assert captions(tmp_path) == {"clip0.mp4": 'été, "NA"\n007'}


def test_unusable_files_are_named_with_their_reasons_on_every_run(tmp_path):
    clips = write_clips(tmp_path / "clips", 4)
    (clips / "clip0.txt").unlink()
    (clips / "clip1.txt").write_bytes("été".encode("latin-1"))
    (clips / "clip2.mp4").write_bytes((clips / "clip2.mp4").read_bytes()[:500])
    write_clips(clips, 1, prefix="short", frames=3)
    for _ in range(2):
        source = Source(str(clips), SHAPE)
        reasons = {skip.name: skip.reason for skip in source.skipped}
        assert len(source) == 1
        assert "clip0.txt" in reasons["clip0.mp4"]
        assert "UTF-8" in reasons["clip1.mp4"]
        assert "cannot be decoded" in reasons["clip2.mp4"]
        assert "fewer than data.frames=5" in reasons["short0.mp4"]


def test_a_lone_video_needs_no_caption(tmp_path):
    assert captions(write_video(tmp_path / "my.mp4", [flat(9)] * 5)) == {"my.mp4": ""}


def test_the_cache_is_reused_until_a_file_changes_and_the_source_is_left_alone(tmp_path):
    clips = write_clips(tmp_path / "clips", 2)
    listing, first = sorted(tmp_path.rglob("*")), Source(str(clips), SHAPE)
    assert Source(str(clips), SHAPE).tars == first.tars
    (clips / "clip1.txt").write_text("changed")
    assert captions(clips)["clip1.mp4"] == "changed"
    assert Source(str(clips), SHAPE).fingerprint != first.fingerprint
    assert sorted(tmp_path.rglob("*")) == listing


def test_foreign_tars_are_indexed_once_and_elsewhere(tmp_path, monkeypatch):
    for number, prefix in enumerate("ab"):
        tar_folder(tmp_path / f"s-{number:03d}.tar", write_clips(tmp_path / prefix, 2, prefix))
    listing = sorted(tmp_path.iterdir())
    expected = {f"{prefix}{n}": f"{prefix} number {n}" for prefix in "ab" for n in range(2)}
    for pattern in ("s-{000..001}.tar", "s-{000,001}.tar", "s-*.tar", "."):
        assert captions(tmp_path / pattern) == expected
    assert sorted(tmp_path.iterdir()) == listing
    monkeypatch.setattr(index, "build_index", None)
    assert len(index.load_index(tmp_path / "s-000.tar").entries) == 2


def test_a_lost_index_is_rebuilt_with_the_original_names(tmp_path):
    clips = write_clips(tmp_path / "clips", 2)
    pack(find_clips(clips), clips, tmp_path / "out")
    (tmp_path / "out" / "shard-000000.tar.index.json").unlink()
    assert captions(tmp_path / "out") == captions(clips)


def test_an_index_from_a_later_release_is_refused(tmp_path):
    tar = tar_folder(tmp_path / "a.tar", write_clips(tmp_path / "clips", 1))
    index.index_beside(tar).write_text('{"format_version": 99}')
    with pytest.raises(UserError, match="upgrade videodit"):
        Source(str(tar), SHAPE)


def test_mistakes_in_patterns_and_tars_are_refused(tmp_path):
    whole = tar_folder(tmp_path / "s-0.tar", write_clips(tmp_path / "clips", 2)).read_bytes()
    (tmp_path / "cut.tar").write_bytes(whole[:1800])
    write_tar(tmp_path / "images.tar", {"a.png": b"x", "a.txt": b"y"})
    (tmp_path / "empty").mkdir()
    for pattern, message in [
        ("s-{0..1}.tar", r"s-1.tar \(from .*\) does not exist"),
        ("t-*.tar", "does not exist"),
        ("s-{0.tar", "check its braces"),
        ("cut.tar", "not a whole, uncompressed tar"),
        ("images.tar", "needs a video and a txt"),
        ("empty", "holds no tars and no videos"),
        ("clips/clip0.txt", "is not a video"),
    ]:
        with pytest.raises(UserError, match=message):
            Source(str(tmp_path / pattern), SHAPE)


def test_a_tar_cut_between_two_members_is_refused(tmp_path):
    tar = tar_folder(tmp_path / "a.tar", write_clips(tmp_path / "clips", 2))
    os.truncate(tar, index.build_index(tar).entries[1].video[0] - 512)
    with pytest.raises(UserError, match="not a whole"):
        Source(str(tar), SHAPE)


def test_a_damaged_sample_is_redrawn_the_same_way_each_time_and_moves_no_other(tmp_path):
    clips = write_clips(tmp_path / "clips", 4)
    pack(find_clips(clips), clips, tmp_path / "out")
    source = Source(str(tmp_path / "out"), SHAPE)
    stream = Stream([source], None, seed=0, global_batch_size=4, shuffle_buffer=10)

    def names():
        step = stream.read_step(1, range(4), lambda sample: sample.read(SHAPE).name)
        return step.samples, {skip.name for skip in step.skipped}

    before, _ = names()
    with source.tars[0].open("r+b") as tar:
        tar.seek(source.sample(0, 2).entry.video[0] + 600)
        tar.write(b"rot")
    after, skipped = names()
    assert skipped == {"clip2.mp4"}
    assert [a == b for a, b in zip(before, after, strict=True)] == [
        n != "clip2.mp4" for n in before
    ]
    assert names() == (after, skipped)


def test_a_source_that_never_decodes_stops_the_run(tmp_path):
    source = Source(str(write_clips(tmp_path, 1)), SHAPE)

    def fail(sample):
        raise UnusableVideo("it is damaged")

    with pytest.raises(UserError, match=r"clip0\.mp4: it is damaged"):
        Stream([source], None, seed=0, global_batch_size=1, shuffle_buffer=1).read_step(
            1, [0], fail
        )
