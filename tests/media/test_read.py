import io
import struct
import subprocess
import sys
import tracemalloc
import zlib
from fractions import Fraction
from functools import partial
from pathlib import Path

import av
import numpy as np
import pytest
import torch
from PIL import Image

from tests.support.videos import decode, flat, footage, write_image, write_video
from videodit.core.errors import RunError, Unusable
from videodit.core.shapes import ClipShape
from videodit.media import read, video
from videodit.media.demo import draw_demo
from videodit.media.frames import View
from videodit.media.images import image_frames
from videodit.media.write import write_mp4

ONE_FRAME = ClipShape(1, 32, 32, 16)


def probe(data):
    return read.probe(io.BytesIO(data))


def read_clip(data, shape, *window):
    return read.read_clip(io.BytesIO(data), shape, *window)


def middle(path):
    return read_clip(path.read_bytes(), ONE_FRAME)[0, 16, 16].tolist()


def frame_numbers(path, frames, fps, first=0):
    """For videos whose frame n has the grey level 8n."""
    clip = read_clip(path.read_bytes(), ClipShape(frames, 32, 32, fps), View(), first)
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
    assert probe(data).frames_at(16) == most
    assert len(read_clip(data, fits)) == most
    with pytest.raises(Unusable, match=f"only {most} of"):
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
    with pytest.raises(Unusable, match=reason):
        probe(data)


def test_the_demo_moves_has_texture_and_survives_being_written(tmp_path):
    shape = ClipShape(5, 96, 128, 16)
    clip = draw_demo(shape)
    write_mp4(tmp_path / "a.mp4", clip, 16)
    error = read_clip((tmp_path / "a.mp4").read_bytes(), shape).float() - clip
    assert error.abs().mean() < 5
    assert error.mean(dim=(0, 1, 2)).abs().max() < 1
    assert (clip[4].float() - clip[0]).abs().mean() > 3
    assert torch.diff(clip.float(), dim=2).abs().mean() > 2


def test_a_wrong_frame_count_in_the_header_is_not_believed(tmp_path):
    data = bytearray(write_video(tmp_path / "a.avi", [flat(9)] * 7, codec="mpeg4").read_bytes())
    struct.pack_into("<I", data, data.index(b"avih") + 24, 900)
    struct.pack_into("<I", data, data.index(b"strh") + 40, 900)
    assert av.open(io.BytesIO(data)).streams.video[0].frames == 900
    assert probe(bytes(data)).frames_at(16) == 7


def test_ten_bits_are_scaled_to_the_usual_range(tmp_path):
    path = write_video(tmp_path / "a.mp4", [flat((200, 40, 90))], pix_fmt="yuv420p10le")
    assert middle(path) == pytest.approx([200, 40, 90], abs=3)


def test_an_untagged_hd_video_is_taken_as_bt709(tmp_path):
    frame = av.VideoFrame.from_ndarray(flat((200, 40, 90), 720, 720), format="rgb24")
    planes = frame.reformat(format="yuv420p", dst_colorspace="ITU709").to_ndarray()
    with av.open(tmp_path / "a.mp4", "w") as container:
        stream = container.add_stream("libx264", width=720, height=720)
        container.mux(
            stream.encode(av.VideoFrame.from_ndarray(planes, "yuv420p")) + stream.encode()
        )
    assert middle(tmp_path / "a.mp4") == pytest.approx([200, 40, 90], abs=3)


def test_written_videos_are_tagged(tmp_path):
    write_mp4(tmp_path / "a.mp4", torch.zeros(1, 32, 32, 3, dtype=torch.uint8), 16)
    frame = next(av.open(tmp_path / "a.mp4").decode(video=0))
    assert (frame.colorspace, frame.color_range) == (1, 1)


@pytest.mark.parametrize(
    ("name", "mode", "colour", "expected"),
    [
        ("a.png", "RGBA", (0, 0, 200, 128), [127, 127, 227]),
        ("a.png", "LA", (0, 0), [255, 255, 255]),
        ("a.png", "L", 70, [70, 70, 70]),
        ("a.png", "1", 1, [255, 255, 255]),
        ("a.png", "P", (200, 40, 90), [200, 40, 90]),
        ("a.png", "I;16", 32896, [128, 128, 128]),
        ("a.tiff", "I;16", 2570, [10, 10, 10]),
        ("a.jpg", "CMYK", (255, 0, 0, 0), [0, 255, 255]),
        ("a.webp", "RGB", (200, 40, 90), [200, 40, 90]),
        ("a.bmp", "RGB", (200, 40, 90), [200, 40, 90]),
    ],
)
def test_any_still_gives_three_channels_on_white(tmp_path, name, mode, colour, expected):
    path = write_image(tmp_path / name, colour, (33, 47), mode)
    assert probe(path.read_bytes()).frames == 1
    assert middle(path) == pytest.approx(expected, abs=3)


def test_a_videos_alpha_is_composited_on_white(tmp_path):
    picture = np.full((32, 32, 4), (0, 0, 200, 128), np.uint8)
    path = write_video(tmp_path / "a.mov", [picture] * 2, codec="png", pix_fmt="rgba")
    assert middle(path) == pytest.approx([127, 127, 227], abs=2)


def test_exif_orientation_is_applied_before_the_size_is_taken(tmp_path):
    picture, exif = flat(0, 32, 64), Image.Exif()
    picture[:, :32], exif[0x0112] = 255, 6
    Image.fromarray(picture).save(tmp_path / "a.jpg", exif=exif)
    data = (tmp_path / "a.jpg").read_bytes()
    assert (probe(data).width, probe(data).height) == (32, 64)
    upright = read_clip(data, ClipShape(1, 64, 32, 16))[0]
    assert upright[:28].min() > 240 > 15 > upright[36:].max()


@pytest.mark.parametrize("name", ["a.gif", "a.webp", "a.png"])
def test_an_animations_delays_are_honoured(tmp_path, name):
    first, *rest = (Image.fromarray(flat(8 * n)) for n in range(3))
    first.save(
        tmp_path / name, save_all=True, append_images=rest, duration=[100, 500, 200], lossless=True
    )
    assert probe((tmp_path / name).read_bytes()).frames_at(10) == 8
    assert frame_numbers(tmp_path / name, 8, 10) == [0, 1, 1, 1, 1, 1, 2, 2]


@pytest.mark.parametrize("extension", ["mp4", "mkv", "avi", "mts"])
def test_a_late_window_is_reached_by_seeking(tmp_path, monkeypatch, extension):
    pictures = [flat(8 * (n % 31)) for n in range(600)]
    path = write_video(tmp_path / f"a.{extension}", pictures, gop_size=20)
    decoded, span = [], video._span
    monkeypatch.setattr(video, "_span", lambda *arguments: decoded.append(1) or span(*arguments))
    assert frame_numbers(path, 5, 16, first=500) == [n % 31 for n in range(500, 505)]
    assert len(decoded) < 100


def test_memory_does_not_grow_with_a_videos_length(tmp_path):
    peaks = []
    for frames in (50, 500):
        noise = np.random.default_rng(0).integers(0, 256, (frames, 64, 64, 3), np.uint8)
        with write_video(tmp_path / "a.mp4", noise).open("rb") as file:
            tracemalloc.start()
            read.probe(file), read.read_clip(file, ClipShape(5, 32, 32, 16))
            peaks.append(tracemalloc.get_traced_memory()[1])
            tracemalloc.stop()
    assert peaks[1] < 1.2 * peaks[0]


@pytest.mark.parametrize("cover_art", [False, True])
def test_audio_alone_is_no_video_even_with_cover_art(tmp_path, cover_art):
    with av.open(tmp_path / "a.mp4", "w") as container:
        audio = container.add_stream("aac", rate=8000, layout="mono")
        if cover_art:
            art = container.add_stream("png", width=32, height=32, pix_fmt="rgb24")
            art.disposition = av.stream.Disposition.attached_pic.value
            container.mux(art.encode(av.VideoFrame.from_ndarray(flat(9))) + art.encode())
        sound = av.AudioFrame.from_ndarray(np.zeros((1, 2048), np.float32), "fltp", "mono")
        sound.sample_rate = 8000
        container.mux(audio.encode(sound) + audio.encode())
    assert len(av.open(tmp_path / "a.mp4").streams.video) == cover_art
    with pytest.raises(Unusable, match="no video stream"):
        probe((tmp_path / "a.mp4").read_bytes())


@pytest.mark.parametrize("name", ["a.mp4", "a.png", "a.jpg"])
def test_a_truncated_file_is_refused(tmp_path, name):
    noise = np.random.default_rng(0).integers(0, 256, (20, 64, 64, 3), np.uint8)
    if name == "a.mp4":
        write_video(tmp_path / name, noise, muxer={"movflags": "faststart"})
    else:
        Image.fromarray(noise[0]).save(tmp_path / name)
    data = (tmp_path / name).read_bytes()
    with pytest.raises(Unusable, match="truncated"):
        probe(data[: len(data) // 2])


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
@pytest.mark.parametrize("side", [12_000, 60_000])
def test_a_picture_over_the_pixel_limit_is_refused_unread(tmp_path, side):
    data = bytearray(write_image(tmp_path / "a.png").read_bytes())
    struct.pack_into(">II", data, 16, side, side)
    struct.pack_into(">I", data, 29, zlib.crc32(data[12:29]))
    with pytest.raises(Unusable, match="over the limit"):
        probe(bytes(data))


@pytest.mark.parametrize("name", ["a.mp4", "a.mkv", "a.png"])
@pytest.mark.parametrize("action", [read.probe, partial(read.read_clip, shape=ONE_FRAME)])
def test_storage_that_fails_mid_file_is_not_taken_for_a_bad_sample(tmp_path, name, action):
    class Failing(io.BytesIO):
        def read(self, size=-1):
            if self.tell() + size > 100_000:
                raise RunError("the store is down")
            return super().read(size)

    noise = np.random.default_rng(0).integers(0, 256, (8, 256, 256, 3), np.uint8)
    if name == "a.png":
        Image.fromarray(noise[0]).save(tmp_path / name)
    else:
        write_video(tmp_path / name, noise, muxer={"movflags": "faststart"})
    with pytest.raises(RunError, match="the store is down"):
        action(Failing((tmp_path / name).read_bytes()))


def test_the_same_frames_are_always_written_as_the_same_bytes():
    pixels, written = draw_demo(ClipShape(9, 88, 88, 16)), set()
    for _ in range(8):
        write_mp4(Path("a.mp4"), pixels, 16)
        written.add(Path("a.mp4").read_bytes())
    assert len(written) == 1


@pytest.mark.parametrize("size", [(1, 60000), (60000, 1)])
def test_a_long_strip_gives_its_middle_without_being_scaled_whole(size):
    strip = Image.new("L", size, 200)
    strip.paste(50, (0, 0, min(size[0], 20000), min(size[1], 20000)))
    strip.save("a.png")
    with Path("a.png").open("rb") as file:  # scaled whole it would have 10^10 pixels
        (frame,) = image_frames(file, 480, 832, View())
    assert np.unique(frame.render()).tolist() == [200]


@pytest.mark.skipif(sys.platform != "linux", reason="needs /proc")
@pytest.mark.parametrize("mode", ["RGB", "RGBA", "P", "I;16"])
def test_a_large_picture_decodes_in_memory_proportionate_to_it(mode):
    side = 4000
    Image.new(mode, (side, side)).save("a.png")
    script = f"""
import re
from videodit.media import images
from videodit.media.frames import View
peak = lambda: int(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1])
before = peak()
images.probe_image(open("a.png", "rb"))
next(images.image_frames(open("a.png", "rb"), 480, 832, View())).render()
print(1024 * (peak() - before) / {side**2})
"""
    bytes_per_pixel = float(subprocess.check_output([sys.executable, "-c", script]))
    assert bytes_per_pixel < 12
