import numpy as np
import pytest
import torch

from tests.support.conditions import picture
from tests.support.sounds import pitch_of, sound_track, tone, write_sounding
from tests.support.videos import footage, write_image
from videodit.core.batch import Sound
from videodit.core.shapes import ClipShape
from videodit.media.frames import View
from videodit.media.read import probe, read_clip_sound
from videodit.media.write import write_mp4

HALF_A_SECOND, RATE = ClipShape(8, 32, 32, 16), 16_000


def heard(path, first=0, view=View()):  # noqa: B008
    with path.open("rb") as file:
        return read_clip_sound(file, HALF_A_SECOND, view, first, RATE)


@pytest.mark.parametrize(
    ("name", "codec", "starts"),
    [
        ("a.mp4", "aac", (0, 0)),
        ("a.mkv", "flac", (0, 0.25)),
        ("a.mov", "pcm_s16le", (0, 0)),
        ("a.mkv", "libopus", (0.5, 0)),
        ("a.ts", "aac", (1, 1)),
        ("a.mpg", "mp2", (1, 1)),
    ],
)
def test_a_beep_is_heard_at_the_frame_that_it_belongs_to(tmp_path, name, codec, starts):
    samples, onset = np.zeros(5 * 48_000, "f4"), int((3.7 + starts[0] - starts[1]) * 48_000)
    samples[onset : onset + 4800] = tone(1000, 0.1, 48_000)
    pictures = [picture(0)] * 80
    path = write_sounding(tmp_path / name, samples, pictures, 48_000, codec=codec, starts=starts)
    sound = heard(path, first=56)
    assert sound.samples.shape == (2, RATE // 2)
    loud = (sound.samples[0].abs() > 0.2).nonzero() / RATE
    assert (loud.min().item(), loud.max().item()) == pytest.approx((0.2, 0.3), abs=0.004)


def test_one_channel_keeps_its_level_and_two_swap_when_the_picture_is_mirrored(tmp_path):
    mono = heard(write_sounding(tmp_path / "mono.mkv", tone(440), codec="flac")).samples
    assert mono.amax(dim=1).tolist() == pytest.approx([0.4, 0.4], abs=0.005)
    stereo = write_sounding(tmp_path / "stereo.mp4", np.stack([tone(440), tone(880)]))
    assert pitch_of(*heard(stereo)) == pytest.approx(440, abs=1)
    assert pitch_of(*heard(stereo, view=View(flip=True))) == pytest.approx(880, abs=1)


def test_surround_sound_is_mixed_down_without_clipping(tmp_path):
    loud = write_sounding(tmp_path / "a.mkv", np.stack([tone(440, level=0.8)] * 6), codec="flac")
    assert heard(loud).samples.std() == pytest.approx(0.5**0.5, abs=0.02)  # still a sine
    with footage("bigbuckbunny.mp4").open("rb") as file:
        assert probe(file).sound
        samples, _ = read_clip_sound(file, HALF_A_SECOND, View(), 40, RATE)
    assert samples.shape == (2, RATE // 2)
    assert 0.001 < samples.abs().max() <= 1


def test_a_short_track_is_padded_and_no_track_or_an_empty_one_is_silence(tmp_path):
    short = heard(write_sounding(tmp_path / "short.mkv", tone(440, 0.25), codec="flac")).samples
    assert short[:, : RATE // 5].abs().max() > 0.3
    assert not short[:, RATE // 3 :].any()
    assert heard(write_sounding(tmp_path / "none.mp4", None)) is None
    assert heard(write_sounding(tmp_path / "empty.mp4", tone(440, level=0))) is None
    assert heard(write_image(tmp_path / "still.png")) is None


@pytest.mark.parametrize("rate", [16_000, 24_000, 48_000])
def test_a_written_video_has_its_sound(tmp_path, rate):
    sound = Sound(torch.from_numpy(tone(523, 0.5, rate)).expand(2, -1), rate)
    write_mp4(tmp_path / "a.mp4", torch.zeros(8, 32, 32, 3, dtype=torch.uint8), 16, sound=sound)
    samples, found = sound_track(tmp_path / "a.mp4")
    assert (found, len(samples)) == (rate, 2)
    assert samples.shape[1] / rate == pytest.approx(0.5, abs=0.07)
    assert pitch_of(samples, rate) == pytest.approx(523, abs=1)
