"""A family's codecs and text and image encoders. They are frozen, and no part of a checkpoint."""

import gc
from dataclasses import replace
from functools import cached_property

import torch
from torch import Tensor
from torch.nn import functional as F

from videodit.core.batch import Conditions, EncodedClip, Latents, Sound, to_model_range
from videodit.core.device import Compute, to_device
from videodit.models.family import Codec, Family, ImageEncoder, SoundCodec, TextEncoder


class Encoders:
    """Each loads on first use, so a run on stored latents loads none."""

    def __init__(self, family: Family, compute: Compute) -> None:
        self._family, self.compute, self.format = family, compute, family.geometry().latents
        self.inputs = family.inputs()

    @cached_property
    def codec(self) -> Codec:
        return self._family.load_codec(self.compute)

    @cached_property
    def sound(self) -> SoundCodec:
        return self._family.load_sound_codec(self.compute)

    @cached_property
    def text(self) -> TextEncoder:
        return self._family.load_text_encoder(self.compute)

    @cached_property
    def image(self) -> ImageEncoder:
        return self._family.load_image_encoder(self.compute)

    def release(self, name: str) -> None:
        """Free its memory. It loads again if it is used."""
        if vars(self).pop(name, None) is not None and self.compute.device.type == "cuda":
            gc.collect()
            torch.cuda.empty_cache()

    def on_device(self, pixels: Tensor) -> Tensor:
        """[T, H, W, 3] uint8 as the codec takes it."""
        return to_model_range(to_device(pixels, self.compute.device))

    def heard(self, latents: Latents, conditions: Conditions) -> Sound | None:
        """One sample's sound, on the CPU. None for a silent one."""
        if not conditions.get("sounding"):
            return None
        samples, rate = self.sound.decode(latents["audio"])
        return Sound(samples.cpu(), rate)

    def ready(self, stored: EncodedClip) -> EncodedClip:
        """As the denoiser takes it: on the device, in fp32, and with just its modalities."""
        video = to_device(stored.latents["video"], self.compute.device).float()
        latents, conditions = {"video": video}, self.ready_conditions(stored.conditions)
        conditions["fps"] = self.compute.tensor([stored.shape.fps])
        if sound := self.format.sound:  # so that silent and sounding samples can share a batch
            silence = video.new_zeros(1, *sound.latent_shape(stored.shape))
            latents["audio"] = to_device(stored.latents.get("audio", silence), video.device).float()
            conditions["sounding"] = self.compute.tensor(["audio" in stored.latents]).bool()
            if "audio_text" not in conditions:  # another trainer's latents
                conditions["audio_text"] = video.new_zeros(
                    1, self.format.text_tokens, sound.text_width
                )
        return replace(stored, latents=latents, conditions=conditions)

    def ready_conditions(self, stored: Conditions) -> Conditions:
        """Text is stored without its padding, which the model attends to and so must get back."""
        ready = {name: to_device(x, self.compute.device).float() for name, x in stored.items()}
        if not self.format.sound:
            ready.pop("audio_text", None)
        padding = self.format.text_tokens - ready["text"].shape[1]
        return ready | {"text": F.pad(ready["text"], (0, 0, 0, padding))}
