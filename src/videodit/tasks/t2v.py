"""Text to video: the caption is the only condition, and the loss covers every latent."""

import torch
from torch import Tensor

from videodit.core.batch import Batch, Clip, Latents, to_model_range
from videodit.core.flow import add_noise, target_velocity
from videodit.models.encoders import Encoders
from videodit.tasks.task import Problem, Task


class TextToVideo(Task):
    def encode_latents(self, clip: Clip, encoders: Encoders) -> Latents:
        device = encoders.compute.device
        if clip.pixels is None:  # a prompt, of whose latents only the shape matters
            return {
                "video": torch.zeros(1, *encoders.format.latent_shape(clip.shape), device=device)
            }
        return {"video": encoders.codec.encode(to_model_range(clip.pixels.to(device)))}

    def pose(self, batch: Batch, noise: Latents, sigma: Tensor) -> Problem:
        return Problem(
            latents={m: add_noise(clean, noise[m], sigma) for m, clean in batch.latents.items()},
            sigma=sigma,
            conditions=batch.conditions,
            target={m: target_velocity(clean, noise[m]) for m, clean in batch.latents.items()},
        )
