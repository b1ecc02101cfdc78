"""The data path beside the plainest way of doing the same work."""

import io
import os
import tempfile
import tracemalloc
from dataclasses import astuple, dataclass
from functools import partial
from pathlib import Path
from unittest.mock import patch

import av
import numpy as np
import torch
from safetensors.torch import load

from videodit.bench.timing import CPU, Result, Timings, race, seconds
from videodit.core.console import console
from videodit.core.shapes import ClipShape, LatentFormat
from videodit.data.buckets import Buckets
from videodit.data.find_shards import shards_on_disk
from videodit.data.rules import Rules
from videodit.data.shards.index import Entry, Member, ShardIndex, index_beside
from videodit.data.shards.tar import ShardWriter, index_tar, sample_key, shard_name
from videodit.data.shards.tensors import dump_tensors
from videodit.data.source import ShardSource
from videodit.data.stream import Stream
from videodit.files.checksums import checksum_of
from videodit.files.read import File
from videodit.media.demo import draw_demo
from videodit.media.frames import MediaInfo
from videodit.media.read import read_clip
from videodit.media.write import write_mp4

_WAN = LatentFormat(16, 4, 8, text_tokens=512, text_width=4096)
_TINY = ClipShape(1, 16, 16, 16)


@dataclass(frozen=True)
class DataSizes:
    """The sizes of the data benchmarks, which tests make small."""

    clip: ClipShape
    source: ClipShape
    encoded_samples: int
    scaling_samples: int
    planned_shards: int


REAL_SIZES = DataSizes(ClipShape(81, 480, 832, 16), ClipShape(130, 720, 1280, 25), 32, 2000, 10_000)


def bench_data(sizes: DataSizes, rounds: int) -> Result:
    # The folder is also the cache, which so starts cold and spares the user's.
    with tempfile.TemporaryDirectory() as name, patch.dict(os.environ, VIDEODIT_CACHE=name):
        folder = Path(name)
        return {
            "suite": "data",
            "encoded": _encoded(folder / "encoded", sizes, rounds),
            "decoding": _decoding(folder, sizes, rounds),
            "scaling": _scaling(folder, sizes.scaling_samples, rounds),
            "planning": _planning(folder / "planned", sizes.planned_shards),
        }


def print_result(result: Result) -> None:
    for suite, what in [("encoded", "Pre-encoded samples"), ("decoding", "Clip decoding")]:
        (baseline, theirs), (_, ours) = result[suite].items()
        console.print(
            f"{what}: {1 / ours['ratio']:.2f}x the rate of {baseline} (quartiles "
            f"{1 / ours['high']:.2f} to {1 / ours['low']:.2f}; {1000 * ours['seconds']:.0f} ms "
            f"beside {1000 * theirs['seconds']:.0f})"
        )
    console.print(
        "Ten times the samples, from {samples:,}: {time_ratio:.1f}x the time, and "
        "{memory_ratio:.2f}x the peak Python memory ({peak_mib:.1f} MiB)".format(
            **result["scaling"]
        )
    )
    console.print(
        "{shards:,} shards: counted once in {first_open:.1f} s; after that, opening takes "
        "{open:.2f} s, resuming at step 100,000 takes {resume:.3f} s, and planning a step of 8 "
        "takes {step_ms:.2f} ms".format(**result["planning"])
    )


def _encoded(folder: Path, sizes: DataSizes, rounds: int) -> Timings:
    """Time reading pre-encoded samples, beside a bare webdataset pipeline."""
    import webdataset

    count = sizes.encoded_samples
    tars = _write_encoded(folder, count, count // 2, sizes.clip, text_tokens=100)

    def bare() -> None:
        for sample in webdataset.WebDataset([tar.location for tar in tars], shardshuffle=False):
            load(sample["latents.safetensors"]), load(sample["text.safetensors"])
            sample["txt"].decode()

    stream = _stream(tars, sizes.clip)
    return race({"bare webdataset": bare, "videodit": lambda: _read(stream, count)}, CPU, rounds)


def _decoding(folder: Path, sizes: DataSizes, rounds: int) -> Timings:
    """Time decoding and scaling one clip, beside a plain PyAV loop."""
    path, source, shape = folder / "clip.mp4", sizes.source, sizes.clip
    wide = draw_demo(ClipShape(1, source.height, source.width + 2 * source.frames, source.fps))[0]
    pan = torch.stack([wide[:, 2 * n : 2 * n + source.width] for n in range(source.frames)])
    write_mp4(path, pan, source.fps, crf=23)
    data, scaled = path.read_bytes(), round(source.width * shape.height / source.height)

    def plain() -> np.ndarray:
        pictures: list[np.ndarray] = []
        with av.open(io.BytesIO(data), "r") as container:
            for frame in container.decode(video=0):
                if frame.time + 0.5 / source.fps > len(pictures) / shape.fps:
                    picture = frame.to_ndarray(
                        width=scaled, height=shape.height, format="rgb24", interpolation="BICUBIC"
                    )
                    pictures.append(picture[:, (scaled - shape.width) // 2 :][:, : shape.width])
                if len(pictures) == shape.frames:
                    break
        return np.stack(pictures)

    contenders = {
        "a plain PyAV loop": plain,
        "videodit": lambda: read_clip(io.BytesIO(data), shape),
    }
    return race(contenders, CPU, rounds)


def _scaling(folder: Path, samples: int, rounds: int) -> dict[str, float]:
    """Measure an epoch at two sizes, of samples so small that only bookkeeping counts."""

    def one_pass(tars: list[File], count: int) -> None:
        _read(_stream(tars, _TINY), count)

    passes, peaks = {}, []
    for name, count in [("few", samples), ("many", 10 * samples)]:
        tars = _write_encoded(folder / name, count, samples // 20, _TINY, text_tokens=1)
        passes[name] = partial(one_pass, tars, count)
    time_ratio = race(passes, CPU, rounds)["many"]["ratio"]
    for run in passes.values():
        tracemalloc.start()
        run()
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    ratios = {"time_ratio": time_ratio, "memory_ratio": peaks[1] / peaks[0]}
    return {"samples": samples, "peak_mib": peaks[1] / 2**20, **ratios}


def _planning(folder: Path, shards: int) -> dict[str, float]:
    """Time opening and resuming on many indexes of 100 samples, beside empty tars."""
    folder.mkdir()
    members, info = {"target": Member(0, 0, 0, "mp4")}, MediaInfo(16, 16, 1, None)
    entries = [Entry(str(n), "media", members, "clip", "caption", info) for n in range(100)]
    (index := folder / "index").write_text(ShardIndex(0, "synthetic", entries, []).dumps())
    for number in range(shards):
        (folder / shard_name(number)).touch()
        index_beside(folder / shard_name(number)).hardlink_to(index)

    def plan(stream: Stream, steps: range) -> None:
        for step in steps:
            stream.read_step(step, range(8), lambda sample, view: sample)

    def opened() -> Stream:
        return _stream(shards_on_disk(folder), _TINY, batch=8)

    first_open, later_open, stream = seconds(opened, CPU), seconds(opened, CPU), opened()
    return {
        "shards": shards,
        "first_open": first_open,
        "open": later_open,
        "resume": seconds(lambda: plan(stream, range(100_000, 100_001)), CPU),
        "step_ms": seconds(lambda: plan(stream, range(100_001, 101_001)), CPU),  # of 1,000 steps
    }


def _write_encoded(
    folder: Path, count: int, per_tar: int, shape: ClipShape, text_tokens: int
) -> list[File]:
    folder.mkdir()
    latents = dump_tensors({"video": torch.randn(1, *_WAN.latent_shape(shape))})
    text = dump_tensors({"text": torch.randn(1, text_tokens, _WAN.text_width).bfloat16()})
    members = {"latents": latents, "text": text, "caption": b"a caption"}
    checksums = {role: checksum_of(data) for role, data in members.items()}
    record = {"encoded": {"shape": astuple(shape), "encoding": {}, "checksums": checksums}}
    for number in range(count // per_tar):
        with ShardWriter(tar := folder / shard_name(number)) as writer:
            for key in map(sample_key, range(per_tar)):
                writer.add(key, "latents.safetensors", latents)
                writer.add(key, "text.safetensors", text)
                writer.describe(key, key, "a caption", record)
        index_beside(tar).write_text(index_tar(File.at(tar)).dumps())
    return shards_on_disk(folder)


def _stream(tars: list[File], shape: ClipShape, batch: int = 1) -> Stream:
    buckets = Buckets(((shape.height, shape.width),), (shape.frames,), shape.fps)
    source = ShardSource("bench", tars, Rules(buckets, _WAN), shuffle_buffer=1000)
    return Stream([source], seed=0, global_batch_size=batch, shuffle_buffer=1000)


def _read(stream: Stream, steps: int) -> None:
    for step in range(1, steps + 1):
        stream.read_step(step, [0], lambda sample, view: sample.read(view))
