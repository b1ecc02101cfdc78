from fractions import Fraction

import numpy as np
import pytest
import torch

from tests.support.videos import decode, flat, footage, write_video
from videodit.core.shapes import ClipShape
from videodit.media.demo import draw_demo
from videodit.media.read import UnusableVideo, probe, read_clip
from videodit.media.write import write_mp4

ONE_FRAME = ClipShape(1, 32, 32, 16)


def frame_numbers(path, frames, fps):
    """For videos whose frame n has the grey level 8n."""
    clip = read_clip(path.read_bytes(), ClipShape(frames, 32, 32, fps))
    return (clip.float().mean(dim=(1, 2, 3)) / 8).round().int().tolist()


@pytest.mark.parametrize("extension", ["mp4", "mkv", "mov", "avi"])
@pytest.mark.parametrize(
    ("fps", "expected"), [(16, [0, 1, 2, 3, 4]), (48, [0, 3, 6, 9, 12]), (25, [0, 2, 3, 5, 6])]
)
def test_one_second_stays_one_second(tmp_path, extension, fps, expected):
    path = write_video(tmp_path / f"a.{extension}", [flat(8 * n) for n in range(20)], fps)
    assert frame_numbers(path, 5, 16) == expected


def test_frames_are_picked_by_timestamp_from_the_first_one_on(tmp_path):
    times = [500, 520, 540, 600, 690, 705, 900, 1000]
    path = write_video(tmp_path / "a.mp4", [flat(8 * n) for n in range(8)], times=times)
    assert frame_numbers(path, 5, 10) == [0, 3, 5, 5, 6]


@pytest.mark.parametrize("fps", [16, 25, 60, Fraction(30000, 1001)])
@pytest.mark.parametrize("extension", ["mp4", "mkv"])
def test_the_probe_knows_how_many_frames_can_be_read(tmp_path, fps, extension):
    data = write_video(tmp_path / f"a.{extension}", [flat(0)] * 14, fps).read_bytes()
    most = -(-14 * 16 // fps)
    fits, too_long = ClipShape(most, 32, 32, 16), ClipShape(most + 1, 32, 32, 16)
    assert probe(data).too_short_for(fits) is None
    assert len(read_clip(data, fits)) == most
    assert f"14 frames give {most}" in probe(data).too_short_for(too_long)
    with pytest.raises(UnusableVideo, match=f"only {most} of"):
        read_clip(data, too_long)


def test_a_wide_video_is_cropped_in_the_middle_and_not_stretched(tmp_path):
    picture = flat(0, 64, 192)
    picture[16:48, 80:112] = 255
    data = write_video(tmp_path / "a.mp4", [picture]).read_bytes()
    white = read_clip(data, ONE_FRAME)[0, :, :, 0] > 127
    assert white.sum() == white[8:24, 8:24].sum() == 16 * 16


def test_non_square_pixels_are_shown_as_a_player_would(tmp_path):
    picture = flat(0, 32, 32)
    picture[8:24, 12:20] = 255
    path = write_video(tmp_path / "a.mp4", [picture], sample_aspect_ratio=Fraction(2))
    white = read_clip(path.read_bytes(), ONE_FRAME)[0, :, :, 0] > 127
    assert white.sum() == white[8:24, 8:24].sum() == 16 * 16


def test_a_phones_rotation_flag_is_obeyed(tmp_path):
    picture = flat(0, 32, 64)
    picture[:, :32] = 255
    data = write_video(tmp_path / "a.mp4", [picture], rotation=-90).read_bytes()
    assert (probe(data).width, probe(data).height) == (32, 64)
    upright = read_clip(data, ClipShape(1, 64, 32, 16))[0]
    assert upright[:30].min() > 240  # a clockwise turn brings the left half to the top
    assert upright[34:].max() < 15


@pytest.mark.parametrize(
    "tags", [{}, {"colorspace": 1}, {"colorspace": 6}, {"colorspace": 1, "color_range": 2}]
)
def test_colour_tags_are_obeyed(tmp_path, tags):
    data = write_video(tmp_path / "a.mp4", [flat((200, 40, 90))], **tags).read_bytes()
    assert read_clip(data, ONE_FRAME)[0, 16, 16].tolist() == pytest.approx([200, 40, 90], abs=3)


def test_against_pyav_on_real_footage():
    path = footage("bikes.mp4")
    found = read_clip(path.read_bytes(), ClipShape(5, 272, 640, 25))
    assert np.abs(found.numpy().astype(int) - decode(path)[:5]).mean() < 2


@pytest.mark.parametrize(
    ("data", "reason"),
    [
        (b"", "empty"),
        (b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        (b"not a video" * 50, "cannot be decoded"),
        (b"ffconcat version 1.0\nfile a.mp4\n", "cannot be decoded"),
    ],
)
def test_what_is_not_a_video_is_refused_with_the_reason(tmp_path, data, reason):
    write_video(tmp_path / "a.mp4", [flat(0)] * 3)
    with pytest.raises(UnusableVideo, match=reason):
        probe(data)


def test_hdr_is_refused_rather_than_washed_out(tmp_path):
    path = write_video(
        tmp_path / "a.mp4", [flat(99)], color_trc=18, colorspace=9, color_primaries=9
    )
    with pytest.raises(UnusableVideo, match="HDR"):
        probe(path.read_bytes())


def test_the_demo_moves_has_texture_and_survives_being_written(tmp_path):
    shape = ClipShape(5, 96, 128, 16)
    clip = draw_demo(shape)
    write_mp4(tmp_path / "a.mp4", clip, 16)
    error = read_clip((tmp_path / "a.mp4").read_bytes(), shape).float() - clip
    assert error.abs().mean() < 5
    assert error.mean(dim=(0, 1, 2)).abs().max() < 1
    assert (clip[4].float() - clip[0]).abs().mean() > 3
    assert torch.diff(clip.float(), dim=2).abs().mean() > 2
