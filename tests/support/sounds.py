"""Videos with sound, made and read without the code under test."""

from fractions import Fraction

import av
import numpy as np

from tests.support.conditions import picture


def tone(pitch, seconds=1.0, rate=44_100, level=0.4):
    return (level * np.sin(2 * np.pi * pitch * np.arange(int(seconds * rate)) / rate)).astype("f4")


def write_sounding(
    path, samples, pictures=None, rate=44_100, fps=16, codec="aac", starts=(0, 0), caption="a clip"
):
    """samples: [n], [channels, n] or None. `starts` are those of the video and the sound."""
    path.parent.mkdir(parents=True, exist_ok=True)
    pictures = pictures or [picture(0)] * fps
    with av.open(path, "w") as container:
        video = container.add_stream("libx264", rate=fps)
        video.height, video.width = pictures[0].shape[:2]
        packets = []
        if samples is not None:
            samples = np.ascontiguousarray(np.atleast_2d(samples), "f4")
            layout = {1: "mono", 2: "stereo", 6: "5.1"}[len(samples)]
            audio = container.add_stream(codec, rate=rate, layout=layout)
            frame = av.AudioFrame.from_ndarray(samples, format="fltp", layout=layout)
            frame.sample_rate, frame.time_base = rate, Fraction(1, rate)
            frame.pts = round(starts[1] * rate)
            packets += [*audio.encode(frame), *audio.encode()]
        for number, each in enumerate(pictures, start=round(starts[0] * fps)):
            frame = av.VideoFrame.from_ndarray(each, format="rgb24")
            frame.pts, frame.time_base = number, Fraction(1, fps)
            packets += video.encode(frame)
        container.mux(sorted([*packets, *video.encode()], key=lambda p: p.dts * p.time_base))
    path.with_suffix(".txt").write_text(caption)
    return path


def write_mixed(folder, pitches=(300, None, 900), size=32):
    """A clip for each pitch, with a caption of its own. None is silent."""
    for number, pitch in enumerate(pitches):
        pictures = [picture(10 * number + n // 4, size, size) for n in range(12)]
        write_sounding(
            folder / f"clip{number}.mp4", pitch and tone(pitch), pictures, caption=f"clip n{number}"
        )
    return folder


def sound_track(path):
    """[channels, n] and the rate, or None."""
    with av.open(path) as container:
        if not container.streams.audio:
            return None
        runs = [frame.to_ndarray() for frame in container.decode(audio=0)]
        return np.concatenate(runs, axis=1), container.streams.audio[0].rate


def pitch_of(samples, rate):
    channel = np.asarray(samples)[0]
    return np.abs(np.fft.rfft(channel * np.hanning(len(channel)), rate * 4)).argmax() / 4
