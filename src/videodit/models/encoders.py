"""A family's codecs and text and image encoders. They are frozen, and not in a checkpoint."""

import gc
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property

import torch
from torch import Tensor
from torch.nn import functional as F

from videodit.core.batch import Conditions, EncodedClip, Latents, Sound, to_model_range
from videodit.core.device import Compute, to_device
from videodit.core.errors import UserError
from videodit.models.adapters import Given, add_to
from videodit.models.family import Codec, Family, ImageEncoder, SoundCodec, TextEncoder

_CORNER, _WORTH_A_TRIAL = 16, 8
_HARMLESS = 4 * 10**-4.5
"""The squared error, of pixels from -1 to 1, that is a PSNR of 45 dB."""


class Encoders:
    """A family's `codec`, `sound`, `text` and `image` encoders, and their `format`.

    Each loads on first use, so a run on stored latents loads none.
    """

    def __init__(
        self,
        family: Family,
        compute: Compute,
        offloads_text: bool = False,
        text_changes: Sequence[Given] = (),
    ) -> None:
        self._offloads_text, self._text_changes = offloads_text, text_changes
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
        encoder = self._family.load_text_encoder(replace(self.compute, streams=self._offloads_text))
        if self._text_changes:
            add_to(vars(encoder)["adapted"], self._text_changes)
        return encoder

    @cached_property
    def image(self) -> ImageEncoder:
        return self._family.load_image_encoder(self.compute)

    def release(self, name: str) -> None:
        """Free the named encoder's memory. It loads again if it is used."""
        if vars(self).pop(name, None) is not None and self.compute.device.type == "cuda":
            gc.collect()
            torch.cuda.empty_cache()

    def on_device(self, pixels: Tensor) -> Tensor:
        """Turn uint8 pixels [T, H, W, 3] into the video that the codec takes, on its device."""
        return to_model_range(to_device(pixels, self.compute.device))

    def decode(self, latents: Tensor, tiled: bool, is_exact: bool) -> Tensor:
        """Decode video latents. A large one takes the compute dtype if a corner shows no harm."""
        corner = latents[:, :, :2, :_CORNER, :_CORNER]
        is_large = latents.numel() >= _WORTH_A_TRIAL * corner.numel()
        is_exact |= self._family.pretrained is None or self.compute.dtype == torch.float32
        if is_large and not is_exact:
            wanted = self.codec.decode(corner)
            with self.compute.autocast():
                if (self.codec.decode(corner) - wanted).square().mean() <= _HARMLESS:
                    return self.codec.decode(latents, tiled).float()
        return self.codec.decode(latents, tiled)

    def heard(self, latents: Latents, conditions: Conditions) -> Sound | None:
        """Decode one sample's sound to the CPU. Return None for a silent sample."""
        if not conditions.get("sounding"):
            return None
        samples, rate = self.sound.decode(latents["audio"])
        return Sound(samples.cpu(), rate)

    def ready(self, stored: EncodedClip) -> EncodedClip:
        """Return a sample as the denoiser takes it: on the device, with just its modalities."""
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
        """Move conditions to the device, in fp32 unless `extra_text` declares another dtype.

        `text` is stored without its trailing rows of zeros. The model may attend to those, so they
        are put back.
        """
        dtypes = {}
        for extra in self.format.extra_text:
            found, wanted = stored.get(extra.name), [1, *extra.shape]
            if found is None or list(found.shape) != wanted:
                has = "none" if found is None else f"one of shape {list(found.shape)}"
                raise UserError(
                    f"the model's extra_text declares {extra.name} of shape {wanted}, and a "
                    f"caption has {has}: make the text encoder return that, and encode any stored "
                    "data again"
                )
            dtypes[extra.name] = getattr(torch, extra.dtype)
        ready = {
            name: to_device(x, self.compute.device).to(dtypes.get(name, torch.float32))
            for name, x in stored.items()
        }
        if not self.format.sound:
            ready.pop("audio_text", None)
        padding = self.format.text_tokens - ready["text"].shape[1]
        return ready | {"text": F.pad(ready["text"], (0, 0, 0, padding))}
