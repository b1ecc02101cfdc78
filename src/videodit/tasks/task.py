"""The Task seam: from a sample to what the denoiser is given and what it should answer."""

from abc import abstractmethod
from dataclasses import dataclass, field

import torch
from torch import Tensor

from videodit.core.batch import Batch, Clip, Conditions, Latents
from videodit.core.spec import Component
from videodit.models.encoders import Encoders


@dataclass(frozen=True)
class Problem:
    """One denoising problem for each sample of a batch."""

    latents: Latents
    sigma: Tensor
    """[B], or [B, tokens] where some tokens are given clean."""
    conditions: Conditions
    target: Latents
    loss_masks: dict[str, Tensor] = field(default_factory=dict)
    """By modality, broadcastable to its latents; 1 counts. Without one, everything counts."""

    def squared_error(self, velocity: Latents) -> Tensor:
        """[B]: each sample's mean over the elements that count, summed over the modalities."""
        errors = []
        for modality, target in self.target.items():
            squares = (velocity[modality] - target).square().flatten(1)
            if modality in self.loss_masks:
                mask = self.loss_masks[modality].expand_as(target).flatten(1)
                errors.append((squares * mask).sum(dim=1) / mask.sum(dim=1).clamp(min=1))
            else:
                errors.append(squares.mean(dim=1))
        return torch.stack(errors).sum(dim=0)


class Task(Component):
    @abstractmethod
    def encode_latents(self, clip: Clip, encoders: Encoders) -> Latents:
        """Draws nothing at random, so that the result can be kept and used again."""

    @abstractmethod
    def pose(self, batch: Batch, noise: Latents, sigma: Tensor) -> Problem:
        """noise: shaped like the batch's latents; sigma: [B]."""
