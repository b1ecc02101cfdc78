"""Text to video: the caption is the only condition, and the loss covers every latent."""

import torch
from torch import Tensor

from videodit.core.batch import Batch, Clip, EncodedClip, Latents, to_model_range
from videodit.core.flow import add_noise, target_velocity
from videodit.models.family import Encoders
from videodit.tasks.task import Problem, Task


class TextToVideo(Task):
    def encode(self, clip: Clip, encoders: Encoders, device: torch.device) -> EncodedClip:
        latents = encoders.codec.encode(to_model_range(clip.pixels.to(device)))
        return EncodedClip(clip.name, {"video": latents}, encoders.text.encode(clip.caption))

    def pose(self, batch: Batch, noise: Latents, sigma: Tensor) -> Problem:
        return Problem(
            latents={m: add_noise(clean, noise[m], sigma) for m, clean in batch.latents.items()},
            sigma=sigma,
            conditions=batch.conditions,
            target={m: target_velocity(clean, noise[m]) for m, clean in batch.latents.items()},
        )
