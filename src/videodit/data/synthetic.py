"""Random latents and text embeddings, for timing a model without any data or encoder."""

from collections.abc import Collection, Iterator
from functools import partial

import torch

from videodit.core.batch import EncodedClip
from videodit.core.seeding import generator
from videodit.core.shapes import ClipShape, LatentFormat
from videodit.data.census import Census
from videodit.data.source import SampleRef, Source
from videodit.media.frames import View


class SyntheticSource(Source):
    def __init__(self, count: int, shape: ClipShape, latents: LatentFormat) -> None:
        self.pattern, self._shape, self._latents = "synthetic", shape, latents
        self.census = Census({shape: [count]}, layouts=["random tensors"], kinds=["synthetic"])
        self.census.sounding = count if latents.sound else 0

    def sample(self, bucket: ClipShape, shard: int, number: int) -> SampleRef:
        name = f"synthetic-{number}"
        return SampleRef((self.pattern, number), name, bucket, partial(self._draw, name))

    def samples(self) -> Iterator[SampleRef]:
        return (self.sample(self._shape, 0, number) for number in range(len(self)))

    def _draw(self, name: str, view: View, extras: Collection[str] = ()) -> EncodedClip:
        random, latents = generator(name), self._latents
        draw = partial(torch.randn, 1, generator=random)
        modalities = {"video": draw(*latents.latent_shape(self._shape))}
        text = {"text": draw(latents.text_tokens, latents.text_width)}
        if latents.sound:
            modalities["audio"] = draw(*latents.sound.latent_shape(self._shape))
            text["audio_text"] = draw(latents.text_tokens, latents.sound.text_width)
        return EncodedClip(name, "", self._shape, modalities, text)
