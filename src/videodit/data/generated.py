"""Data that needs no files: the demo's clips, and random latents for timing a model."""

from collections.abc import Collection, Iterator
from dataclasses import replace
from functools import cache, partial
from pathlib import Path

import torch
from torch import Tensor

from videodit.core.batch import Clip, EncodedClip
from videodit.core.device import Compute
from videodit.core.seeding import Slot, generator
from videodit.core.shapes import ClipShape, LatentFormat
from videodit.data.rules import DataSettings
from videodit.data.shards.tar import ShardWriter
from videodit.data.source import SampleRef, Source, SourceStats
from videodit.files.atomic import atomic, write_text
from videodit.files.cache import cache_dir, cached_file
from videodit.media import demo
from videodit.media.frames import View
from videodit.media.write import encode_png, write_mp4
from videodit.models.encoders import Encoders


class SyntheticClip(EncodedClip):
    """A sample of noise, which lacks its task's conditions until `with_noise_conditions`."""


class SyntheticSource(Source):
    """The source of `data=synthetic`: `count` samples, each drawn from its own name."""

    def __init__(self, count: int, shape: ClipShape, latents: LatentFormat) -> None:
        self.pattern, self._shape, self._latents = "synthetic", shape, latents
        self.stats = SourceStats({shape: [count]}, layouts=["random tensors"], kinds=["synthetic"])
        self.stats.sounding = count if latents.sound else 0

    def sample(self, bucket: ClipShape, shard: int, number: int) -> SampleRef:
        name = f"synthetic-{number}"
        return SampleRef((self.pattern, number), name, bucket, partial(self._draw, name))

    def samples(self) -> Iterator[SampleRef]:
        return (self.sample(self._shape, 0, number) for number in range(len(self)))

    def _draw(self, name: str, view: View, extras: Collection[str] = ()) -> EncodedClip:
        random, latents = generator(name), self._latents
        draw = partial(torch.randn, 1, generator=random)
        modalities = {"video": draw(*latents.latent_shape(self._shape))}
        main, *others = latents.text_tensors
        text = {main.name: draw(*main.shape)}
        if latents.sound:
            modalities["audio"] = draw(*latents.sound.latent_shape(self._shape))
        for tensor in others:
            if tensor.dtype == "float32":
                text[tensor.name] = draw(*tensor.shape)
            else:  # a mask of ones keeps every token, which is the slowest case
                text[tensor.name] = torch.ones(1, *tensor.shape, dtype=getattr(torch, tensor.dtype))
        return SyntheticClip(name, "", self._shape, modalities, text)


def with_noise_conditions(
    synthetic: EncodedClip, settings: DataSettings, compute: Compute, slot: Slot
) -> EncodedClip:
    """Give a synthetic sample its task's conditions, by running the task on encoders of noise."""
    shape, task = synthetic.shape, settings.task
    pixels = torch.zeros(shape.frames, shape.height, shape.width, 3, dtype=torch.uint8)
    clip = Clip("", "", shape, pixels, {"source.0": pixels[:1]} if task.needs.source else {})
    encoders = Encoders(settings.model, compute)
    vars(encoders).update(dict.fromkeys(("codec", "image"), _Noise(encoders, synthetic.name)))
    latents, conditions = task.encode(clip, encoders, slot)
    conditions |= synthetic.conditions
    return replace(synthetic, latents=synthetic.latents | latents, conditions=conditions)


class _Noise:
    """Stands in for the codec and for the image encoder."""

    def __init__(self, encoders: Encoders, name: str) -> None:
        self._encoders, self._random = encoders, generator(name)

    def encode(self, pixels: Tensor) -> Tensor:
        shape: tuple[int, ...] = self._encoders.inputs.image_shape
        if pixels.ndim == 5:
            _, _, frames, height, width = pixels.shape
            shape = self._encoders.format.latent_shape(ClipShape(frames, height, width, 1))
        return torch.randn(1, *shape, generator=self._random).to(self._encoders.compute.device)


def demo_video(shape: ClipShape, with_sound: bool = False, count: int = 1) -> Path:
    """Return the demo's clip as an mp4 with its caption beside it, or a folder of `count` clips."""
    name = f"v{demo.REVISION}-{shape.frames}x{shape.height}x{shape.width}-{shape.fps:g}fps"
    if with_sound:
        name += "-sound"
    if count > 1:
        name += f"-{count}"
    folder = cache_dir("demo") / name
    draw = cache(partial(demo.draw_demo, shape))

    def write_video(number: int, path: Path) -> None:
        sound = demo.play_demo(shape.seconds) if with_sound else None
        write_mp4(path, demo.variation(draw(), number), shape.fps, sound=sound)

    for number in range(count):
        video = folder / f"balloon{number or ''}.mp4"
        cached_file(video.with_suffix(".txt"), partial(write_text, text=demo.CAPTION))
        cached_file(video, partial(write_video, number))
    return folder if count > 1 else video


def demo_pairs(shape: ClipShape) -> Path:
    """Return a FlowInOne tar of pictures of the demo's scene, each with a sketch as its source."""

    def write(tar: Path) -> None:
        pictures = demo.draw_demo(replace(shape, frames=4, fps=0.6))
        with atomic(tar) as scratch, ShardWriter(scratch) as writer:
            for number, picture in enumerate(pictures):
                writer.add(f"sketch-{number}", "in.png", encode_png(demo.sketch(picture)))
                writer.add(f"sketch-{number}", "out.png", encode_png(picture))

    folder = cache_dir("demo") / f"v{demo.REVISION}-{shape.height}x{shape.width}"
    return cached_file(folder / "sketches.tar", write)
