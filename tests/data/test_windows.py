"""The windows of a long video: their given frames, their cost, and their failures."""

import signal
from pathlib import Path

import av
import pytest

import videodit
from tests.support.runs import SMALL, train
from tests.support.videos import numbered, numbers, write_clips, write_image, write_video
from videodit import UserError
from videodit.cli.main import main
from videodit.core import signals
from videodit.core.device import Compute
from videodit.media import video
from videodit.models.nano import CosineCodec


def samples(*overrides):
    return videodit.samples(videodit.compose([*SMALL, "data.window=all", *overrides]))


def test_a_given_first_or_last_picture_serves_only_the_window_at_that_end():
    write_video(Path("a.mp4"), [numbered(n) for n in range(15)])
    write_image(Path("first.png"), (0, 0, 0)), write_image(Path("last.png"), (255, 255, 255))
    row = '{"video": "a.mp4", "edit_image": ["last.png", "first.png"], "prompt": "a"}'
    Path("rows.jsonl").write_text(row)

    def given(*overrides):
        found = samples("data.train=rows.jsonl", *overrides)
        return [[numbers(picture)[0] for picture in s.all_of("source")] for s in found]

    assert given("task=flf2v") == [[255, 4], [5, 9], [10, 0]]
    assert given("task=flf2v", "data.window=center") == [[5, 9]]
    assert given("task=pairs") == [[255, 0]] * 3


@pytest.mark.parametrize("name", ["a.mp4", "a.mkv", "a.ts", "a.avi"])
@pytest.mark.parametrize("source", ["cuts.toml", "rows.csv"])
def test_a_late_window_has_its_own_frames_and_decodes_few_others(name, source, monkeypatch):
    pictures = [numbered(n % 256) for n in range(300)]
    write_video(Path("videos", name), pictures, gop_size=12)
    write_video(Path("control.mp4"), pictures, fps=25, gop_size=7)
    Path("videos/a.txt").write_text("stripes")
    Path("rows.csv").write_text(f"video,prompt,control_video\nvideos/{name},stripes,control.mp4")
    section = 'video_directory = "videos"\ntarget_frames = [5]\nframe_extraction = "chunk"'
    Path("cuts.toml").write_text(f"[[datasets]]\n{section}")
    found, decoded, decode = samples(f"data.train={source}"), [], video._decode
    assert numbers(found[0].pixels) == [0, 1, 2, 3, 4]

    monkeypatch.setattr(video, "_decode", lambda *a: (decoded.append(1) or f for f in decode(*a)))
    for window in (8, 47, 59):
        decoded.clear()
        sample = found[window]
        assert len(sample.extras) == (source == "rows.csv")
        for pixels in (sample.pixels, *sample.extras.values()):
            assert numbers(pixels) == [n % 256 for n in range(5 * window, 5 * window + 5)]
        assert len(decoded) < 150


@pytest.fixture
def holed():
    """A video of 28 windows, most of which lie in a stretch of zeros."""
    pictures = [numbered(n) for n in range(140)]
    file = write_video(Path("clips/a.mp4"), pictures, gop_size=5, max_b_frames=0)
    file.with_suffix(".txt").write_text("stripes")
    with av.open(file) as container:
        places = [packet.pos for packet in container.demux() if packet.size]
    data = bytearray(file.read_bytes())
    data[places[25] : places[135]] = bytes(places[135] - places[25])
    file.write_bytes(data)
    found = samples("data.train=clips")
    unusable = len(found) - len(list(found))
    assert unusable >= 22
    return unusable


@pytest.mark.parametrize("kept", ["auto", 0])
def test_each_failed_window_counts_towards_the_limit(holed, kept):
    settings = ["data.train=clips", "data.window=all", "data.num_workers=0", "trainer.max_steps=28"]
    with pytest.raises(UserError, match=r"(?s)of the 28 samples .* are unusable.*a\.mp4 from \d"):
        train("run", *settings, f"data.keep_encoded={kept}")


def test_inspect_and_the_summary_count_the_same_failed_windows(holed, capsys):
    settings = ["data.train=clips", "data.window=all"]
    assert main(["inspect", *SMALL, *settings, "--samples", "2"]) == 0
    assert f"since {holed} of the 28 samples" in capsys.readouterr().out
    train("run", *settings, "data.max_skip_share=1", "trainer.max_steps=1")
    assert f"{holed} samples" in capsys.readouterr().out


def test_encoding_at_the_start_stops_at_a_requeueing_signal(monkeypatch):
    config = videodit.compose([*SMALL, f"data.train={write_clips(Path('clips'), 4)}"])
    data = videodit.VideoDataModule(config, Compute.resolve("cpu", "fp32"))
    calls, encode = [], CosineCodec.encode

    def signalled(*arguments):
        calls.append(signal.raise_signal(signal.SIGUSR1))
        return encode(*arguments)

    monkeypatch.setattr(CosineCodec, "encode", signalled)
    with signals.catching(signals.REQUEUEING), pytest.raises(signals.Stopped):
        data.encode_ahead()
    assert len(calls) == 1
