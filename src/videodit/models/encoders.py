"""A family's codec and text and image encoders. They are frozen, and no part of a checkpoint."""

from dataclasses import replace
from functools import cached_property

from torch import Tensor
from torch.nn import functional as F

from videodit.core.batch import Conditions, EncodedClip, to_model_range
from videodit.core.device import Compute
from videodit.models.family import Codec, Family, ImageEncoder, TextEncoder


class Encoders:
    """Each loads on first use, so a run on stored latents loads none."""

    def __init__(self, family: Family, compute: Compute) -> None:
        self._family, self.compute, self.format = family, compute, family.geometry().latents
        self.inputs = family.inputs()

    @cached_property
    def codec(self) -> Codec:
        return self._family.load_codec(self.compute)

    @cached_property
    def text(self) -> TextEncoder:
        return self._family.load_text_encoder(self.compute)

    @cached_property
    def image(self) -> ImageEncoder:
        return self._family.load_image_encoder(self.compute)

    def on_device(self, pixels: Tensor) -> Tensor:
        """[T, H, W, 3] uint8 as the codec takes it."""
        return to_model_range(pixels.to(self.compute.device))

    def ready(self, stored: EncodedClip) -> EncodedClip:
        """A stored sample as the encoders would have given it: on the device, in fp32."""
        latents = {name: x.to(self.compute.device).float() for name, x in stored.latents.items()}
        return replace(stored, latents=latents, conditions=self.ready_conditions(stored.conditions))

    def ready_conditions(self, stored: Conditions) -> Conditions:
        """Text is stored without its padding, which the model attends to and so must get back."""
        ready = {name: x.to(self.compute.device).float() for name, x in stored.items()}
        padding = self.format.text_tokens - ready["text"].shape[1]
        return ready | {"text": F.pad(ready["text"], (0, 0, 0, padding))}
