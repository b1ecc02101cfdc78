"""The model sees what a player shows."""

import io
import struct
import sys
from pathlib import Path

import av
import numpy as np
import pytest
from PIL import Image, ImageCms

from tests.support.videos import flat, numbered, numbers, write_heic, write_video
from videodit.core.errors import Unusable, UserError
from videodit.core.shapes import ClipShape
from videodit.media.frames import View
from videodit.media.read import probe, read_clip

COUNTING = [numbered(n) for n in range(40)]
QUARTERS = np.uint8([[[250, 0, 0], [0, 250, 0]], [[0, 0, 250], [250, 250, 250]]])


def info(path):
    with Path(path).open("rb") as file:
        return probe(file)


def shown(path, frames=1, height=32, width=32, first=0):
    with Path(path).open("rb") as file:
        return read_clip(file, ClipShape(frames, height, width, 16), View(), first).int().numpy()


def encode(path, pictures, codec="libx264", pix_fmt="yuv420p", prepare=None, **options):
    with av.open(path, "w") as container:
        stream = container.add_stream(codec, rate=16, options=options)
        (stream.height, stream.width), stream.pix_fmt = pictures[0].shape[:2], pix_fmt
        if prepare:
            prepare(stream)
        for picture in pictures:
            layout = "rgba" if picture.shape[2] == 4 else "rgb24"
            container.mux(stream.encode(av.VideoFrame.from_ndarray(picture, format=layout)))
        container.mux(stream.encode())
    return path


def quarters(size=32):
    return QUARTERS.repeat(size // 2, 0).repeat(size // 2, 1)


def assert_quarters(picture, expected=QUARTERS):
    assert np.abs(picture[8::16, 8::16] - expected).max() < 12


@pytest.mark.parametrize("name", ["a.avi", "a.asf"])
def test_frames_come_in_order_where_the_container_stores_no_times(name):
    encode(name, COUNTING, **{"x264-params": "b-adapt=0:scenecut=0:keyint=12"})
    assert (info(name).frames, info(name).frames_at(16)) == (40, 40)
    assert numbers(shown(name, 40)) == list(range(40))
    assert numbers(shown(name, 9, first=27)) == list(range(27, 36))


def test_a_length_counts_only_the_frames_that_decode():
    whole = encode("whole.ts", COUNTING, **{"x264-params": "keyint=16:scenecut=0:bframes=0"})
    with av.open(whole) as source, av.open("cut.ts", "w") as cut:
        stream = cut.add_stream_from_template(source.streams.video[0])
        for packet in [each for each in source.demux() if each.size][5:]:
            packet.stream = stream
            cut.mux(packet)
    assert info("cut.ts").frames == 24
    assert numbers(shown("cut.ts", 24)) == list(range(16, 40))


def test_two_recordings_joined_play_one_after_the_other():
    parts = [Path(encode(f"{n}.mpg", COUNTING[n : n + 20])).read_bytes() for n in (0, 20)]
    Path("joined.ts").write_bytes(b"".join(parts))
    assert info("joined.ts").frames_at(16) == 40
    assert numbers(shown("joined.ts", 40)) == list(range(40))


@pytest.mark.parametrize("degrees", [0, 90, 180, -90])
@pytest.mark.parametrize("mirrored", [False, True])
def test_each_turn_and_mirror_is_shown(degrees, mirrored):
    encode("a.mp4", [quarters()], prepare=lambda s: s.set_display_rotation(degrees, hflip=mirrored))
    turned = np.rot90(QUARTERS, degrees // 90)
    assert_quarters(shown("a.mp4")[0], turned[:, ::-1] if mirrored else turned)


def test_a_containers_clean_aperture_is_cropped_to():
    framed = np.pad(quarters(), [(0, 16), (24, 8), (0, 0)])
    movie = bytearray(Path(encode("a.mov", [framed] * 3, crf="4")).read_bytes())
    aperture = struct.pack(">I4s8i", 40, b"clap", 32, 1, 32, 1, 8, 1, -8, 1)
    start = movie.rindex(b"moov")
    for box in (b"moov", b"trak", b"mdia", b"minf", b"stbl", b"stsd", b"avc1"):
        at = movie.index(box, start) - 4
        struct.pack_into(">I", movie, at, struct.unpack_from(">I", movie, at)[0] + len(aperture))
    at = movie.index(b"avcC", start) - 4
    Path("a.mov").write_bytes(movie[:at] + aperture + movie[at:])
    assert (info("a.mov").height, info("a.mov").width) == (32, 32)
    for picture in shown("a.mov", 3):
        assert_quarters(picture)
        assert picture.max(axis=2).min() > 60  # nothing is left of the black frame


def test_interlaced_video_has_no_comb_and_loses_no_frame():
    pictures = [flat(0, 128, 128) for _ in range(6)]
    for number, picture in enumerate(pictures):
        picture[0::2, 16 * number :][:, :32] = picture[1::2, 16 * number + 8 :][:, :32] = 255
    encode("a.ts", pictures, flags="+ildct+ilme", qp="5", **{"x264-params": "tff=1"})
    video = shown("a.ts", 6, 128, 128)[:, 8:-8, :, 0]
    assert np.abs(np.diff(video, axis=1)).mean() < 2
    assert np.diff((video[:, 0] > 127).argmax(axis=1)).tolist() == [16] * 5


@pytest.mark.parametrize("codec", ["libvpx", "libvpx-vp9"])
def test_transparency_that_webm_stores_apart_is_white(codec):
    picture = np.dstack([flat((200, 0, 0)), np.tile(np.uint8([0, 255]).repeat(16), (32, 1))])
    encode("a.webm", [picture] * 3, codec, "yuva420p", **{"auto-alt-ref": "0"})
    assert np.abs(shown("a.webm", 3)[:, 16, [4, 28]] - [[255] * 3, [200, 0, 0]]).max() < 12


@pytest.mark.parametrize(("transfer", "white"), [(18, 0.75), (16, 0.58)], ids=["HLG", "PQ"])
def test_hdr_is_tone_mapped(transfer, white):
    """BT.2408 puts a grey card at 38% in both, which is 26 nits beside a white of 203."""
    levels = [0, 0.38, white, white + 0.1]
    tags = {"color_trc": transfer, "color_primaries": 9, "colorspace": 9, "pix_fmt": "yuv420p10le"}
    write_video(Path("a.mp4"), [flat(round(255 * level)) for level in levels], **tags)
    black, card, paper, highlight = shown("a.mp4", 4)[:, 16, 16]
    assert black.max() < 3 and np.abs(card - 255 * (26 / 203) ** (1 / 2.4)).max() < 5
    assert 215 < paper.min() <= paper.max() < highlight.min() < 255


def test_a_wide_gamut_is_brought_to_srgb_in_a_picture_and_in_a_video():
    profile = bytearray(ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes())
    p3 = [(0.5151, 0.2412, -0.0011), (0.2920, 0.6922, 0.0419), (0.1571, 0.0666, 0.7841)]
    for tag, xyz in zip((b"rXYZ", b"gXYZ", b"bXYZ"), p3, strict=True):
        at = int.from_bytes(profile[profile.index(tag) + 4 :][:4])
        profile[at + 8 : at + 20] = struct.pack(">3i", *(round(65536 * each) for each in xyz))
    red = flat((200, 70, 60))
    Image.fromarray(red).save("a.png", icc_profile=bytes(profile))
    write_heic(Path("a.heic"), red, icc_profile=bytes(profile), quality=-1)
    write_video(Path("a.mp4"), [red], color_primaries=12, color_trc=13)
    for name in ("a.png", "a.heic", "a.mp4"):
        assert np.abs(shown(name)[0, 16, 16] - [217, 56, 51]).max() <= 4, name


def test_a_heic_of_tiles_is_read_whole_whatever_its_name():
    write_heic(Path("a.heic"), quarters(256), tile_size=128).rename("a.jpg")
    assert b"grid" in Path("a.jpg").read_bytes()
    assert (info("a.jpg").frames, info("a.jpg").height) == (1, 256)
    assert_quarters(shown("a.jpg")[0])


def test_a_picture_stored_beside_an_animation_is_no_frame_of_it():
    cover, *frames = (Image.fromarray(numbered(n)) for n in (99, 0, 1, 2))
    cover.save("a.png", save_all=True, append_images=frames, default_image=True, duration=62.5)
    assert info("a.png").frames == 3
    assert numbers(shown("a.png", 3)) == [0, 1, 2]


@pytest.mark.parametrize("matrix", [3, 8, 10, 14])
def test_a_colour_matrix_is_converted_or_refused_before_training(matrix):
    write_video(Path("a.mp4"), [flat(120)] * 2, colorspace=matrix)
    try:
        probe(io.BytesIO(Path("a.mp4").read_bytes()))
    except Unusable as reason:
        assert f"colour matrix {matrix}" in str(reason)
    else:
        assert np.abs(shown("a.mp4", 2) - 120).max() < 6


def test_a_heic_without_the_extra_says_what_to_install(monkeypatch):
    write_heic(Path("a.heic"), np.zeros((32, 32, 3), np.uint8))
    monkeypatch.setitem(sys.modules, "pillow_heif", None)
    with Path("a.heic").open("rb") as file, pytest.raises(UserError, match=r"pip install.*heif"):
        probe(file)
