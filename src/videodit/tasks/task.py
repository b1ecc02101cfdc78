"""The Task seam: from a sample to what the denoiser is given and what it should answer."""

from abc import abstractmethod
from dataclasses import dataclass, field, replace
from typing import ClassVar

import torch
from torch import Tensor
from torch.nn import functional as F

from videodit.core.batch import Batch, Clip, Conditions, Latents, Needs
from videodit.core.flow import add_noise, clean_estimate, target_velocity
from videodit.core.seeding import Slot
from videodit.core.spec import Component
from videodit.models.denoiser import Denoiser
from videodit.models.encoders import Encoders
from videodit.models.family import Codec, Inputs


@dataclass(frozen=True)
class Problem:
    """One denoising problem for each sample of a batch."""

    latents: Latents
    sigma: Tensor
    """[B]"""
    conditions: Conditions
    target: Latents
    loss_masks: dict[str, Tensor] = field(default_factory=dict)
    """By modality, broadcastable to its latents; 1 counts. Without one, everything counts."""

    def ask(self, denoiser: Denoiser, expert: str) -> Latents:
        """That expert's velocity."""
        return denoiser(expert, self.latents, self.sigma, self.conditions)

    def estimate(self, velocity: Latents) -> Latents:
        """The data that it points to."""
        return {m: clean_estimate(x, velocity[m], self.sigma) for m, x in self.latents.items()}

    def mean(self, modality: str, values: Tensor) -> Tensor:
        """[B]: each sample's, over the elements that count. `values` are shaped like latents."""
        if modality not in self.loss_masks:
            return values.flatten(1).mean(dim=1)
        mask = self.loss_masks[modality].expand_as(values).flatten(1)
        return (values.flatten(1) * mask).sum(dim=1) / mask.sum(dim=1).clamp(min=1)

    def squared_error(self, velocity: Latents) -> Tensor:
        """[B]: each sample's mean, summed over the modalities."""
        errors = [self.mean(m, (velocity[m] - t).square()) for m, t in self.target.items()]
        return torch.stack(errors).sum(dim=0)


class Task(Component):
    """Its latents are all that is noised and scored. Whatever is given goes in the conditions."""

    label: ClassVar[str]
    reads: ClassVar[Needs] = Needs()
    guides_by_text: ClassVar[bool] = True
    shows_source: ClassVar[bool] = False

    loss_mask: bool = False

    @classmethod
    @abstractmethod
    def suits(cls, inputs: Inputs) -> bool:
        """Whether a model that takes these can do it."""

    @abstractmethod
    def condition(self, clip: Clip, encoders: Encoders) -> tuple[Latents, Conditions]:
        """With a batch size of 1, and without the text. It draws nothing at random."""

    @property
    def needs(self) -> Needs:
        if self.loss_mask:
            return replace(self.reads, roles=tuple(dict.fromkeys([*self.reads.roles, "mask"])))
        return self.reads

    @property
    def draws_inputs(self) -> bool:
        """Whether `encode` depends on its slot, so that its result cannot be kept."""
        return False

    @property
    def can_be_guided(self) -> bool:
        return True

    @property
    def shows_the_target(self) -> str | None:
        """A setting, if one is on, under which a part of the target itself goes to the model."""
        return "loss_mask" if self.loss_mask else None

    def check(self, inputs: Inputs) -> None:
        """Refuse settings that do not fit a model that it `suits`."""

    def trained_part(self, inputs: Inputs) -> str | None:
        """A regular expression for the parameters that may train, unless all may."""
        return None

    def encoding(self, inputs: Inputs) -> str:
        """All of the task that `encode` depends on. Encoded tars record it."""
        return f"task={self.label}" + " with loss masks" * self.loss_mask

    def encode(self, clip: Clip, encoders: Encoders, slot: Slot) -> tuple[Latents, Conditions]:
        latents, conditions = self.condition(clip, encoders)
        if self.loss_mask:
            conditions["loss_mask"] = _latent_mask(clip, latents["video"], encoders)
        if (audio := _encode_sound(clip, encoders)) is not None:
            latents["audio"] = audio
        return latents, conditions

    def start(self, noise: Latents, conditions: Conditions) -> Latents:
        """Where the flow is at sigma 1."""
        return noise

    def pose(self, batch: Batch, noise: Latents, sigma: Tensor) -> Problem:
        """noise: shaped like the batch's latents; sigma: [B]."""
        start, masks = self.start(noise, batch.conditions), {}
        if "loss_mask" in batch.conditions:
            masks["video"] = batch.conditions["loss_mask"]
        if "sounding" in batch.conditions:
            masks["audio"] = batch.conditions["sounding"].view(-1, 1, 1)
        return Problem(
            latents={m: add_noise(clean, start[m], sigma) for m, clean in batch.latents.items()},
            sigma=sigma,
            conditions=batch.conditions,
            target={m: target_velocity(clean, start[m]) for m, clean in batch.latents.items()},
            loss_masks=masks,
        )

    def varied(self, problem: Problem, batch: Batch) -> Problem:
        """As training sees it, with a condition dropped or added for some of the slots."""
        return problem

    def negative(self, conditions: Conditions) -> Conditions:
        """What guidance replaces, beside any text."""
        return {}

    def video(self, latents: Latents, conditions: Conditions) -> Tensor:
        """The latents of the whole clip, for the codec to decode."""
        return latents["video"]

    def source(self, latents: Latents, conditions: Conditions, codec: Codec) -> Tensor:
        """If it `shows_source`: a video or still to put beside a sample, as the codec decodes."""
        raise NotImplementedError


def encode_target(clip: Clip, encoders: Encoders) -> Tensor:
    if clip.pixels is None:  # a prompt, of whose latents only the shape matters
        shape = encoders.format.latent_shape(clip.shape)
        return torch.zeros(1, *shape, device=encoders.compute.device)
    return encoders.codec.encode(encoders.on_device(clip.pixels))


def _encode_sound(clip: Clip, encoders: Encoders) -> Tensor | None:
    if (sound := encoders.format.sound) is None:
        return None
    shape = sound.latent_shape(clip.shape)
    if clip.pixels is None:
        return torch.zeros(1, *shape, device=encoders.compute.device)
    return None if clip.sound is None else encoders.sound.encode(clip.sound)[:, : shape[0]]


def mask_of(clip: Clip, device: torch.device) -> Tensor:
    """[1, 1, T, H, W], from 0 to 1. All of a sample that has no mask counts."""
    shape = (1, 1, clip.shape.frames, clip.shape.height, clip.shape.width)
    if masks := clip.all_of("mask"):
        return (masks[0].to(device).float().mean(dim=-1) / 255).expand(shape)
    return torch.ones(shape, device=device)


def _latent_mask(clip: Clip, latents: Tensor, encoders: Encoders) -> Tensor:
    """The mask's mean over the pixels of each latent."""
    frames, side = encoders.format.frames_per_latent, encoders.format.pixels_per_latent
    mask = F.pad(mask_of(clip, latents.device), (0, 0, 0, 0, frames - 1, 0), mode="replicate")
    mask = F.avg_pool3d(mask, (frames, side, side))
    # A task may have put frames of its own before the clip's, or taken its first away.
    return F.pad(mask, (0, 0, 0, 0, latents.shape[2] - mask.shape[2], 0), value=1.0)
