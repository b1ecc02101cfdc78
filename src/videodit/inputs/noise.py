"""A task's conditions for a sample of random latents, made with no encoder."""

from dataclasses import replace

import torch
from torch import Tensor

from videodit.config.specs import Config
from videodit.core.batch import Clip, EncodedClip
from videodit.core.device import Compute
from videodit.core.seeding import Slot, generator
from videodit.core.shapes import ClipShape
from videodit.models.encoders import Encoders


def with_noise_conditions(
    synthetic: EncodedClip, config: Config, compute: Compute, slot: Slot
) -> EncodedClip:
    shape, task = synthetic.shape, config.task
    pixels = torch.zeros(shape.frames, shape.height, shape.width, 3, dtype=torch.uint8)
    clip = Clip("", "", shape, pixels, {"source.0": pixels[:1]} if task.needs.source else {})
    encoders = Encoders(config.model, compute)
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
