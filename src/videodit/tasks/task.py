"""The base class of tasks, and the denoising problem that a task makes of a batch.

A sample meets its task twice. `data/encoder.py` calls `Task.encode` to turn its pixels
into latents and conditions. Once those are in a `Batch`, the method (`methods/flow.py`) calls
`Task.add_noise`, and `Problem.predict` runs the denoiser on the result.
"""

from abc import abstractmethod
from dataclasses import dataclass, field, replace
from typing import ClassVar

import torch
from torch import Tensor
from torch.nn import functional as F

from videodit.core.batch import Batch, Clip, Conditions, Latents, Needs
from videodit.core.device import to_device
from videodit.core.flow import add_noise, clean_estimate, target_velocity
from videodit.core.seeding import Slot
from videodit.core.spec import Component
from videodit.models.denoiser import Denoiser
from videodit.models.encoders import Encoders
from videodit.models.family import Codec, Inputs


@dataclass(frozen=True)
class Problem:
    """A batch after noising: the denoiser's inputs, and the velocity that it should predict."""

    latents: Latents
    """The noisy latents."""
    sigma: Tensor
    """[B]: each sample's noise level, where 1 is pure noise."""
    conditions: Conditions
    target: Latents
    """The true velocity, which is noise minus data."""
    loss_masks: dict[str, Tensor] = field(default_factory=dict)
    """Loss weights from 0 to 1, broadcastable to each modality's latents. The default is 1."""

    def predict(self, denoiser: Denoiser, expert: str) -> Latents:
        """Run one expert of the denoiser on the noisy latents, and return its velocity."""
        return denoiser(expert, self.latents, self.sigma, self.conditions)

    def estimate(self, velocity: Latents) -> Latents:
        """Return the clean latents that a predicted velocity points to."""
        return {m: clean_estimate(x, velocity[m], self.sigma) for m, x in self.latents.items()}

    def mean(self, modality: str, values: Tensor) -> Tensor:
        """Return [B]: each sample's mean of `values`, shaped like latents, under the loss mask."""
        if modality not in self.loss_masks:
            return values.flatten(1).mean(dim=1)
        mask = self.loss_masks[modality].expand_as(values).flatten(1)
        return (values.flatten(1) * mask).sum(dim=1) / mask.sum(dim=1).clamp(min=1)

    def squared_error(self, velocity: Latents) -> Tensor:
        """Return [B]: each sample's mean squared error, summed over the modalities."""
        errors = [self.mean(m, (velocity[m] - t).square()) for m, t in self.target.items()]
        return torch.stack(errors).sum(dim=0)


class Task(Component):
    """The base class of the `task` group: how a sample becomes latents and conditions.

    A subclass sets `label`, and implements `suits` and `condition`. All of the latents that it
    returns are noised and scored, so whatever the model is given belongs in the conditions.
    """

    label: ClassVar[str]
    """The task's name in messages and in encoded tars."""
    reads: ClassVar[Needs] = Needs()
    """What `condition` reads of a sample, and what a sample must have."""
    guides_by_text: ClassVar[bool] = True
    """Whether guidance steers away from the negative prompt, as well as from `negative`."""
    shows_source: ClassVar[bool] = False
    """Whether validation shows the picture from `source` beside each sample."""

    loss_mask: bool = False

    @classmethod
    @abstractmethod
    def suits(cls, inputs: Inputs) -> bool:
        """Return whether a model that takes these inputs can do this task."""

    @abstractmethod
    def condition(self, clip: Clip, encoders: Encoders) -> tuple[Latents, Conditions]:
        """Encode a clip into its target latents and its conditions, each with a batch size of 1.

        The caller adds the text. Draw nothing at random here: override `encode` for that.
        """

    @property
    def needs(self) -> Needs:
        """What the data loader must read of a sample: `reads`, and the mask under `loss_mask`."""
        if self.loss_mask:
            return replace(self.reads, roles=tuple(dict.fromkeys([*self.reads.roles, "mask"])))
        return self.reads

    @property
    def draws_inputs(self) -> bool:
        """Whether `encode` draws from its slot, so that its result cannot be cached."""
        return False

    @property
    def can_be_guided(self) -> bool:
        """Whether the model learns a prediction that guidance can steer away from."""
        return True

    @property
    def shows_the_target(self) -> str | None:
        """The name of a setting that is on and gives the model a part of the target, or None."""
        return "loss_mask" if self.loss_mask else None

    def check(self, inputs: Inputs) -> None:
        """Raise ValueError if this task's settings do not fit a model that it `suits`."""

    def trained_part(self, inputs: Inputs) -> str | None:
        """Return a regular expression for the parameters that may train, or None if all may."""
        return None

    def encoding(self, inputs: Inputs) -> str:
        """Describe every setting that `encode` depends on. Encoded tars record this text."""
        return f"task={self.label} with loss masks" if self.loss_mask else f"task={self.label}"

    def encode(self, clip: Clip, encoders: Encoders, slot: Slot) -> tuple[Latents, Conditions]:
        """Return what `condition` makes of a clip, with its loss mask and audio latents added."""
        latents, conditions = self.condition(clip, encoders)
        if self.loss_mask:
            video = latents["video"]
            frames, side = encoders.format.frames_per_latent, encoders.format.pixels_per_latent
            mask = F.pad(mask_of(clip, video.device), (0, 0, 0, 0, frames - 1, 0), mode="replicate")
            mask = F.avg_pool3d(mask, (frames, side, side))
            # A task may have put frames of its own before the clip's, or taken its first away.
            conditions["loss_mask"] = F.pad(
                mask, (0, 0, 0, 0, video.shape[2] - mask.shape[2], 0), value=1.0
            )
        if sound := encoders.format.sound:
            tokens, channels = sound.latent_shape(clip.shape)
            if clip.pixels is None:  # a prompt
                latents["audio"] = torch.zeros(1, tokens, channels, device=encoders.compute.device)
            elif clip.sound is not None:
                latents["audio"] = encoders.sound.encode(clip.sound)[:, :tokens]
        return latents, conditions

    def start(self, noise: Latents, conditions: Conditions) -> Latents:
        """Return the latents at sigma 1, where the flow starts in training and in sampling."""
        return noise

    def add_noise(self, batch: Batch, noise: Latents, sigma: Tensor) -> Problem:
        """Noise the batch's latents to `sigma`, and pair them with the velocity to predict.

        noise: shaped like the batch's latents; sigma: [B], where 1 is pure noise.
        """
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
        """Apply training's per-sample randomness to a problem, such as dropping a condition."""
        return problem

    def negative(self, conditions: Conditions) -> Conditions:
        """Return the conditions, other than text, that guidance replaces in its negative pass."""
        return {}

    def video(self, latents: Latents, conditions: Conditions) -> Tensor:
        """Return the latents of the whole clip, given frames included, for the VAE to decode."""
        return latents["video"]

    def source(self, latents: Latents, conditions: Conditions, codec: Codec) -> Tensor:
        """Decode the video or still to show beside a sample. Only `shows_source` needs it."""
        raise NotImplementedError


def encode_target(clip: Clip, encoders: Encoders) -> Tensor:
    """Return the latents [1, C, T, H, W] of a clip's pixels."""
    if clip.pixels is None:  # a prompt, of whose latents only the shape matters
        shape = encoders.format.latent_shape(clip.shape)
        return torch.zeros(1, *shape, device=encoders.compute.device)
    return encoders.codec.encode(encoders.on_device(clip.pixels))


def mask_of(clip: Clip, device: torch.device) -> Tensor:
    """Return a clip's mask as [1, 1, T, H, W] from 0 to 1, or all ones if it has none."""
    shape = (1, 1, clip.shape.frames, clip.shape.height, clip.shape.width)
    if masks := clip.all_of("mask"):
        return (to_device(masks[0], device).float().mean(dim=-1) / 255).expand(shape)
    return torch.ones(shape, device=device)
