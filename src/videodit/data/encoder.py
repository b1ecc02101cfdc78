"""Turning a sample, as it was read, into the latents and conditions that the model is given."""

from dataclasses import replace
from functools import cached_property

from videodit.core.batch import Clip, Conditions, EncodedClip
from videodit.core.device import Compute
from videodit.core.errors import UserError
from videodit.core.seeding import Slot, derive_seed
from videodit.data.encoded import PLAIN, stored_prompt, task_encoding
from videodit.data.generated import SyntheticClip, with_noise_conditions
from videodit.data.open import RAW_KINDS, has_kind
from videodit.data.rules import DataSettings
from videodit.data.source import Source
from videodit.models.encoders import Encoders


class SampleEncoder:
    """Encodes raw samples and prompts, and moves encoded ones to the device.

    Constructing it checks the files of the encoders that the sources need, and loads none.
    """

    def __init__(
        self,
        settings: DataSettings,
        compute: Compute,
        sources: list[Source],
        encoders: Encoders | None = None,
    ) -> None:
        """Prepare for these sources, or for prompts if there are none, reusing any `encoders`."""
        offloads = settings.data.offload_text_encoder
        self.encoders = encoders or Encoders(settings.model, compute, offloads)
        self.truncated: set[str] = set()
        self._last_text: tuple[str | None, Conditions] = None, {}
        self._settings, self._sources = settings, sources
        self._is_plain = task_encoding(settings) == PLAIN
        decodes = not sources or has_kind(sources, *RAW_KINDS)
        self._guides_by = settings.guidance_prompt if settings.task.guides_by_text else None
        prompts = ["" if settings.data.caption_dropout else None, self._guides_by]
        prompts += settings.other_prompts
        if settings.validates and settings.samples_with_guidance and settings.task.guides_by_text:
            prompts.append(settings.negative_prompt)
        embeds = any(text is not None and not stored_prompt(sources, text) for text in prompts)
        needed = {
            "codec": decodes or settings.validates,
            "sound": decodes or settings.validates,
            "text": decodes or embeds,
            "image": decodes,
        }
        try:
            settings.model.check_files(encoders=[name for name, need in needed.items() if need])
        except UserError as error:
            if embeds and not decodes and any(source.stats.encodings for source in sources):
                error.args = (
                    f"{error}\nThe encoded data lacks one of this run's prompts, such as the "
                    "negative one: running `videodit encode` again with these settings adds it",
                )
            raise
        self._overflows = settings.model.caption_overflow() if decodes else None

    def encode(self, clip: Clip | EncodedClip, slot: Slot | None = None) -> EncodedClip:
        """Return a sample as the model takes it. Without a slot, the task's draws are fixed."""
        slot = slot or Slot(derive_seed(clip.name), 0, 0)
        if isinstance(clip, EncodedClip):
            if isinstance(clip, SyntheticClip) and not self._is_plain:
                clip = with_noise_conditions(clip, self._settings, self.encoders.compute, slot)
            return self.encoders.ready(clip)
        if self._overflows and self._overflows(clip.caption):
            self.truncated.add(clip.name)
        latents, conditions = self._settings.task.encode(clip, self.encoders, slot)
        if self._last_text[0] != clip.caption:  # the windows of one video come in a row
            self._last_text = clip.caption, self.encoders.text.encode(clip.caption)
        conditions |= self._last_text[1]
        return self.encoders.ready(
            EncodedClip(clip.name, clip.caption, clip.shape, latents, conditions, clip.preview)
        )

    def with_caption_dropout(self, clip: EncodedClip, slot: Slot) -> EncodedClip:
        """Replace all of a sample's text tensors by the empty caption's, if its slot draws that."""
        if slot.uniform("caption dropout") >= self._settings.data.caption_dropout:
            return clip
        return replace(clip, caption="", conditions=clip.conditions | self._no_caption)

    def embed(self, prompt: str) -> Conditions:
        """Return a prompt's text tensors. A copy stored with encoded data spares the encoder."""
        stored = stored_prompt(self._sources, prompt)
        return self.encoders.ready_conditions(stored or self.encoders.text.encode(prompt))

    def negative_text(self) -> Conditions:
        """Return the text that sampling's guidance steers away from, or nothing."""
        guided = self._settings.samples_with_guidance and self._settings.task.guides_by_text
        return self.embed(self._settings.negative_prompt) if guided else {}

    @cached_property
    def method_negative(self) -> Conditions:
        """The text that the method's own guidance steers away from, or nothing."""
        return {} if self._guides_by is None else self.embed(self._guides_by)

    @cached_property
    def method_prompts(self) -> dict[str, Conditions]:
        """The text of each of the method's `other_prompts`."""
        return {prompt: self.embed(prompt) for prompt in self._settings.other_prompts}

    def release(self, keep_codecs: bool) -> None:
        """Free the encoders once every sample is encoded, having cached the few other prompts."""
        _ = self.method_negative, self.method_prompts
        self._last_text = None, {}
        if self._settings.data.caption_dropout:
            _ = self._no_caption
        self.encoders.release("text")
        self.encoders.release("image")
        if not keep_codecs:
            self.encoders.release("codec")
            self.encoders.release("sound")

    @cached_property
    def _no_caption(self) -> Conditions:
        return self.embed("")
