"""Turning a sample, as it was read, into the latents and conditions that the model is given."""

import hashlib
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from pathlib import Path

from torch import Tensor

from videodit.core.batch import Clip, Conditions, EncodedClip, trim_padding
from videodit.core.device import Compute
from videodit.core.errors import Damaged, UserError
from videodit.core.seeding import Slot, derive_seed
from videodit.core.version import __version__
from videodit.data.encoded import PLAIN, stored_prompt, task_encoding
from videodit.data.generated import SyntheticClip, with_noise_conditions
from videodit.data.open import RAW_KINDS, has_kind
from videodit.data.rules import DataSettings
from videodit.data.shards.tensors import join_stored, narrowed, split_stored
from videodit.data.source import Source
from videodit.files.atomic import write_bytes
from videodit.files.cache import cache_dir
from videodit.files.checksums import digest_of
from videodit.files.remote import cache_cap
from videodit.files.tensor_files import tensors_from_bytes, tensors_to_bytes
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
        self._folder: Path | None = None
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

    def keep_between_launches(self) -> None:
        """Keep what pretrained encoders make in the cache, unless a user's code takes part."""
        family, task, compute = self._settings.model, self._settings.task, self.encoders.compute
        is_ours = all(type(part).__module__.startswith("videodit.") for part in (family, task))
        if family.pretrained and is_ours and has_kind(self._sources, *RAW_KINDS):
            how = (__version__, compute.device.type, compute.dtype, task.identity())
            root = cache_dir("encodings")
            self._folder = root / digest_of(family.encoder_ids(), family.inputs(), *how)
            with suppress(OSError):  # another launch may be deleting the same files
                files = [(file.stat(), file) for file in root.glob("*/*.safetensors")]
                room = cache_cap()
                for facts, file in sorted(files, key=lambda each: -each[0].st_mtime):
                    if (room := room - facts.st_size) < 0:
                        file.unlink()

    def encode(self, clip: Clip | EncodedClip, slot: Slot | None = None) -> EncodedClip:
        """Return a sample as the model takes it. Without a slot, the task's draws are fixed."""
        is_fixed, slot = slot is None, slot or Slot(derive_seed(clip.name), 0, 0)
        if isinstance(clip, EncodedClip):
            if isinstance(clip, SyntheticClip) and not self._is_plain:
                clip = with_noise_conditions(clip, self._settings, self.encoders.compute, slot)
            return self.encoders.ready(clip)
        if self._overflows and self._overflows(clip.caption):
            self.truncated.add(clip.name)

        def of_pictures() -> dict[str, Tensor]:
            return join_stored(*self._settings.task.encode(clip, self.encoders, slot))

        is_kept = is_fixed and self._folder and (clip.pixels is not None or clip.extras)
        stored = self._kept(_digest_of(clip), of_pictures) if is_kept else of_pictures()
        latents, conditions = split_stored(stored)
        if self._last_text[0] != clip.caption:  # the windows of one video come in a row
            self._last_text = clip.caption, self._text(clip.caption)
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
        return self.encoders.ready_conditions(stored or self._text(prompt))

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

    def _text(self, caption: str) -> Conditions:
        def trimmed() -> Conditions:
            found = self.encoders.text.encode(caption)
            return found | {"text": trim_padding(found["text"])}

        if self._folder is None:
            return self.encoders.text.encode(caption)
        return self._kept(digest_of("text", caption), trimmed)

    def _kept(self, key: str, encode: Callable[[], dict[str, Tensor]]) -> dict[str, Tensor]:
        """Return the tensors that the cache has under a key, or else encode and keep them."""
        assert self._folder
        file = self._folder / f"{key}.safetensors"
        with suppress(OSError, Damaged):
            tensors = tensors_from_bytes(file.read_bytes(), str(file))
            file.touch()  # the least recently used go first
            return tensors
        tensors = narrowed(encode())
        with suppress(OSError):  # a full cache only costs the next launch its time
            write_bytes(file, tensors_to_bytes(tensors))
        return tensors


def _digest_of(clip: Clip) -> str:
    """Digest all that a clip's latents depend on. Its name seeds the task's draws."""
    tensors = clip.extras | {"pixels": clip.pixels, "sound": clip.sound and clip.sound.samples}
    contents = [
        (name, tuple(x.shape), hashlib.sha256(x.contiguous().numpy().data).hexdigest())
        for name, x in sorted(tensors.items())
        if isinstance(x, Tensor)
    ]
    return digest_of(clip.name, clip.shape, contents)
